"""Changes several files of a folder in one step, so that a crash leaves all the old ones or all the new.

A rename changes only one name. So each name first becomes a link that leads through one more link, `current`, to the
file that it had. Pointing `current` at the new files then changes them all, and the links give way to those files.
"""

import os
from collections.abc import Sequence
from pathlib import Path

NEW = "new"  # the subfolder of a staging folder that has the files to move in

_OLD = "old"
_CURRENT = "current"


def prepare_switch(folder: Path, staging: Path, names: Sequence[Path]) -> bool:
    """Returns False if the file system has no links. It changes nothing outside `staging`."""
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


def switch(folder: Path, staging: Path, names: Sequence[Path]) -> None:
    """Gives these names the staged files, and removes those that have none. `settle` must follow."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _link(folder / name, staging / _CURRENT / name, staging)
    _link(staging / _CURRENT, staging / NEW, staging)


def settle(folder: Path, staging: Path) -> None:
    """Puts files in place of the links, at whatever point a switch has stopped. Readers see no change."""
    current = staging / _CURRENT
    if not current.is_symlink():
        return
    paths = (path.relative_to(staging / side) for side in (_OLD, NEW) for path in (staging / side).rglob("*"))
    for name in set(paths):
        link = folder / name
        _temporary_link(link, staging).unlink(missing_ok=True)
        if link.is_symlink() and staging.name in link.readlink().parts:
            if (current / name).is_file():
                (current / name).replace(link)
            else:
                link.unlink()


def _link(path: Path, target: Path, staging: Path) -> None:
    """The link is relative, so that the folder may be moved or copied after a crash."""
    temporary = _temporary_link(path, staging)
    temporary.symlink_to(os.path.relpath(target, path.parent.resolve()))
    temporary.replace(path)


def _temporary_link(path: Path, staging: Path) -> Path:
    return path.with_name(f"{staging.name}.link")
