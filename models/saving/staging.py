"""Replaces files in a folder so that it always holds one whole save: the earlier one, or the new one.

A rename changes only one name. To change several in one step, each first becomes a link that leads through one more
link, `current`, to the file that it had. Pointing `current` at the new files then changes them all, and the links
give way to those files.
"""

import contextlib
import filecmp
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ...utils import interrupts
from ..checkpoint.tensor_files import SaveMark

_STAGING_PREFIX = ".jax-runner-saving-"
_NEW = "new"  # the subfolder of a staging folder that has the files to move in
_OLD = "old"
_CURRENT = "current"


class StagedSave:
    """A hidden folder for a save's files. It lies inside their destination, since that may be a mount point."""

    def __init__(self, folder: Path, hidden: Path) -> None:
        self.folder = folder
        self.path = hidden / _NEW  # where to write
        self._hidden = hidden
        self.path.mkdir()

    def names(self) -> list[Path]:
        return sorted(path.relative_to(self.path) for path in self.path.rglob("*") if path.is_file())

    def is_unchanged(self, name: Path) -> bool:
        """Returns whether the folder already has this staged file. Weights are not compared."""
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
        elif _prepare_switch(self.folder, self._hidden, [*settings, *weights]):
            _switch(self.folder, self._hidden, [*settings, *weights])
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
    """Yields a staged save, once any other save to this folder is done. Only `commit` changes the folder."""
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
    """Locks a folder. It makes the folder if need be, and then removes it again if it stays empty."""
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
    _settle(folder, hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def _prepare_switch(folder: Path, staging: Path, names: Sequence[Path]) -> bool:
    """Links the present files into `staging`, and changes nothing else. Returns False if links can't be made."""
    try:
        (staging / _OLD).mkdir()
        (staging / _CURRENT).symlink_to(_OLD, target_is_directory=True)
        for name in names:
            if (folder / name).is_file():
                kept = staging / _OLD / name
                kept.parent.mkdir(parents=True, exist_ok=True)
                os.link((folder / name).resolve(), kept)
    except OSError:
        return False
    return True


def _switch(folder: Path, staging: Path, names: Sequence[Path]) -> None:
    """Gives these names the staged files, and removes those that have none. `_settle` must follow."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _link(folder / name, staging / _CURRENT / name, staging)
    _link(staging / _CURRENT, staging / _NEW, staging)


def _settle(folder: Path, staging: Path) -> None:
    """Puts files in place of the links, at whatever point a switch has stopped. Readers see no change."""
    current = staging / _CURRENT
    if not current.is_symlink():
        return
    paths = (path.relative_to(staging / side) for side in (_OLD, _NEW) for path in (staging / side).rglob("*"))
    for name in set(paths):
        link = folder / name
        _temporary_link(link, staging).unlink(missing_ok=True)
        if link.is_symlink() and staging.name in link.readlink().parts:
            if (current / name).is_file():
                (current / name).replace(link)
            else:
                link.unlink()


def _link(path: Path, target: Path, staging: Path) -> None:
    """Makes `path` a link in one step. The link is relative, so that the folder may be moved after a crash."""
    temporary = _temporary_link(path, staging)
    temporary.symlink_to(os.path.relpath(target, path.parent.resolve()))
    temporary.replace(path)


def _temporary_link(path: Path, staging: Path) -> Path:
    return path.with_name(f"{staging.name}.link")
