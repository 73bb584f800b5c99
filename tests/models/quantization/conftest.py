import functools

import pytest

from tests.support import tiny_quantized


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """From a case's name to its folder."""
    return functools.cache(lambda name: tiny_quantized.write_case(tmp_path_factory.mktemp(name), name))
