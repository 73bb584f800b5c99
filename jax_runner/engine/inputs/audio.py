"""Turns a caller's clip into the features that Whisper's encoder reads."""

import hashlib
import importlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...utils import checks
from ..records import AudioFeatures
from .model_inputs import ModelInputs

_FORM = '{"prompt": text, "multi_modal_data": {"audio": (samples, sample_rate)}}'
_SAMPLE_RATES = (1_000, 768_000)
_MAX_CHANNELS = 8
_MAX_AMPLITUDE = 100  # a mix or a filter may overshoot 1, but this far only integers that were cast to floats


class AudioInputs(ModelInputs):
    """The inputs of an encoder-decoder such as Whisper: a clip, and the start of its transcript."""

    adds_special_tokens = False  # the tokenizer would end the transcript before it has begun
    num_start_tokens = 1  # the start of the transcript, or of the context before it

    def __init__(self, extractor: Any, start_id: int | None) -> None:
        """Takes transformers' feature extractor, and the id of the token that begins a transcript."""
        self.sample_rate: int = extractor.sampling_rate
        self.max_seconds: float = extractor.n_samples / extractor.sampling_rate
        self._extractor = extractor
        self._start_id = start_id

    def with_start(self, token_ids: list[int]) -> list[int]:
        """Adds the start of the transcript, unless the ids have it. Earlier text may stand before it, as context."""
        return token_ids if self._start_id is None or self._start_id in token_ids else [self._start_id, *token_ids]

    def read_media(self, name: str, media: Mapping[str, Any]) -> AudioFeatures:
        return self.read(name, media.get("audio"))

    def read(self, name: str, audio: Any) -> AudioFeatures:
        if isinstance(audio, AudioFeatures):  # a beam has the features of an earlier request
            return audio
        if audio is None:
            raise ValueError(f"{name} has no audio, and this model needs it; give {_FORM}")
        if isinstance(audio, list) and len(audio) == 1:  # vLLM's list of a prompt's clips
            [audio] = audio
        if not isinstance(audio, tuple | list) or len(audio) != 2 or isinstance(audio[1], tuple | list):
            raise TypeError(f"the audio of {name} must be one clip with its rate, as in {_FORM}")
        sample_rate = checks.number(f"the sample rate of {name}", audio[1], *_SAMPLE_RATES)
        samples = self._read_samples(f"the audio of {name}", audio[0], sample_rate)
        if sample_rate != self.sample_rate:
            samples = self._resample(name, samples, sample_rate)
        frames = self._extract(samples)
        return AudioFeatures(frames, b"audio" + hashlib.sha256(frames).digest())

    def _read_samples(self, name: str, given: Any, sample_rate: float) -> np.ndarray:
        """Returns [samples] in float32. Channels are averaged, on whichever axis is the short one."""
        if not isinstance(given, list | tuple) and not hasattr(given, "__array__"):
            raise TypeError(f"{name} must be an array of samples, not {checks.brief(given)}")
        samples = np.asarray(given)
        if samples.dtype.kind in "iu":
            raise ValueError(
                f"{name} has {samples.dtype} samples, whose full scale isn't known; give floats from -1 to 1, "
                "such as samples / 32768 for 16 bits"
            )
        if samples.dtype.kind not in "fV":  # bfloat16's kind is V
            raise TypeError(f"{name} must hold floats from -1 to 1, not {samples.dtype}")
        if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
            samples = samples.T
        if not samples.size or samples.ndim not in (1, 2) or samples.size > _MAX_CHANNELS * len(samples):
            raise ValueError(
                f"{name} has the shape {samples.shape}; it must have at least one sample, and at most "
                f"{_MAX_CHANNELS} channels"
            )
        if len(samples) / sample_rate > self.max_seconds:
            rounded_up = math.ceil(1000 * len(samples) / sample_rate) / 1000  # so that it never reads as the limit
            raise ValueError(
                f"{name} lasts {rounded_up:,.3f} seconds, and the model hears at most {self.max_seconds:g}; "
                "split it, and give each part as a prompt"
            )
        samples = samples.astype(np.float32)
        if not (peak := np.abs(samples).max()) <= _MAX_AMPLITUDE:
            raise ValueError(f"{name} has a sample of size {peak}; they must be finite, and scaled to -1 to 1")
        return samples.mean(axis=1) if samples.ndim == 2 else samples

    def _resample(self, name: str, samples: np.ndarray, sample_rate: float) -> np.ndarray:
        try:
            soxr = importlib.import_module("soxr")
        except ImportError:
            raise ValueError(
                f"{name} has the sample rate {sample_rate:g}, and the model's is {self.sample_rate}; "
                "resample it, or install soxr, which does (pip install soxr)"
            ) from None
        return soxr.resample(samples, sample_rate, self.sample_rate)

    def _extract(self, samples: np.ndarray) -> np.ndarray:
        """Returns [frames, mel bins]. All frames of padding are alike, so it pads only until there is one."""
        extractor = self._extractor
        length = min(extractor.n_samples, len(samples) + 2 * (extractor.n_fft + extractor.hop_length))
        features = extractor(samples, sampling_rate=self.sample_rate, max_length=length, return_tensors="np")
        return np.ascontiguousarray(features["input_features"][0].T, np.float32)
