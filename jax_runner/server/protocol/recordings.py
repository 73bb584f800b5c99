"""Decodes an uploaded recording, and cuts it into clips that the model can hear whole."""

import io

import numpy as np

_LOWEST_RATE = 1_000
MAX_SAMPLES_PER_SECOND = 384_000  # in all channels; a few bytes of FLAC can stand for any number
_BLOCK_SAMPLES = 1 << 18
_QUIET_SECONDS = 0.1
_SEARCHED_SHARE = 1 / 6  # of a clip, at its end: five seconds, in which a speaker nearly always pauses


def decode_recording(data: bytes, sample_rate: int, max_seconds: float) -> np.ndarray:
    """[samples] in float32, with the channels averaged. A header can lie, so the length is checked as it comes."""
    import soundfile  # type: ignore[import-untyped]
    import soxr  # type: ignore[import-untyped]

    blocks = []
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            _check_rate(file.samplerate, file.channels)
            resampler = soxr.ResampleStream(file.samplerate, sample_rate, num_channels=1)
            num_frames = 0
            while len(block := file.read(_BLOCK_SAMPLES // file.channels, "float32", always_2d=True)):
                num_frames += len(block)
                if num_frames > max_seconds * file.samplerate:
                    raise ValueError(f"file lasts more than {max_seconds:g} seconds, which is the limit; split it")
                blocks.append(resampler.resample_chunk(block.mean(axis=1)))
            blocks.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    except soundfile.LibsndfileError as error:
        advice = "send WAV, FLAC, Ogg or MP3, and convert MP4, M4A or WebM"
        raise ValueError(f"file can't be decoded ({error.error_string}); {advice}") from error
    samples = np.concatenate(blocks)
    if not len(samples):
        raise ValueError("file has no samples")
    return samples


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


def _check_rate(sample_rate: int, num_channels: int) -> None:
    if sample_rate < _LOWEST_RATE or sample_rate * num_channels > MAX_SAMPLES_PER_SECOND:
        raise ValueError(
            f"file has {num_channels} channels at {sample_rate:,} Hz; the rate must be at least {_LOWEST_RATE:,}, "
            f"and at most {MAX_SAMPLES_PER_SECOND:,} divided by the channels"
        )
