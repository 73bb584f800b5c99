"""Decodes a recording in a process of its own, since a few bytes of a header can make FFmpeg take gigabytes."""

import math
import os
import resource
import struct
import subprocess
import sys

import numpy as np

from .decoder import decode

_BASE_MEMORY = 640 << 20  # of address space, of which the libraries take about a third
_BASE_CPU_SECONDS = 5
_SLOWEST_SPEED = 60  # seconds of audio in a second of a processor's time
_REFUSED = 3  # the exit status with which the last line of standard error is the reason
_RATE = struct.Struct("i")  # the sample rate follows the samples on standard output


def read_recording(data: bytes, sample_rate: int | None, max_seconds: float) -> tuple[np.ndarray, int]:
    """Returns [samples] in float32 with the channels averaged, and their rate, which by default is the file's."""
    import av  # noqa: F401  # a missing package is reported here, and not from the other process

    command = [sys.executable, "-P", "-m", __name__, str(sample_rate or 0), str(max_seconds)]
    # Each thread of NumPy's would reserve address space.
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    # In a session of its own, the process outlasts a Ctrl-C while the server finishes its requests.
    done = subprocess.run(command, input=data, env=os.environ | variables, capture_output=True, start_new_session=True)
    reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode == _REFUSED:
        raise ValueError(reason)
    if done.returncode < 0:
        raise ValueError(f"file can't be decoded: it crashed the decoder, or took over {_cpu_seconds(max_seconds)} s")
    if done.returncode:
        raise RuntimeError(f"the decoder of recordings failed: {reason}")
    [sample_rate] = _RATE.unpack(done.stdout[-_RATE.size :])
    return np.frombuffer(memoryview(done.stdout)[: -_RATE.size], np.float32), sample_rate


def _cpu_seconds(max_seconds: float) -> int:
    return _BASE_CPU_SECONDS + math.ceil(max_seconds / _SLOWEST_SPEED)


def _limit(kind: int, value: int) -> None:
    inherited = resource.getrlimit(kind)[1]
    value = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
    resource.setrlimit(kind, (value, value))


def _main(sample_rate: int | None, max_seconds: float) -> None:
    data = sys.stdin.buffer.read()
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_CPU, _cpu_seconds(max_seconds))
    if sys.platform == "linux":  # macOS has no such limit
        _limit(resource.RLIMIT_AS, _BASE_MEMORY + 4 * len(data))
    try:
        for block in decode(data, sample_rate, max_seconds):
            sys.stdout.buffer.write(block.samples.tobytes())
    except (ValueError, MemoryError) as error:
        print(str(error) or "file can't be decoded, since it takes too much memory", file=sys.stderr)
        sys.exit(_REFUSED)
    sys.stdout.buffer.write(_RATE.pack(block.sample_rate))


if __name__ == "__main__":
    _main(int(sys.argv[1]) or None, float(sys.argv[2]))
