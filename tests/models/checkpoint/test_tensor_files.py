"""Safetensors headers, which huggingface_hub parses."""

import json

import pytest

from jax_runner.models.checkpoint.folder import Folder
from jax_runner.models.checkpoint.tensor_files import read_header

pytestmark = pytest.mark.oldest


def write(path, header, data=b"\0"):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype="U8", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, 1]}


@pytest.mark.parametrize("header", [[1], {"x": 1}, {"x": {}}, {"x": entry(shape=["a", 10**30])}])
def test_a_malformed_header_is_refused_by_its_files_name(tmp_path, header):
    with pytest.raises(ValueError, match=r"bad\.safetensors is truncated or is not a safetensors file"):
        read_header(write(tmp_path / "bad.safetensors", header))


def test_a_header_is_read_again_once_its_file_has_changed(tmp_path):
    folder = Folder(tmp_path, None, ())
    for dtype in ("U8", "F8_E8M0"):  # early versions of huggingface_hub don't list the second
        path = write(tmp_path / "model.safetensors", {"x": entry(dtype)})
        assert [tensor.dtype for tensor in folder.header(path).tensors] == [dtype]
