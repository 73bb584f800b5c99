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
_CHUNK_HEADER = re.compile(rb"\0?[ -~]{4}(?P<size>....)", re.DOTALL)  # in WAV, where sizes are padded to even
_SEGMENT_HEADER = re.compile(rb"\x18\x53\x80\x67\x01(?P<size>.{7})", re.DOTALL)  # of WebM, around all the rest
_MPEG_START = re.compile(rb"\0\0\x01\xba|(\x47.{187}){4}", re.DOTALL)  # of a program stream, or a transport stream
_BOX_TYPE = re.compile(rb"[ -~]{4}")


class DemuxRecord(NamedTuple):
    """The record of FFmpeg's pass over a file, up to what FFmpeg takes for the end."""

    data: bytes
    positions: list[int]  # of the packets of every stream
    read_to: int  # the end of the last packet
    errors: list[str]  # logged by the demuxer
    seconds: float  # of audio that was decoded
    container: Any  # PyAV's


def has_lost_audio(kind: str, record: DemuxRecord) -> bool:
    """Returns whether audio was passed over. `kind` is the demuxer's name."""
    return kind in _CHECKS and _CHECKS[kind](record)


def _lost_in_frames(record: DemuxRecord) -> bool:
    """Checks MP3 and AAC, where only tags and a part of a frame may follow the last frame."""
    return _num_untagged_bytes(record.data, record.read_to) > _MAX_CUT_FRAME_BYTES


def _lost_in_samples(record: DemuxRecord) -> bool:
    """Checks AIFF, CAF and Wave64, whose demuxers stop after the samples that the header counts."""
    return _starts_audio(record.data, record.read_to)


def _lost_in_flac(record: DemuxRecord) -> bool:
    """Checks FLAC, whose parser drops a damaged frame. The parser also logs an error for a harmless trailing tag."""
    stream = record.container.streams.audio[0]
    if not stream.duration:
        return bool(record.errors)
    is_short = record.seconds < stream.duration * stream.time_base - _MAX_ROUNDING_SECONDS
    num_last_bytes = _num_untagged_bytes(record.data, max(record.positions, default=0))
    return is_short or (bool(record.errors) and num_last_bytes > _MAX_FLAC_FRAME_BYTES)


def _lost_in_matroska(record: DemuxRecord) -> bool:
    """Checks WebM, whose demuxer skips a bad cluster. A browser's recording has no duration, and may be cut."""
    unread = len(record.data) - record.read_to
    may_stop = record.container.duration is None and unread <= _MAX_CUT_FRAME_BYTES
    if any(not (may_stop and "ended prematurely" in message) for message in record.errors):
        return True
    segment = _SEGMENT_HEADER.search(record.data, 0, _MAX_UNKNOWN_BYTES)
    return segment is not None and _starts_audio(record.data, segment.end() + int.from_bytes(segment["size"]))


def _lost_in_mp4(record: DemuxRecord) -> bool:
    """Checks MP4, whose demuxer passes over a fragment with a damaged index, or stops there."""
    data = record.data
    positions = sorted(record.positions)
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
    return any("partial file" in message for message in record.errors)


def _lost_in_ogg(record: DemuxRecord) -> bool:
    """Checks Ogg, whose demuxer skips a page that is missing or has a wrong checksum."""
    data = record.data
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
    return is_unread or _starts_audio(data, end) or any("CRC mismatch" in message for message in record.errors)


def _lost_in_wav(record: DemuxRecord) -> bool:
    """Checks WAV, where a recorder that crashed leaves a header which counts only the first of the samples."""
    rest = record.data[joins.skip_tags(record.data, record.read_to) :]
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


_CHECKS: dict[str, Callable[[DemuxRecord], bool]] = {
    "aac": _lost_in_frames,
    "aiff": _lost_in_samples,
    "caf": _lost_in_samples,
    "flac": _lost_in_flac,
    "matroska": _lost_in_matroska,
    "mov": _lost_in_mp4,
    "mp3": _lost_in_frames,
    "ogg": _lost_in_ogg,
    "w64": _lost_in_samples,
    "wav": _lost_in_wav,
}
