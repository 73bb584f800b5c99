"""Run a Python script or module in which `import vllm` finds jax-runner."""

import argparse
import os
import sys

from ..compat import SITE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [argument ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows is its own")


def run(parsed: argparse.Namespace) -> None:
    """Replaces this process with Python, so that signals, tracebacks and the exit status are the script's own."""
    words = parsed.words[1:] if parsed.words[:1] == ["--"] else parsed.words
    if not words:
        raise ValueError("run needs a script, or -m and a module")
    if not parsed.is_module and not os.path.exists(words[0]):
        raise ValueError(f"there is no script {words[0]!r}; for a module, use -m")
    path = os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m" if parsed.is_module else "--", *words]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})
