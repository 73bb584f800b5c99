import pytest

from tests.cli.test_cli import SMALL


@pytest.fixture
def command(checkpoints):
    return ["generate", "--model", str(checkpoints["llama"]), *SMALL, "--max-tokens", "4"]
