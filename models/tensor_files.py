"""Reads single tensors from a set of safetensors files."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    def __init__(self, files: list[Path]) -> None:
        self._stored: dict[str, _Stored] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.offset_keys():
                        tensor = file.get_slice(name)
                        self._stored[name] = _Stored(path, tuple(tensor.get_shape()), tensor.get_dtype())
            except (SafetensorError, OSError) as error:
                cut = _first_cut_tensor(path)
                fault = f"is truncated, inside the tensor {cut}" if cut else "is truncated or is not a safetensors file"
                raise ValueError(f"{path} {fault}; download it again ({error})") from error

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        stored = self._stored.get(name)
        if stored is None:
            raise ValueError(f"the checkpoint has no tensor {name}")
        if stored.shape != shape:
            raise ValueError(f"the tensor {name} has shape {stored.shape}, and config.json implies {shape}")
        if stored.dtype not in _FLOAT_TYPES:
            raise ValueError(f"the tensor {name} has type {stored.dtype}; supported are {', '.join(_FLOAT_TYPES)}")

    def read(self, name: str) -> np.ndarray:
        # Closing the file each time keeps its mapped pages from adding up to the whole checkpoint.
        with safe_open(self._stored[name].file, "numpy") as file:
            return file.get_tensor(name)


def _first_cut_tensor(path: Path) -> str | None:
    """The tensor in which a truncated file ends, which safetensors doesn't say. None if the header doesn't tell."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
            data_bytes = path.stat().st_size - file.tell()
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return min(end for end in ends if end[0] > data_bytes)[1]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
