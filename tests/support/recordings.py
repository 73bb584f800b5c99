"""Writes recordings in the formats that people upload."""

import io

import numpy as np

# By name: the container, the codec, and the container's options.
FORMATS = {
    "wav": ("wav", "pcm_s16le", {}),
    "float wav": ("wav", "pcm_f32le", {}),
    "aiff": ("aiff", "pcm_s16be", {}),
    "caf": ("caf", "pcm_s16be", {}),
    "wave64": ("w64", "pcm_s16le", {}),
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "bare mp3": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "mpga": ("mp2", "mp2", {}),
    "mpeg": ("mpeg", "mp2", {}),
    "transport stream": ("mpegts", "aac", {}),
    "aac": ("adts", "aac", {}),
    "opus": ("ogg", "libopus", {}),
    "vorbis": ("ogg", "vorbis", {}),  # FFmpeg's own encoder takes only stereo
    "ogg flac": ("ogg", "flac", {}),
    "webm": ("webm", "libopus", {"cluster_time_limit": "1000"}),
    "m4a": ("ipod", "aac", {}),  # its index is at its end
    "fragmented mp4": ("mp4", "aac", {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000"}),
}
_VIDEO_CODECS = {"webm": "libvpx", "mpeg": "mpeg1video"}


class _Pipe(io.BytesIO):
    """A writer that can't go back leaves the length out of its header, as a browser's does."""

    def seekable(self):
        return False


def encoded(samples, sample_rate=16_000, form="float wav", *, is_live=False, has_video=False, codec_options=()):
    """Returns a file's bytes. `samples` are [samples] or [samples, channels]."""
    import av

    container_name, codec, options = FORMATS[form]
    planes = np.ascontiguousarray(np.atleast_2d(np.transpose(samples)), np.float32)
    layout = {1: "mono", 2: "stereo", 3: "3.0", 6: "5.1"}[len(planes)]
    file = _Pipe() if is_live else io.BytesIO()
    with av.open(file, "w", format=container_name, container_options=options) as container:
        video = None
        if has_video:
            video = container.add_stream(_VIDEO_CODECS.get(container_name, "mpeg4"), 25, width=32, height=32)
        audio = container.add_stream(
            codec, sample_rate, {"strict": "experimental"} | dict(codec_options), layout=layout
        )
        container.start_encoding()
        if video is not None:
            for index in range(25):
                image = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 9 * index, np.uint8), "rgb24")
                container.mux(video.encode(image))
            container.mux(video.encode())
        for start in range(0, planes.shape[1], 1024):
            frame = av.AudioFrame.from_ndarray(planes[:, start : start + 1024].copy(), "fltp", layout)
            frame.sample_rate = sample_rate
            frame.pts = start
            container.mux(audio.encode(frame))
        container.mux(audio.encode())
    return file.getvalue()
