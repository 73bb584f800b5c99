"""Turns a recording's bytes into samples. This changes PyAV's logging, so `process.py` runs it in a subprocess."""

import functools
import io
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from . import damage, joins

_LOWEST_RATE = 1_000
_MAX_SAMPLES_PER_SECOND = 384_000  # in all channels; a few bytes of FLAC can stand for any number
_FORMATS = "FLAC, MP3, MP4, MPEG, M4A, Ogg, WAV or WebM"
# None of these opens another file, as a playlist's demuxer does. MP4 has references, which are off by default.
_DEMUXERS = "aac,aiff,au,avr,caf,epaf,flac,iff,ircam,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,pvf,voc,w64,wav"
_BARE_STREAMS = ("mp3", "aac")  # frames and tags, with no container around them
# A whole file of these may start or end with a packet that is a tag, or only a part of a frame.
_RAGGED_ENDS = (*_BARE_STREAMS, "mpeg", "mpegts", "wav")
_AMBIGUOUS_IN_WAV = ("amrnb", "g726")  # libsndfile gives their numbers to other codecs, which would come out as noise


class AudioBlock(NamedTuple):
    samples: np.ndarray  # [samples] in float32, with the channels averaged
    sample_rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate


def decode(data: bytes, sample_rate: int | None, max_seconds: float) -> Iterator[AudioBlock]:
    """Yields all the audio at one rate, which by default is that of its start, or raises ValueError."""
    blocks = _check_length(_read_files(data), max_seconds)
    for own_rate, run in itertools.groupby(blocks, lambda block: block.sample_rate):
        sample_rate = sample_rate or own_rate
        yield from _resample(run, own_rate, sample_rate)


def _resample(blocks: Iterator[AudioBlock], own_rate: int, sample_rate: int) -> Iterator[AudioBlock]:
    if own_rate == sample_rate:
        yield from blocks
        return
    import soxr  # type: ignore[import-untyped]

    resampler = soxr.ResampleStream(own_rate, sample_rate, num_channels=1)
    for block in blocks:
        yield AudioBlock(resampler.resample_chunk(block.samples), sample_rate)
    yield AudioBlock(resampler.resample_chunk(np.zeros(0, np.float32), last=True), sample_rate)


def _check_length(blocks: Iterator[AudioBlock], max_seconds: float) -> Iterator[AudioBlock]:
    """Yields the blocks, and raises once they pass `max_seconds`. A header's length can't be trusted."""
    seconds = 0.0
    for block in blocks:
        seconds += block.seconds
        if round(seconds, 6) > max_seconds:
            raise ValueError(f"file lasts more than {max_seconds:g} seconds, which is the limit; split it")
        yield block
    if not seconds:
        raise ValueError("file has no samples")


def _read_files(data: bytes) -> Iterator[AudioBlock]:
    """Yields the audio of each of the files that lie end to end in the data. FFmpeg may stop after the first."""
    import av

    av.logging.set_level(av.logging.ERROR)  # some demuxers report damage only there
    av.logging.set_skip_repeated(False)
    allowed = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "codec_whitelist": _sound_codecs()}
    start = 0
    while not start or start < len(data):  # FFmpeg refuses empty data
        start, end = joins.find_file(data, start)
        file = data[start:end]
        try:
            with av.logging.Capture() as log, av.open(io.BytesIO(file), "r", container_options=allowed) as container:
                start += yield from _read_file(file, container, log)
        except (av.FFmpegError, IndexError, UnicodeError) as error:  # PyAV trips over a late stream, or a bad name
            reason = getattr(error, "strerror", error)
            raise ValueError(f"file can't be decoded ({reason}); send a whole {_FORMATS} file") from error


@functools.cache
def _sound_codecs() -> str:
    """Returns the names of the decoders that may run. FFmpeg would otherwise probe a video's pictures."""
    import av

    names = []
    for name in av.codecs_available:
        try:
            names += [name] if av.Codec(name, "r").type == "audio" else []
        except av.codec.codec.UnknownCodecError:  # it only encodes
            continue
    return ",".join(names)


def _read_file(data: bytes, container: Any, log: list[tuple[int, str, str]]) -> Generator[AudioBlock, None, int]:
    """Yields the first sound track of the file that the data starts with, and returns where that file ends."""
    kind = container.format.name.partition(",")[0]
    stream = _open_sound_track(container, kind)
    seconds = 0.0
    positions: list[int] = []  # of the packets of every stream
    read_to = 0
    has_skipped = False
    for packet in container.demux():
        if kind in _BARE_STREAMS and read_to and (next_file := joins.after_tags(data, read_to)):
            return next_file
        blocks = _decode_packet(packet, kind) if packet.stream.index == stream.index else []
        if blocks is None and kind in _RAGGED_ENDS:
            has_skipped = seconds > 0
            continue
        if blocks and has_skipped and kind in _BARE_STREAMS and joins.next_file(data, positions[-1] + 1) < packet.pos:
            break  # the file stopped within a frame, and this packet is the next file's
        if blocks is None or (blocks and has_skipped):
            raise ValueError(f"file is damaged or cut short after {seconds:.1f} seconds; export it again")
        if packet.pos is not None:
            positions.append(packet.pos)
            read_to = max(read_to, packet.pos + packet.size)
        seconds += sum(block.seconds for block in blocks)
        yield from blocks

    end = joins.next_file(data, max(positions) + 1) if positions else len(data)
    errors = [message for _, source, message in log if source in (container.format.name, kind)]
    if damage.has_lost_audio(kind, damage.DemuxRecord(data[:end], positions, read_to, errors, seconds, container)):
        raise ValueError("file is damaged or cut short, so some of its audio can't be decoded; export it again")
    return end


def _open_sound_track(container: Any, kind: str) -> Any:
    if not container.streams.audio:
        raise ValueError("file has no sound track")
    stream = container.streams.audio[0]
    if stream.codec_context is None or (kind == "wav" and stream.codec_context.name in _AMBIGUOUS_IN_WAV):
        raise ValueError("file can't be decoded, since its codec is not supported; convert it to FLAC")
    stream.codec_context.thread_count = 1
    if stream.codec_context.name == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    if kind == "caf" and stream.codec_context.name == "alac":
        stream.codec_context.options = {"flags2": "+skip_manual"}  # FFmpeg would trim the last frame a second time
    return stream


def _decode_packet(packet: Any, kind: str) -> list[AudioBlock] | None:
    """Returns a packet's audio, or None if the packet is damaged."""
    import av

    # MP3's decoder would pass over zeros without a word.
    is_junk = kind in _BARE_STREAMS and packet.size and bytes(packet)[0] != 0xFF
    if is_junk or (packet.is_corrupt and kind == "mov"):
        return None
    try:
        return [_mix_down(frame) for frame in packet.decode()]
    except av.FFmpegError:
        return None


def _mix_down(frame: Any) -> AudioBlock:
    num_channels = frame.layout.nb_channels
    _check_rate(frame.sample_rate, num_channels)
    values = frame.to_ndarray()  # [channels, samples] if it is planar, and else [1, samples * channels]
    samples = (values.T if frame.format.is_planar else values.reshape(-1, num_channels)).mean(axis=1, dtype=np.float32)
    if values.dtype.kind in "iu":
        full_scale = 2.0 ** (8 * values.itemsize - 1)
        samples = samples / full_scale - (values.dtype.kind == "u")
    return AudioBlock(samples, frame.sample_rate)


def _check_rate(sample_rate: int, num_channels: int) -> None:
    if sample_rate < _LOWEST_RATE or sample_rate * num_channels > _MAX_SAMPLES_PER_SECOND:
        raise ValueError(
            f"file has {num_channels} channels at {sample_rate:,} Hz; the rate must be at least {_LOWEST_RATE:,}, "
            f"and at most {_MAX_SAMPLES_PER_SECOND:,} divided by the channels"
        )
