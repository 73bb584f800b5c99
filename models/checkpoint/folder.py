"""Reads the files of a folder, or of a repository on the Hugging Face Hub."""

import contextlib
import fnmatch
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...utils import interrupts
from .advice import GGUF_ADVICE
from .tensor_files import FileVersion, Header, check_version, file_version, read_header

LFS_POINTER = b"version https://git-lfs"


class _Silent(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


class Folder:
    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None,
        first_files: Sequence[str],
        download_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """Opens a folder, or a repository whose `first_files` are fetched now. Those may be patterns."""
        self.name = os.fspath(name)
        self._cache_dir = None if download_dir is None else Path(download_dir).expanduser().absolute()
        self._versions: dict[Path, FileVersion | None] = {}  # of each file, when it was first read
        self._headers: dict[Path, Header] = {}
        path = Path(os.path.expanduser(self.name))
        self._on_hub = not (self.name and path.is_dir())
        if not self._on_hub:
            if revision is not None:
                raise ValueError(f"revision={revision!r} applies to Hub names, and {self.name!r} is a folder")
            self.folder = path.absolute()  # it may be read again, after the working directory has changed
        elif path.suffix == ".gguf":
            raise ValueError(f"{self.name!r} can't be loaded; {GGUF_ADVICE}")
        elif path.exists() or path.is_absolute() or self.name.startswith((".", "~")) or self.name.count("/") > 1:
            raise ValueError(f"{self.name!r} is not a folder; give a checkpoint's folder or its name on the Hub")
        else:
            self.folder = self._open_snapshot(first_files, revision)

    @property
    def is_local(self) -> bool:
        """Whether this is the user's own folder, which may change, rather than a snapshot of the Hub."""
        return not self._on_hub

    def check_unchanged(self) -> None:
        """Raises if a file has changed since it was first read, as the files may then be from different saves."""
        for path, version in self._versions.items():
            check_version(path, version)

    def has(self, name: str) -> bool:
        """Returns whether this file is on this machine."""
        return (self.folder / name).is_file()

    def find(self, patterns: Iterable[str]) -> list[str]:
        """Returns the names of the files on this machine that match any of these patterns."""
        paths = (path for pattern in patterns for path in self.folder.glob(pattern))
        return [path.relative_to(self.folder).as_posix() for path in paths if path.is_file()]

    def header(self, path: Path) -> Header:
        """Returns the header of one of the safetensors files. It is parsed again only if the file has changed."""
        if path not in self._headers or self._headers[path].version != file_version(path):
            self._headers[path] = read_header(path)
        return self._headers[path]

    def _hub_has(self, name: str) -> bool:
        """Asks the Hub whether it has a file. There is no retry, so a filled cache stays quick without a network."""
        if self._on_hub:
            from huggingface_hub import file_exists

            with contextlib.suppress(Exception):  # the HTTP client's errors share no base with the Hub's
                return file_exists(self.name, name, revision=self.folder.name)
        return False

    def _fetch(self, names: Sequence[str]) -> None:
        if self._on_hub and not all(map(self.has, names)):
            self._download(names, revision=self.folder.name)  # a snapshot's folder is named after its commit

    def _require(self, patterns: Sequence[str]) -> None:
        """Raises if the repository has a file of these names that is not in the Hub's cache."""
        listing = self._cached_listing() if patterns else []
        listed = (name for pattern in patterns for name in fnmatch.filter(listing, pattern))
        if name := next((name for name in listed if not self.has(name)), None):
            raise ValueError(
                f"{self.name!r} needs its {name}, which is not in the Hub cache and could not be downloaded; "
                f"with a network, run `hf download {self.name} {name}`"
            )

    def _cached_listing(self) -> list[str]:
        """Returns the repository's files, as the Hub's client noted them. Its early versions note none."""
        if not self._on_hub:
            return []
        import huggingface_hub

        with contextlib.suppress(Exception):  # those versions lack both the function and its error
            tree = huggingface_hub.get_cached_repo_tree(self.name, revision=self.folder.name, cache_dir=self._cache_dir)
            return [file.path for file in tree]
        return []

    def _optional_json(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if self.has(name) else {}

    def _read(self, name: str, size: int = -1) -> bytes:
        path = self.folder / name
        self._versions.setdefault(path, file_version(path))
        try:
            with path.open("rb") as file:
                content = file.read(size)
        except OSError as error:
            raise ValueError(f"{path} can't be read: {error}") from error
        if content.startswith(LFS_POINTER):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
        return content

    def _read_text(self, name: str) -> str:
        content = self._read(name)
        try:
            return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.folder / name} is not UTF-8: {error}") from error

    def read_any_json(self, name: str) -> Any:
        text = self._read_text(name)
        try:
            return json.loads(text, object_hook=_tagged_float)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.folder / name} can't be read as JSON: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        content = self.read_any_json(name)
        if not isinstance(content, dict):
            raise ValueError(f"{self.folder / name} must hold a JSON object, not a {type(content).__name__}")
        return content

    def _open_snapshot(self, names: Sequence[str], revision: str | None) -> Path:
        """Fetches these files and returns their folder. Offline it may lack some, so callers use `_require`."""
        from huggingface_hub import errors, snapshot_download

        try:
            return self._download(names, revision)
        except ValueError as error:
            if isinstance(error.__cause__, errors.LocalEntryNotFoundError):
                with contextlib.suppress(errors.LocalEntryNotFoundError):
                    options: dict[str, Any] = {"cache_dir": self._cache_dir, "local_files_only": True}
                    self.folder = Path(snapshot_download(self.name, revision=revision, allow_patterns=[], **options))
                    if self._cached_listing():
                        return self.folder
            raise

    def _download(self, names: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            # Only weights take long enough for a bar.
            bar: Any = None if any(name.endswith(".safetensors") for name in names) else _Silent
            with interrupts.allowed():
                folder = snapshot_download(
                    self.name, revision=revision, cache_dir=self._cache_dir, allow_patterns=list(names), tqdm_class=bar
                )
            return Path(folder)
        except errors.GatedRepoError as error:
            raise ValueError(f"{self.name!r} is gated; accept its terms on the Hub and run `hf auth login`") from error
        except errors.RevisionNotFoundError as error:
            raise ValueError(f"{self.name!r} has no revision {revision!r} on the Hub") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ValueError(f"{self.name!r} is neither a folder nor a model that you can see on the Hub") from error
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            raise ValueError(
                f"{self.name!r} is not a folder, is not whole in the Hub cache, and could not be downloaded; "
                f"check the name and the network ({type(error).__name__}: {str(error).partition('\n')[0]})"
            ) from error


def _tagged_float(found: dict[str, Any]) -> Any:
    """Decodes {"__float__": "Infinity"}, which is how transformers 5 writes infinity."""
    return float(str(found["__float__"])) if found.keys() == {"__float__"} else found
