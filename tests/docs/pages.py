"""Reads the README and the pages of the manual."""

import re
import shlex
import textwrap

from tests.support.helpers import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = {path.name: path for path in [ROOT / "README.md", *MANUAL]}
CODE_BLOCK = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


def code_blocks(page, language):
    blocks = CODE_BLOCK.findall(PAGES[page].read_text())
    return [textwrap.dedent(code) for name, code in blocks if name == language]


def shell_lines(page):
    """Returns the commands in a page's shell examples, with continued lines joined."""
    return [line for code in code_blocks(page, "sh") for line in code.replace("\\\n", "").splitlines() if line]


def jax_runner_arguments(line):
    """Returns the arguments of a `jax-runner` command, or None for any other command."""
    match shlex.split(line, comments=True):
        case ["jax-runner", *arguments] | ["python", "-m", "jax_runner", *arguments]:
            return arguments
    return None
