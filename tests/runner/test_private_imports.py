"""JAX may rename anything under `jax._src`, and that must cost only the feature that needs it."""

import ast
import sys

import pytest

from jax_runner.runner.distributed import peers
from tests.support.helpers import ROOT


def imports_at_load(node):
    """The names that a module imports outside its functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imports_at_load(child)


def test_no_module_needs_a_private_one_to_load():
    paths = [path for folder in ("jax_runner", "models", "attention") for path in (ROOT / folder).rglob("*.py")]
    imported = [(path, name) for path in paths for name in imports_at_load(ast.parse(path.read_text()))]
    assert any(name == "jax" for _, name in imported)
    assert [(path, name) for path, name in imported if name.startswith("jax._src")] == []


@pytest.fixture
def renamed(monkeypatch):
    """They can't be imported any more. JAX itself holds them already, as it would under their new names."""
    for name in ("jax._src.xla_bridge", "jax._src.distributed"):
        monkeypatch.setitem(sys.modules, name, None)


def test_an_engine_starts_without_them(make_llm, renamed):
    assert make_llm().stats().num_blocks


def test_several_hosts_say_what_is_missing(renamed):
    with pytest.raises(RuntimeError, match="several hosts doesn't work with JAX"):
        peers.exchange("text")
