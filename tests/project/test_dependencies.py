"""The bounds that pyproject.toml declares are the versions that are tested, and the install advice works."""

import re
import tomllib

import ml_dtypes
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from safetensors.numpy import save_file

from jax_runner.models.checkpoint.tensor_files import TensorFiles
from tests.models.checkpoint.test_checkpoint import mock_hub, open_from_hub
from tests.support import tiny
from tests.support.helpers import ROOT

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
INSTALL_BY_NAME = re.compile(r"""jax[-_]runner\[|pip3? install (-\S+ )*[\\'"]*jax[-_]runner""")


def pins(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if line and not line.startswith("#")]
    return dict(line.split("==") for line in lines)


@pytest.mark.parametrize("dependency", DEPENDENCIES)
def test_each_lower_bound_is_pinned(dependency):
    requirement = Requirement(dependency)
    [bound] = [one.version for one in requirement.specifier if one.operator == ">="]
    oldest = {canonicalize_name(name): version for name, version in pins("constraints-oldest.txt").items()}
    assert Version(oldest[canonicalize_name(requirement.name)]) == Version(bound)


@pytest.mark.parametrize("name", ["jax", "flax"])
def test_the_upper_bound_is_the_version_that_is_tested(name):
    [requirement] = [one for one in map(Requirement, DEPENDENCIES) if one.name == name]
    [bound] = [one.version for one in requirement.specifier if one.operator == "<="]
    assert bound == pins("constraints.txt")[name]


@pytest.mark.parametrize(
    ("text", "is_found"),
    [
        ("pip install 'jax-runner[server]'", True),
        ("install jax_runner[audio], which does", True),
        ("%pip install -q jax-runner", True),
        ('run pip install ".[cuda12]" in a clone of jax-runner', False),
    ],
)
def test_an_install_by_name_is_recognised(text, is_found):
    assert bool(INSTALL_BY_NAME.search(text)) == is_found


def test_nothing_installs_the_project_by_name():
    """It isn't on PyPI, where that name would find nothing, or a stranger's package."""
    patterns = "*.md", "*.toml", "Makefile", "docs/*.md", "notebooks/*.ipynb", "scripts/*"
    patterns += tuple(f"{folder}/**/*.py" for folder in ("jax_runner", "models", "attention", "benchmarks"))
    for pattern in patterns:
        paths = [path for path in ROOT.glob(pattern) if path.is_file()]
        assert paths, pattern
        assert [path for path in paths if INSTALL_BY_NAME.search(path.read_text())] == []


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
