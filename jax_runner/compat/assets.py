"""The recordings of vLLM's examples. They are kept where vLLM keeps them, and downloaded at their first use."""

import dataclasses
import os
import tempfile
import urllib.request
from pathlib import Path

import numpy as np

from ..recordings.process import read_recording
from ..utils import checks

_SOURCE = "https://vllm-public-assets.s3.us-west-2.amazonaws.com/multimodal_asset"
_NAMES = ("azacinto_foscolo", "mary_had_lamb", "winning_call")
_TIMEOUT_SECONDS = 30
_MAX_SECONDS = 3600


@dataclasses.dataclass(frozen=True)
class AudioAsset:
    name: str

    def __post_init__(self) -> None:
        checks.one_of("name", self.name, _NAMES)

    @property
    def url(self) -> str:
        return f"{_SOURCE}/{self.name}.ogg"

    @property
    def audio_and_sample_rate(self) -> tuple[np.ndarray, int]:
        try:
            samples, sample_rate = read_recording(self.get_local_path().read_bytes(), None, _MAX_SECONDS)
        except ModuleNotFoundError as error:
            error.add_note("AudioAsset reads its file with PyAV: pip install av soxr")
            raise
        return samples.copy(), sample_rate  # a script may write to it

    def get_local_path(self) -> Path:
        path = _cache_folder() / f"{self.name}.ogg"
        if not path.exists():
            _download(self.url, path)
        return path


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm", "assets")
    return Path(os.environ.get("VLLM_ASSETS_CACHE") or default, "vllm_public_assets").expanduser()


def _download(url: str, path: Path) -> None:
    """Downloads a file, which appears whole or not at all."""
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read()
    except OSError as error:
        raise ValueError(f"{url} can't be downloaded ({error}); put a copy at {path}") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(content)
        partial.replace(path)
