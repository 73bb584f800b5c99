"""Finds where one file ends and the next begins, in recordings that were joined end to end."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# How a file of each format starts. Each pattern is too long to turn up by chance.
_STARTS = (
    re.compile(rb"OggS\0\x02\0{8}"),
    re.compile(rb"fLaC[\0\x80]\0\0\x22"),
    re.compile(rb"R(IFF|IFX|F64)....WAVE", re.DOTALL),
    re.compile(rb"riff\x2e\x91\xcf\x11"),  # Wave64
    re.compile(rb"caff\0\x01\0\0desc"),
    re.compile(rb"\.snd\0\0......\0\0\0", re.DOTALL),  # AU
    re.compile(rb"NIST_1A\n"),
    re.compile(rb"FORM....AIF[FC]", re.DOTALL),
    re.compile(rb"\x1a\x45\xdf\xa3.{1,48}?(webm|matroska)", re.DOTALL),
    re.compile(rb"\0\0\0.ftyp(?!avif|heic|mif1)[ -~]{4}", re.DOTALL),  # MP4, but not the picture on a cover
)
_ID3_HEADER = re.compile(rb"ID3[\2-\4]\0(?P<flags>.)(?P<size>[\0-\x7f]{4})", re.DOTALL)
_APE_HEADER = re.compile(rb"APETAGEX\xd0\x07\0\0(?P<size>....).{7}[\xa0-\xff]", re.DOTALL)
_OTHER_TAG = re.compile(rb"LYRICSBEGIN.*?LYRICS(200|END)|TAG\+.{223}(?=TAG)|TAG.{125}|\0+(?=ID3|TAG|APE|\Z)", re.DOTALL)
FRAME_SYNC = re.compile(rb"\0*\xff[\xe0-\xff]")  # of MP3 or AAC, after any padding
_ID3_HAS_FOOTER = 0x10
_APE_HEADER_BYTES = 32
_OGG_HEADER_BYTES = 27


class OggPage(NamedTuple):
    start: int
    end: int
    is_first: bool  # of its stream
    is_last: bool
    has_audio: bool
    stream: bytes
    number: int


def find_file(data: bytes, start: int) -> tuple[int, int]:
    """Returns the span from a file's start, past any tags before its container, to the next file of its format."""
    first = skip_tags(data, start)
    for pattern in _STARTS:
        if pattern.match(data, first):
            # Each of an Ogg file's streams has such a start, and they all come before its other pages.
            after = next((page.start for page in ogg_pages(data, first) if not page.is_first), first + 1)
            return first, found.start() if (found := pattern.search(data, after)) else len(data)
    return start, len(data)


def next_file(data: bytes, position: int) -> int:
    """Returns where a file of any format starts after a position, or else the length of the data."""
    starts = [found.start() for pattern in _STARTS if (found := pattern.search(data, position))]
    tags = (found.start() for found in _ID3_HEADER.finditer(data, position))
    tagged = next((start for start in tags if FRAME_SYNC.match(data, skip_tags(data, start))), len(data))
    return min([*starts, tagged])


def after_tags(data: bytes, position: int) -> int | None:
    """Returns where the next file starts, if one follows the MP3 or AAC frame that ends at this position."""
    if data[position : position + 1] == b"\xff":
        return None
    start = skip_tags(data, position)
    if any(pattern.match(data, start) for pattern in _STARTS):
        return start
    return start if start > position and FRAME_SYNC.match(data, start) else None


def skip_tags(data: bytes, position: int) -> int:
    """Returns the position after any tags, which hold titles and pictures."""
    while True:
        if header := _ID3_HEADER.match(data, position):
            size = sum(byte << 7 * place for place, byte in enumerate(reversed(header["size"])))
            position = header.end() + size + (len(header[0]) if header["flags"][0] & _ID3_HAS_FOOTER else 0)
        elif header := _APE_HEADER.match(data, position):
            position += _APE_HEADER_BYTES + int.from_bytes(header["size"], "little")
        elif tag := _OTHER_TAG.match(data, position):
            position = tag.end()
        else:
            return position


def ogg_pages(data: bytes, start: int) -> Iterator[OggPage]:
    """Yields the pages that follow each other with nothing between them. The last may be cut short."""
    while data.startswith(b"OggS", start) and start + _OGG_HEADER_BYTES <= len(data):
        header = data[start : start + _OGG_HEADER_BYTES]
        body = start + _OGG_HEADER_BYTES + header[26]
        end = body + sum(data[start + _OGG_HEADER_BYTES : body])
        yield OggPage(
            start=start,
            end=end,
            is_first=bool(header[5] & 2),
            is_last=bool(header[5] & 4),
            has_audio=any(header[6:14]),
            stream=header[14:18],
            number=int.from_bytes(header[18:22], "little"),
        )
        start = end
