import json

import pytest

from jax_runner.cli import main
from tests.support.shapes import SHAPES


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(model, *flags, status=0, with_samplers=False, fields=None):
        """Runs `jax-runner inspect` on a published shape, with these `fields` changed, and returns what it printed."""
        flags = flags if with_samplers else (*flags, "--no-samplers")
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[model] | (fields or {})))
        assert main(["inspect", "--model", str(tmp_path), *flags]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run
