import pytest

from tests.helpers import run_python


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("attention", ["flax", "jax_runner.models", "jax_runner.runner", "jax.experimental.pallas.triton"]),
        ("engine.llm_engine", ["jax"]),
        ("cli", ["jax"]),
        ("llm", ["jax_runner.diagnostics"]),
    ],
)
def test_imports_go_one_way(module, absent):
    imported = run_python("-c", f"import sys, jax_runner.{module}; print(*sys.modules)").stdout.split()
    assert not set(absent) & set(imported)
