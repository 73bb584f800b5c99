"""Replaces files in a folder so that a save which fails leaves the earlier one whole."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ... import interrupts

_STAGING_PREFIX = ".jax-runner-saving-"


@contextlib.contextmanager
def staged(folder: Path, last: str, then: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Gives an empty folder to write in. Once all is on disk, its files move into `folder`, and `then` is called.

    `last` is the pattern of the file whose arrival makes the save count. Other files of `folder` stay as they are.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{_STAGING_PREFIX}*"):  # of a process that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    # It lies inside, since the folder may be a mount point.
    with interrupts.held(), contextlib.ExitStack() as cleanup:
        if is_new:
            cleanup.callback(_remove_if_empty, folder)
        staging = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder)))
        yield staging
        files = sorted((path for path in staging.rglob("*") if path.is_file()), key=lambda path: path.match(last))
        for path in files:
            with path.open("rb+") as file:
                os.fsync(file.fileno())  # some file systems say only now that they are full
        interrupts.deliver()
        for path in files:
            target = folder / path.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        then()


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors leaves a file that only its owner can read
    try:
        save_file({name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path.name} can't be written: {error}") from error
    path.chmod(mode)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, default=str) + "\n")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
