"""The manual is short and complete, and its commands, links and picture are right."""

import dataclasses
import re

import pytest

import jax_runner
import jax_runner.models
from jax_runner import cli
from jax_runner.server.options import ServerOptions
from tests.docs.pages import CODE_BLOCK, MANUAL, PAGES, jax_runner_arguments, shell_lines
from tests.support.helpers import ROOT

MAX_PAGES = 14
SOURCE_FOLDERS = ("jax_runner", "models", "attention", "benchmarks", "tests")
LINK = re.compile(r"\]\((?!https?:)([^)\s]+)\)")
MENTION = re.compile(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?")
SOURCE_PATH = re.compile(r"`((?:\w+/)+(?:\w+\.py)?)`")  # a folder, or a file with at least one of its folders
COMMANDS = [line for page in PAGES for line in shell_lines(page) if jax_runner_arguments(line)]


def prose(path):
    return CODE_BLOCK.sub("", path.read_text())


def anchors(path):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, path):
    """Returns whether a link in the file at `path` leads anywhere."""
    name, _, anchor = link.partition("#")
    target = path.parent / name if name else path
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_manual_has_few_pages_and_the_readme_lists_them():
    assert len(MANUAL) <= MAX_PAGES
    assert {f"docs/{path.name}" for path in MANUAL} <= set(LINK.findall(prose(ROOT / "README.md")))


@pytest.mark.parametrize("page", PAGES)
def test_no_example_escapes_the_tests_by_the_name_of_its_language(page):
    languages = {language for language, _ in CODE_BLOCK.findall(PAGES[page].read_text())}
    assert languages <= {"python", "sh", "json", "text"}


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_parses(line):
    assert callable(cli._make_parser().parse_args(jax_runner_arguments(line)).run)


@pytest.mark.parametrize(
    ("link", "is_good"),
    [("docs/api.md#limits", True), ("#speed", True), ("docs/api.md#speed", False), ("api.md", False)],
)
def test_a_broken_link_is_recognised(link, is_good):
    assert resolves(link, ROOT / "README.md") == is_good


def test_links_resolve():
    paths = [*PAGES.values(), ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb")]
    links = [(path, link) for path in paths for link in LINK.findall(prose(path))]
    broken = [f"{path}: {link}" for path, link in links if not resolves(link, path)]
    assert links
    assert not broken, "\n".join(broken)


def test_the_pages_that_the_source_mentions_exist():
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py") if str(path) != __file__]
    paths += [ROOT / "Makefile", ROOT / "pyproject.toml", ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb")]
    mentions = [(path, link) for path in paths for link in MENTION.findall(path.read_text())]
    broken = [f"{path}: {link}" for path, link in mentions if not resolves(link, ROOT / "README.md")]
    assert mentions
    assert not broken, "\n".join(broken)


def test_the_files_and_folders_that_the_pages_name_exist():
    """A page may leave out the first folders of a path."""
    found = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    existing = [f"/{path.relative_to(ROOT).as_posix()}" for path in found]
    named = [(page, name) for page, path in PAGES.items() for name in SOURCE_PATH.findall(prose(path))]
    missing = [f"{page}: {name}" for page, name in named if not any(f"/{name}" in path for path in existing)]
    assert named
    assert not missing, "\n".join(missing)


def test_every_public_name_can_be_found():
    names = {*jax_runner.__all__, *jax_runner.models.__all__}
    for engine in (jax_runner.LLM, jax_runner.AsyncLLM):
        names |= {name for name in dir(engine) if not name.startswith("_")}
    for record in (
        jax_runner.SamplingParams,
        jax_runner.StructuredOutputsParams,
        jax_runner.PoolingParams,
        jax_runner.BeamSearchParams,
        jax_runner.EngineArgs,
        jax_runner.models.Family,
        ServerOptions,
    ):
        names |= {field.name for field in dataclasses.fields(record)}
    text = " ".join(path.read_text() for path in MANUAL).replace("--no-", "").replace("-", "_")
    assert names - {word.lstrip("_") for word in re.findall(r"\w+", text)} == set()


def test_the_picture_shows_the_measured_ratios():
    """If this fails, run benchmarks/draw_peers.py."""
    section = PAGES["performance.md"].read_text().partition("## Beside peers\n")[2].partition("\n#")[0]
    ratio = re.compile(r"([\d.]+)\N{MULTIPLICATION SIGN}")
    measured = ratio.findall(section)
    assert measured
    assert sorted(ratio.findall((ROOT / "docs/peers.svg").read_text())) == sorted(measured)
