"""Replaces files in a folder so that it always holds one whole save: the earlier one, or the new one."""

import contextlib
import filecmp
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ...utils import interrupts
from ..checkpoint.save_marks import SaveMark
from .switching import NEW, prepare_switch, settle, switch

_STAGING_PREFIX = ".jax-runner-saving-"


class StagedSave:
    """A hidden folder for a save's files. It lies inside their destination, since that may be a mount point."""

    def __init__(self, folder: Path, hidden: Path) -> None:
        self.folder = folder
        self.path = hidden / NEW  # where to write
        self._hidden = hidden
        self.path.mkdir()

    def names(self) -> list[Path]:
        return sorted(path.relative_to(self.path) for path in self.path.rglob("*") if path.is_file())

    def is_unchanged(self, name: Path) -> bool:
        """Whether the folder already has this staged file. Weights are not compared."""
        pair = self.folder / name, self.path / name
        return name.suffix != ".safetensors" and all(map(Path.is_file, pair)) and filecmp.cmp(*pair, shallow=False)

    def commit(self, entries: Collection[str], stale: Collection[Path] = ()) -> None:
        """Moves the files into the folder, and removes the `stale` ones that they don't replace.

        `entries` are the names by which a reader finds the weights, in its order of preference.
        """
        staged = self.names()
        for name in staged:
            with (self.path / name).open("rb+") as file:
                os.fsync(file.fileno())  # some file systems say only now that they are full
        interrupts.deliver()

        removed = set(stale) - set(staged)
        changed = {name for name in staged if not self.is_unchanged(name)} | removed
        # New shards have names of their own, and none counts unless an index lists it.
        shards = {name for name in changed if fnmatch(str(name), "model*.safetensors") and str(name) not in entries}
        weights = [Path(name) for name in entries if Path(name) in changed]
        weights.sort(key=removed.__contains__)
        settings = sorted(changed - shards - set(weights))

        self._apply(shards - removed)
        earlier = [self.folder / name for name in entries if (self.folder / name).exists()]
        if not settings or not earlier:
            self._apply([*settings, *weights])
        elif prepare_switch(self.folder, self._hidden, [*settings, *weights]):
            switch(self.folder, self._hidden, [*settings, *weights])
        else:  # without links, the old weights step aside, so that they never load with the new settings
            for path in reversed(earlier):
                path.replace(self._hidden / path.name)
            self._apply([*settings, *weights])
        self._apply(shards & removed)

    def _apply(self, names: Collection[Path]) -> None:
        for name in names:
            target = self.folder / name
            if (self.path / name).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).replace(target)
            else:
                target.unlink(missing_ok=True)


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[StagedSave]:
    """Waits for any other save to this folder. Nothing in it changes unless `commit` is called."""
    folder = folder.resolve()
    with interrupts.held(), _locked(folder):
        for leftover in filter(Path.is_dir, list(folder.glob(f"{_STAGING_PREFIX}*"))):  # of a process that was killed
            _clean_up(folder, leftover)
        hidden = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=folder))
        try:
            yield StagedSave(folder, hidden)
        finally:
            _clean_up(folder, hidden)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], mark: SaveMark) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors leaves a file that only its owner can read
    try:
        arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        save_file(arrays, path, {"format": "pt", **mark.metadata})
    except SafetensorError as error:
        raise OSError(f"{path.name} can't be written: {error}") from error
    path.chmod(mode)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, default=str) + "\n")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and then removes it again if it stays empty."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            with interrupts.allowed(), contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        if is_new:
            cleanup.callback(_remove_if_empty, folder)
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _clean_up(folder: Path, hidden: Path) -> None:
    settle(folder, hidden)
    shutil.rmtree(hidden, ignore_errors=True)
