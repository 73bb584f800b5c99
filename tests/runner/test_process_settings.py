"""The engine lives in the user's process, and leaves their JAX settings to them."""

from tests.support.helpers import run_python


def test_a_platform_that_the_user_chose_is_kept():
    done = run_python("-m", "jax_runner", "generate", "--model", ".", check=False, JAX_PLATFORMS="nonesuch")
    [line] = done.stderr.splitlines()
    assert "JAX can't start with JAX_PLATFORMS=nonesuch" in line
