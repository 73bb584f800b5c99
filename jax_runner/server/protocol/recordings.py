"""Decodes an uploaded recording, and cuts it into clips that the model can hear whole."""

import numpy as np

from ...recordings.process import read_recording

_QUIET_SECONDS = 0.1
_SEARCHED_SHARE = 1 / 6  # of a clip, at its end: five seconds, in which a speaker nearly always pauses


def decode_recording(data: bytes, sample_rate: int, max_seconds: float) -> np.ndarray:
    """Returns [samples] in float32, with the channels averaged."""
    return read_recording(data, sample_rate, max_seconds)[0]


def split_at_pauses(samples: np.ndarray, sample_rate: int, max_seconds: float) -> list[np.ndarray]:
    """Every sample is in one clip. Each cut is at the quietest moment near the end of what the model can hear."""
    longest = int(max_seconds * sample_rate)
    window = int(_QUIET_SECONDS * sample_rate)
    num_windows = max(1, int(longest * _SEARCHED_SHARE) // window)
    search_start = longest - num_windows * window
    clips = []
    while len(samples) > longest:
        loudness = samples[search_start:longest].reshape(num_windows, window).std(axis=1)
        cut = search_start + int(loudness.argmin()) * window + window // 2
        clips.append(samples[:cut])
        samples = samples[cut:]
    return [*clips, samples]
