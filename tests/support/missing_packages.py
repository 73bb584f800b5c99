"""A pytest plugin that skips a test when it comes to import a package that a plain checkout may lack.

A GPU machine's image often has JAX, flax and transformers, and no network to install more from.
"""

import os

import pytest

# Each is imported only where it is used, in the product and in the tests.
OPTIONAL = (
    "av",
    "fastapi",
    "jinja2",
    "jsonschema",
    "llguidance",
    "openai",
    "prometheus_client",
    "pydantic",
    "python_multipart",
    "sentencepiece",
    "soxr",
    "starlette",
    "uvicorn",
)


@pytest.hookimpl(wrapper=True)
def _skipping_without_a_package():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL or os.environ.get("CI"):
            raise
        pytest.skip(f"needs {error.name}, which is not installed")


pytest_runtest_setup = _skipping_without_a_package
pytest_runtest_call = _skipping_without_a_package
