"""Reads single tensors from a set of safetensors files."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Stored(NamedTuple):
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    """Tensors go by their bare names, such as without the base model's prefix."""

    def __init__(self, files: list[Path], bare_name: Callable[[str], str] = str) -> None:
        self._stored: dict[str, _Stored] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.offset_keys():
                        tensor = file.get_slice(name)
                        stored = _Stored(name, path, tuple(tensor.get_shape()), tensor.get_dtype())
                        if (other := self._stored.setdefault(bare_name(name), stored)).name != name:
                            raise ValueError(f"the checkpoint has both {other.name} and {name}; remove one")
            except (SafetensorError, OSError) as error:
                cut = _first_cut_tensor(path)
                fault = f"is truncated, inside the tensor {cut}" if cut else "is truncated or is not a safetensors file"
                raise ValueError(f"{path} {fault}; download it again ({error})") from error

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def stored_name(self, name: str) -> str:
        """For a tensor that is missing, the name that its neighbours suggest."""
        if name in self._stored:
            return self._stored[name].name
        module = name.partition(".")[0] + "."
        prefixes = (stored.name.removesuffix(bare) for bare, stored in self._stored.items() if bare.startswith(module))
        return next(prefixes, "") + name

    def check(self, name: str, shape: tuple[int, ...], implied_by: str = "config.json") -> None:
        stored = self._stored.get(name)
        if stored is None:
            raise ValueError(f"the checkpoint has no tensor {self.stored_name(name)}")
        if stored.dtype not in _FLOAT_TYPES:
            raise ValueError(
                f"the tensor {stored.name} has type {stored.dtype}; quantized weights are not supported, "
                f"only {', '.join(_FLOAT_TYPES)}"
            )
        if stored.shape != shape:
            raise ValueError(f"the tensor {stored.name} has shape {stored.shape}, and {implied_by} implies {shape}")

    def read(self, name: str) -> np.ndarray:
        # Closing the file each time keeps its mapped pages from adding up to the whole checkpoint.
        with safe_open(self._stored[name].file, "numpy") as file:
            return file.get_tensor(self._stored[name].name)


def fingerprint(files: list[Path]) -> str:
    """A hash of a few samples of each file, which costs next to nothing to read."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for sixteenth in range(16):
                file.seek(path.stat().st_size * sixteenth // 16)
                digest.update(file.read(4096))
    return digest.hexdigest()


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
