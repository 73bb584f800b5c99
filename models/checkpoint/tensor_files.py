"""Reads safetensors files: each header once, and then single tensors.

The safetensors library maps a file into memory, so a trainer that truncates it would kill the process with SIGBUS.
Plain reads only come up short.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import math
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

FLOAT_TYPES = {"BF16": np.dtype(jnp.bfloat16), "F16": np.dtype("<f2"), "F32": np.dtype("<f4"), "F64": np.dtype("<f8")}
_TYPES = FLOAT_TYPES | {
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "BOOL": np.dtype(bool),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "U8": np.dtype("u1"),
}
# huggingface_hub lets these through, from JSON that has the wrong structure.
_MALFORMED_HEADER_ERRORS = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)
_COMPARED_AT_ONCE = 1 << 20  # values
_SAMPLE_BYTES = 4096
QUANTIZED = "quantized"
_MARK_KEY = "jax_runner_save"


class FileVersion(NamedTuple):
    """A file's size and times, which are compared to tell whether it was written or replaced since it was read.

    A load can then refuse files from different saves. A folder that a paused writer has left half old and half new goes
    unnoticed. The inode is left out, as some mounts don't keep those.
    """

    target: str  # the path with its links resolved
    size: int
    modified_ns: int
    changed_ns: int


def file_version(path: Path) -> FileVersion | None:
    """Returns a file's version, or None if the file is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return FileVersion(os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def check_version(path: Path, version: FileVersion | None) -> None:
    if file_version(path) != version:
        raise ValueError(
            f"{path} was replaced, truncated or changed during loading; load it again once it is completely saved"
        )


@contextlib.contextmanager
def _open_version(path: Path, version: FileVersion | None) -> Iterator[io.BufferedReader]:
    """Opens a file for reading, and raises afterwards if it is no longer this version."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        check_version(path, version)
        raise ValueError(f"{path} can't be read: {error}") from error
    check_version(path, version)


class _Stored(NamedTuple):
    """One tensor's entry in a header."""

    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str
    start: int  # in bytes, from the start of the file
    end: int


class Header(NamedTuple):
    """The table of contents of one version of a safetensors file."""

    path: Path
    version: FileVersion | None
    tensors: list[_Stored]  # in the order of their data
    metadata: Mapping[str, str]


def read_header(path: Path) -> Header:
    """Parses a file's header, of up to 25 MB, and checks that its tensors fill the rest of the file exactly."""
    from huggingface_hub import errors, parse_local_safetensors_file_metadata

    version = file_version(path)
    with _open_version(path, version) as file:
        file_size = os.fstat(file.fileno()).st_size
        data_start = 8 + int.from_bytes(file.read(8), "little")
        try:
            parsed = parse_local_safetensors_file_metadata(path)
            tensors = [_locate(path, name, info, data_start) for name, info in parsed.tensors.items()]
            tensors.sort(key=lambda stored: (stored.start, stored.end))
            ends = [data_start, *(stored.end for stored in tensors)]
            if [stored.start for stored in tensors] != ends[:-1] or ends[-1] < file_size:
                raise ValueError("its tensors overlap or leave gaps")
        except (errors.SafetensorsParsingError, *_MALFORMED_HEADER_ERRORS) as error:
            reason = str(error).rpartition("): ")[2]  # the library's message starts with the path
            raise ValueError(
                f"{path} is truncated or is not a safetensors file; download it again ({reason})"
            ) from error
    if cut := next((stored for stored in tensors if stored.end > file_size), None):
        raise ValueError(f"{path} is truncated, inside the tensor {cut.name}; download it again")
    return Header(path, version, tensors, parsed.metadata)


def _locate(path: Path, name: str, info: Any, data_start: int) -> _Stored:
    """Checks the numbers of one entry of a header, which huggingface_hub takes on trust."""
    shape = tuple(info.shape)
    start, end = info.data_offsets
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end, end - start)):
        raise ValueError(f"{name} has an impossible shape or place")
    if info.dtype in _TYPES and end - start != math.prod(shape) * _TYPES[info.dtype].itemsize:
        raise ValueError(f"{name} has {end - start} bytes for the shape {shape}")
    return _Stored(name, path, shape, info.dtype, data_start + start, data_start + end)


class TensorFiles:
    """The tensors of a set of files, by their bare names.

    `bare_name` makes those from the stored names, usually by removing a prefix such as "model.".
    Reading a tensor raises `ValueError` if its file has changed since the header was read.
    """

    def __init__(self, files: Sequence[Header | Path], bare_name: Callable[[str], str] = str) -> None:
        headers = [file if isinstance(file, Header) else read_header(file) for file in files]
        self._versions = {header.path: header.version for header in headers}
        self._stored: dict[str, _Stored] = {}
        self.repeated: list[str] = []  # the names that several files hold
        for stored in (stored for header in headers for stored in header.tensors):
            name = bare_name(stored.name)
            if other := self._stored.get(name):
                if other.name != stored.name:
                    raise ValueError(f"the checkpoint has both {other.name} and {stored.name}; remove one")
                self.repeated.append(stored.name)
            self._stored[name] = stored  # the last file's counts, as in transformers

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def add_alias(self, alias: str, name: str) -> None:
        """Gives a tensor a second name, unless another has that."""
        self._stored.setdefault(alias, self._stored[name])

    def stored_name(self, name: str) -> str:
        """Returns a tensor's name in its file, or for a missing tensor the name that its neighbours suggest."""
        if name in self._stored:
            return self._stored[name].name
        module = name.partition(".")[0] + "."
        prefixes = (
            stored.name.removesuffix(bare)
            for bare, stored in self._stored.items()
            if bare.startswith(module) and stored.name.endswith(bare)
        )
        return next(prefixes, "") + name

    def is_float(self, name: str) -> bool:
        """Returns whether a tensor has a floating-point type of 16 bits or more."""
        return self._stored[name].dtype in FLOAT_TYPES

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored[name].shape

    def check(self, name: str, shape: tuple[int, ...], implied_by: str = "config.json") -> None:
        """Raises unless there is a floating-point tensor of this name and shape."""
        self.check_any(name, FLOAT_TYPES, [shape], implied_by)

    def check_any(
        self, name: str, types: Collection[str], shapes: Sequence[tuple[int, ...]], implied_by: str = "config.json"
    ) -> None:
        """Raises unless there is a tensor of this name, with one of these types and one of these shapes."""
        stored = self._stored.get(name)
        if stored is None:
            raise ValueError(f"the checkpoint has no tensor {self.stored_name(name)}")
        _check_type(stored, types)
        if stored.shape not in shapes:
            raise ValueError(f"the tensor {stored.name} has shape {stored.shape}, and {implied_by} implies {shapes[0]}")

    def read(self, name: str) -> np.ndarray:
        stored = self._stored[name]
        return self._read_values(stored, 0, math.prod(stored.shape)).reshape(stored.shape)

    def digest(self, name: str) -> str:
        """Returns `sample_digest` of a tensor, without reading the rest of it."""
        stored = self._stored[name]
        with _open_version(stored.file, self._versions[stored.file]) as file:
            size = stored.end - stored.start
            file.seek(stored.start + _sample_start(size))
            return hashlib.sha256(file.read(min(size, _SAMPLE_BYTES))).hexdigest()

    def are_equal(self, name: str, other_name: str) -> bool:
        """Returns whether two tensors have the same values, whatever their types."""
        pair = (self._stored[name], self._stored[other_name])
        if pair[0].shape != pair[1].shape:
            return False
        size = math.prod(pair[0].shape)
        for first in range(0, size, _COMPARED_AT_ONCE):
            count = min(_COMPARED_AT_ONCE, size - first)
            one, other = (self._read_values(stored, first, count) for stored in pair)
            has_same_bits = one.dtype == other.dtype and one.tobytes() == other.tobytes()
            if not has_same_bits and not np.array_equal(one.astype(np.float64), other.astype(np.float64)):
                return False
        return True

    def _read_values(self, stored: _Stored, first: int, count: int) -> np.ndarray:
        _check_type(stored, _TYPES)
        values = np.empty(count, _TYPES[stored.dtype])
        with _open_version(stored.file, self._versions[stored.file]) as file:
            file.seek(stored.start + first * values.itemsize)
            num_bytes = file.readinto(values.view(np.uint8).data)
        if num_bytes != values.nbytes:
            raise ValueError(f"{stored.file} is truncated, inside the tensor {stored.name}; download it again")
        return values


def fingerprint(files: list[Path]) -> str:
    """Returns a hash of a few samples of each file, which cost next to nothing to read."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for sixteenth in range(16):
                file.seek(path.stat().st_size * sixteenth // 16)
                digest.update(file.read(4096))
    return digest.hexdigest()


def sample_digest(values: np.ndarray) -> str:
    """Returns a hash of a few kilobytes from the middle of a tensor, which training changes like the rest."""
    return hashlib.sha256(
        values.reshape(-1).view(np.uint8)[_sample_start(values.nbytes) :][:_SAMPLE_BYTES].data
    ).hexdigest()


def _sample_start(size: int) -> int:
    return max(0, size - _SAMPLE_BYTES) // 2


def _check_type(stored: _Stored, types: Collection[str]) -> None:
    if stored.dtype not in types:
        raise ValueError(f"the tensor {stored.name} has type {stored.dtype}, and must have {' or '.join(types)}")


@dataclasses.dataclass(frozen=True)
class SaveMark:
    """The mark that a save leaves in the metadata of its safetensors files, by which a later save recognises it."""

    precision: str  # the weights' types, sorted and joined by "+", or QUANTIZED if they were dequantized
    files: list[str]  # those that were saved beside the weights
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, file: Header | Path) -> Self | None:
        """Returns a file's mark, or None if another program wrote the file or it can't be read."""
        try:
            header = file if isinstance(file, Header) else read_header(file)
            return cls(**json.loads(header.metadata[_MARK_KEY]))
        except (LookupError, TypeError, ValueError):
            return None

    @property
    def metadata(self) -> dict[str, str]:
        return {_MARK_KEY: json.dumps(dataclasses.asdict(self))}

    def is_coarser_than(self, other: Self) -> bool:
        as_fine = other.precision, "float32", f"{other.precision}+float32"
        return self.precision not in as_fine and other.precision != QUANTIZED
