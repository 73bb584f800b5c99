"""Finds the audio that FFmpeg's demuxers pass over without raising an error.

A stream that merely stops, as a live recording's does, has lost nothing that is in the file.
"""

import bisect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from . import joins

_MAX_UNKNOWN_BYTES = 1 << 10  # after the last of the audio
_MAX_CUT_FRAME_BYTES = 1 << 13
_MAX_FLAC_FRAME_BYTES = 1 << 15
_MAX_ROUNDING_SECONDS = 1e-3
_CHUNK_HEADER = re.compile(rb"\0?[ -~]{4}(?P<size>....)", re.DOTALL)  # of a WAV file, where sizes are padded to even
_SEGMENT_HEADER = re.compile(rb"\x18\x53\x80\x67\x01(?P<size>.{7})", re.DOTALL)  # of WebM, around all the rest
_MPEG_START = re.compile(rb"\0\0\x01\xba|(\x47.{187}){4}", re.DOTALL)  # of a program stream, or a transport stream
_BOX_TYPE = re.compile(rb"[ -~]{4}")


class Reading(NamedTuple):
    """What is known once FFmpeg has read a file to what it takes for the end."""

    data: bytes
    positions: list[int]  # of the packets of every stream
    read_to: int  # the end of the last packet
    errors: list[str]  # those that the demuxer logged
    seconds: float  # of audio that was decoded
    container: Any  # PyAV's


def has_lost_audio(kind: str, reading: Reading) -> bool:
    """Returns whether audio was passed over. `kind` is the demuxer's name."""
    return kind in _CHECKS and _CHECKS[kind](reading)


def _in_frames(reading: Reading) -> bool:
    """Only tags and a part of a frame may follow the last frame."""
    return _num_untagged_bytes(reading.data, reading.read_to) > _MAX_CUT_FRAME_BYTES


def _in_samples(reading: Reading) -> bool:
    """The demuxer stops after the samples that the header counts."""
    return _starts_audio(reading.data, reading.read_to)


def _in_flac(reading: Reading) -> bool:
    """The parser drops a damaged frame. It also logs an error for a tag, which may follow the whole of the audio."""
    stream = reading.container.streams.audio[0]
    if not stream.duration:
        return bool(reading.errors)
    is_short = reading.seconds < stream.duration * stream.time_base - _MAX_ROUNDING_SECONDS
    num_last_bytes = _num_untagged_bytes(reading.data, max(reading.positions, default=0))
    return is_short or (bool(reading.errors) and num_last_bytes > _MAX_FLAC_FRAME_BYTES)


def _in_matroska(reading: Reading) -> bool:
    """The demuxer skips to the next cluster. A browser's recording has no duration, and may stop within a block."""
    unread = len(reading.data) - reading.read_to
    may_stop = reading.container.duration is None and unread <= _MAX_CUT_FRAME_BYTES
    if any(not (may_stop and "ended prematurely" in message) for message in reading.errors):
        return True
    segment = _SEGMENT_HEADER.search(reading.data, 0, _MAX_UNKNOWN_BYTES)
    return segment is not None and _starts_audio(reading.data, segment.end() + int.from_bytes(segment["size"]))


def _in_mp4(reading: Reading) -> bool:
    """The demuxer passes over a fragment whose index is damaged, or stops there."""
    data = reading.data
    positions = sorted(reading.positions)
    is_fragmented = False
    start = 0
    while start + 8 <= len(data):
        size = int.from_bytes(data[start : start + 4])
        name = data[start + 4 : start + 8]
        size = {0: len(data) - start, 1: int.from_bytes(data[start + 8 : start + 16])}.get(size, size)
        if size < 8 or not _BOX_TYPE.match(name):
            return _starts_audio(data, start) or (is_fragmented and len(data) - start > _MAX_UNKNOWN_BYTES)
        is_fragmented |= name == b"moof"
        is_unread = bisect.bisect(positions, start) == bisect.bisect(positions, start + size)
        if is_fragmented and name == b"mdat" and size > _MAX_UNKNOWN_BYTES and is_unread:
            return True
        start += size
    return any("partial file" in message for message in reading.errors)


def _in_ogg(reading: Reading) -> bool:
    """The demuxer skips a page that is missing, or whose checksum is wrong."""
    data = reading.data
    last_pages: dict[bytes, joins.OggPage] = {}
    end = 0
    for page in joins.ogg_pages(data, 0):
        before = last_pages.get(page.stream)
        # A radio's listener gets the headers, and then pages from wherever the stream is.
        if before is not None and before.has_audio and page.number > before.number + 1:
            return True
        last_pages[page.stream] = page
        end = page.end
    is_closed = all(page.is_last for page in last_pages.values())
    is_unread = not is_closed and _num_untagged_bytes(data, end) > _MAX_UNKNOWN_BYTES
    return is_unread or _starts_audio(data, end) or any("CRC mismatch" in message for message in reading.errors)


def _in_wav(reading: Reading) -> bool:
    """A recorder that crashed leaves a header which counts only the first of the samples."""
    rest = reading.data[joins.skip_tags(reading.data, reading.read_to) :]
    chunk = _CHUNK_HEADER.match(rest)
    is_chunk = chunk is not None and int.from_bytes(chunk["size"], "little") <= len(rest)
    return len(rest) > _MAX_UNKNOWN_BYTES and not is_chunk


def _num_untagged_bytes(data: bytes, position: int) -> int:
    """Returns how many bytes follow a position, without tags and padding."""
    return len(data[joins.skip_tags(data, position) :].partition(b"APETAGEX")[0].rstrip(b"\0"))


def _starts_audio(data: bytes, position: int) -> bool:
    """Returns whether an MPEG stream, or bare frames of MP3 or AAC, follow the end of a container."""
    is_start = any(pattern.match(data, position) for pattern in (joins.FRAME_SYNC, _MPEG_START))
    return is_start and len(data) - position > _MAX_UNKNOWN_BYTES


_CHECKS: dict[str, Callable[[Reading], bool]] = {
    "aac": _in_frames,
    "aiff": _in_samples,
    "caf": _in_samples,
    "flac": _in_flac,
    "matroska": _in_matroska,
    "mov": _in_mp4,
    "mp3": _in_frames,
    "ogg": _in_ogg,
    "w64": _in_samples,
    "wav": _in_wav,
}
