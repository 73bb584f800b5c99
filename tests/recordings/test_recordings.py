"""Recordings are decoded whole, or refused."""

import ctypes
import functools
import io
import os
import struct
import sys

import numpy as np
import pytest

from jax_runner.recordings import decoder, joins
from jax_runner.recordings.process import read_recording
from tests.support.recordings import FORMATS, encoded
from tests.support.tiny_encoders import SAMPLE_RATE, clip

ID3V1 = b"TAG" + b"A title".ljust(125, b"\0")
MAX_PADDING = SAMPLE_RATE // 5  # what an encoder may add to a file, in samples


@functools.cache
def recording(form, seed=2, seconds=1.0, rate=48_000, channels=2, **options):
    samples = np.pad(clip(seed, seconds, rate), (0, rate // 40))  # MP2's encoder drops the last few
    return encoded(np.stack([samples] * channels, axis=1), rate, form, **options)


def decoded(data, max_seconds=60):
    return np.concatenate([block.samples for block in decoder.decode(data, SAMPLE_RATE, max_seconds)])


def assert_holds(samples, *clips):
    """Each clip is there whole and in its turn, after whatever delay its codec has."""
    for wanted in clips:
        delay = np.correlate(samples[: len(wanted) + MAX_PADDING], wanted).argmax()
        assert np.corrcoef(samples[delay : delay + len(wanted)], wanted)[0, 1] > 0.95
        samples = samples[delay + len(wanted) :]
    assert len(samples) < MAX_PADDING


def noise(size):
    return np.random.default_rng(0).bytes(size)


def id3_with_a_picture():
    picture = b"\0image/jpeg\0\3\0" + noise(20_000)
    body = b"APIC" + struct.pack(">IH", len(picture), 0) + picture
    return b"ID3\3\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body


def ape_with_a_picture():
    item = struct.pack("<II", 20_000, 2) + b"Cover\0" + noise(20_000)
    header, footer = (b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, bits << 24) for bits in (0xA0, 0x80))
    return header + item + footer


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_is_decoded_whole_alone_and_joined(form):
    first = recording(form)
    second = recording(form, seed=3, rate=24_000, channels=2 if form == "vorbis" else 1)
    assert_holds(decoded(first), clip(2))
    assert_holds(decoded(first + second + first), clip(2), clip(3), clip(2))


@pytest.mark.parametrize("forms", [("opus", "vorbis"), ("wav", "mp3"), ("bare mp3", "opus"), ("flac", "m4a")])
def test_files_of_two_formats_may_be_joined(forms):
    assert_holds(decoded(recording(forms[0]) + recording(forms[1], seed=3)), clip(2), clip(3))


@pytest.mark.parametrize("num_missing", [1, 100, 300])
def test_an_mp3_that_stops_within_a_frame_may_be_joined(num_missing):
    for second in (recording("mp3", seed=3), id3_with_a_picture() + recording("bare mp3", seed=3)):
        assert_holds(decoded(recording("mp3")[:-num_missing] + second), clip(2), clip(3))


@pytest.mark.parametrize("form", ["webm", "flac", "wav"])
def test_a_file_may_lack_its_length(form):
    assert recording(form, is_live=True) != recording(form)
    assert_holds(decoded(recording(form, is_live=True)), clip(2))


def test_a_browsers_clusters_may_lack_their_sizes_too():
    cluster = b"\x1f\x43\xb6\x75"
    head, *clusters = recording("webm", seconds=3.0, is_live=True).split(cluster)
    bodies = [one[9 - one[0].bit_length() :] for one in clusters]  # a size's first byte says how long the size is
    data = (cluster + b"\x01" + b"\xff" * 7).join([head, *bodies])
    assert len(bodies) > 1
    # Chrome may end a slice of a recording with the first byte of the next block.
    assert_holds(decoded(data + b"\xa3" + data), clip(2, 3.0), clip(2, 3.0))


def test_an_mp3_of_varying_bit_rate_needs_no_xing_frame():
    """Its length, if it were guessed from the large frames at its start, would be far too short."""
    loud = np.random.default_rng(0).uniform(-0.5, 0.5, SAMPLE_RATE)
    samples = np.concatenate([loud, np.zeros(3 * SAMPLE_RATE), clip(2)])
    data = encoded(samples, form="bare mp3", codec_options={"flags": "+qscale", "global_quality": "236"})
    assert_holds(decoded(data)[4 * SAMPLE_RATE :], clip(2))


@pytest.mark.parametrize("form", ["webm", "m4a", "fragmented mp4", "mpeg"])
def test_a_videos_sound_is_decoded(form):
    assert_holds(decoded(recording(form, has_video=True)), clip(2))


@pytest.mark.parametrize("form", ["mp3", "bare mp3", "flac", "opus", "wav"])
def test_tags_and_padding_are_not_damage(form):
    data = recording(form)
    for tagged in (id3_with_a_picture() + data + ID3V1, data + ID3V1, data + ape_with_a_picture()):
        assert_holds(decoded(tagged + tagged), clip(2), clip(2))
    assert_holds(decoded(data + bytes(9000)), clip(2))


@pytest.mark.parametrize(("form", "rate"), [("wav", 44_100), ("aiff", 16_000), ("flac", 96_000)])
def test_integers_are_scaled_and_channels_averaged(form, rate):
    stereo = np.stack([clip(2, 1, rate), clip(3, 1, rate)], axis=1)
    np.testing.assert_allclose(decoded(encoded(stereo, rate, form), 1), (clip(2) + clip(3)) / 2, rtol=0, atol=1e-3)


@pytest.mark.parametrize("form", [form for form in FORMATS if not FORMATS[form][1].startswith("pcm")])
def test_damage_in_the_middle_is_refused(form):
    data = recording(form, seconds=3.0)
    start, end = len(data) // 2, len(data) * 3 // 4
    for filling in (bytes(end - start), noise(end - start)):
        with pytest.raises(ValueError, match=r"damaged|can't be decoded"):
            decoded(data[:start] + filling + data[end:])


def without_an_ogg_page():
    data = recording("opus", seconds=3.0)
    page = list(joins.ogg_pages(data, 0))[3]
    return data[: page.start] + data[page.end :]


def with_a_fragment_unlisted():
    before, _, after = recording("fragmented mp4", seconds=3.0).rpartition(b"moof")
    return b"free".join(before.rsplit(b"moof", 1)) + b"moof" + after


def with_a_stale_wav_header():
    before, _, after = recording("wav").partition(b"data")
    return before + b"data" + struct.pack("<I", 4000) + after[4:]


@pytest.mark.parametrize(
    ("make_file", "words"),
    [
        (without_an_ogg_page, "damaged"),
        (with_a_fragment_unlisted, "damaged"),
        (with_a_stale_wav_header, "damaged"),
        (lambda: recording("flac")[:-9000], "cut short"),
        (lambda: recording("webm")[:-3000], "cut short"),
        (lambda: recording("m4a")[:-3000], "send a whole"),
        (lambda: recording("opus") + recording("bare mp3"), "damaged"),
        (lambda: recording("webm") + recording("bare mp3"), "damaged"),
        (lambda: recording("m4a") + recording("bare mp3"), "damaged"),
        (lambda: recording("aiff") + recording("bare mp3"), "damaged"),
        (lambda: recording("webm") + recording("mpeg"), "damaged"),
        (lambda: recording("m4a") + recording("transport stream"), "damaged"),
        (lambda: b"", "can't be decoded"),
        (lambda: encoded(np.zeros(0)), "no samples"),
        (lambda: recording("mp3") * 6, "more than 5 seconds"),
        (lambda: encoded(np.zeros((9, 3)), 192_000), "3 channels at 192,000 Hz"),
        (lambda: recording("wav") + encoded(np.zeros(9), 999), "1 channels at 999 Hz"),
    ],
)
def test_bad_files_are_refused(make_file, words):
    with pytest.raises(ValueError, match=words):
        decoded(make_file(), max_seconds=5)


@pytest.mark.parametrize("form", ["wav", "mp3", "opus", "webm"])
def test_a_live_stream_that_stops_gives_all_that_came(form):
    data = recording(form, seconds=3.0, is_live=True)
    whole = decoded(data)
    part = decoded(data[: len(data) * 4 // 5])
    assert len(part) > 1.9 * SAMPLE_RATE
    np.testing.assert_allclose(part[:-1000], whole[: len(part) - 1000], rtol=0, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it watches a folder with inotify")
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:other.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_an_upload_opens_no_other_file(tmp_path, monkeypatch, playlist):
    import av

    (tmp_path / "other.mp3").write_bytes(recording("mp3"))
    monkeypatch.chdir(tmp_path)
    libc = ctypes.CDLL(None)
    in_open = 0x20
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as openings:
        libc.inotify_add_watch(openings.fileno(), b"other.mp3", in_open)
        with pytest.raises(ValueError, match="can't be decoded"):
            decoded(playlist.encode())
        assert not openings.read(4096)
        # Left to itself, FFmpeg does open it.
        named = io.BytesIO(playlist.encode())
        named.name = "upload.m3u8"
        av.open(named).close()
        assert openings.read(4096)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_header_cannot_take_the_memory_that_it_asks_for():
    """FFmpeg would build an index of over a gigabyte, and then decode bytes that are no frames."""
    data = bytearray(recording("m4a"))
    count = 40_000_000
    for box, offset, values in ((b"stsz", 8, (1, count)), (b"stsc", 16, (count,)), (b"stts", 12, (count,))):
        struct.pack_into(f">{len(values)}I", data, data.rfind(box) + offset, *values)
    with pytest.raises(ValueError, match=r"no samples|memory"):
        read_recording(bytes(data), SAMPLE_RATE, 5)


@pytest.mark.slow
def test_a_file_that_takes_too_long_is_stopped():
    with pytest.raises(ValueError, match="took over 6 s"):
        read_recording(encoded(np.zeros(0)) * 1_000_000, SAMPLE_RATE, 5)
