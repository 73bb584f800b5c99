"""The lower bounds that pyproject.toml declares are those that `make test-oldest` runs on."""

import tomllib

import ml_dtypes
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from safetensors.numpy import save_file

from jax_runner.models.loading.tensor_files import TensorFiles
from tests import tiny
from tests.helpers import ROOT
from tests.models.test_checkpoint import mock_hub, open_from_hub

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def pins(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if line and not line.startswith("#")]
    return dict(line.split("==") for line in lines)


@pytest.mark.parametrize("dependency", DEPENDENCIES)
def test_each_lower_bound_is_pinned(dependency):
    requirement = Requirement(dependency)
    [bound] = [one.version for one in requirement.specifier if one.operator == ">="]
    oldest = {canonicalize_name(name): version for name, version in pins("constraints-oldest.txt").items()}
    assert Version(oldest[canonicalize_name(requirement.name)]) == Version(bound)


@pytest.mark.oldest
def test_a_bfloat16_checkpoint_comes_from_the_hub_and_is_read(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", tiny.CONFIGS["llama"])
    rounded = {name: one.astype(ml_dtypes.bfloat16) for name, one in tiny.tensors(tiny.CONFIGS["llama"]).items()}
    save_file(rounded, folder / "model.safetensors")
    with mock_hub(folder, set()) as endpoint:
        opened, gated = open_from_hub(endpoint, tmp_path / "cache", "open/model", "gated/model")
    assert opened == "llama model.safetensors"
    assert "is gated" in gated

    files = TensorFiles(list((tmp_path / "cache").glob("*open*/snapshots/*/*.safetensors")), bare_name=str)
    for name, tensor in rounded.items():
        np.testing.assert_array_equal(files.read(name), tensor, strict=True)
