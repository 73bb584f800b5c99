"""Asks the NVIDIA driver what JAX doesn't tell: why it won't start, and how much memory a card has."""

import ctypes
import os
import sys
from typing import NamedTuple

_LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100
# By cuInit's result.
_ADVICE = {
    34: "the toolkit's stub was loaded in place of the driver, so take its folder off LD_LIBRARY_PATH",
    802: "on a machine with NVSwitches, check that nvidia-fabricmanager is running",
    803: "the library and the kernel module are of different versions, as after an upgrade without a reboot",
    804: "this GPU can't use the cuda-compat package, so remove that or upgrade the driver",
    999: "reloading the nvidia_uvm module, or a reboot, often mends this",
}


class Status(NamedTuple):
    works: bool
    failure: str | None = None  # None if it works, and on a machine that simply has no driver or no GPU


class CardMemory(NamedTuple):
    total: int
    free: int  # what no process has taken


def status() -> Status:
    """Starts the driver if need be, and returns whether it works."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # the usual ways to hide every GPU
        return Status(works=False)
    try:
        library = _load()
    except OSError as error:
        # For a library that it finds and can't use, the loader names the file's path or a missing dependency.
        if sys.platform != "linux" or str(error).startswith(f"{_LIBRARY}:"):
            return Status(works=False)
        return Status(works=False, failure=f"the NVIDIA driver can't be loaded: {error}")
    code = library.cuInit(0)
    if code in (0, _NO_DEVICE):
        return Status(works=code == 0)
    return Status(works=False, failure=f"the NVIDIA driver failed to start: cuInit gave {_describe(library, code)}")


def memory(ordinal: int) -> CardMemory | None:
    """Returns a card's memory, or None if the driver can't say. JAX tells only its allocator's limit."""
    if not status().works:
        return None
    library = _load()
    handle = ctypes.c_int()
    context = ctypes.c_void_p()
    if library.cuDeviceGet(ctypes.byref(handle), ordinal):
        return None
    if library.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle):  # the one that JAX uses
        return None
    free = ctypes.c_size_t()
    card = ctypes.c_size_t()
    if not library.cuCtxPushCurrent_v2(context):
        library.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(card))
        library.cuCtxPopCurrent_v2(ctypes.byref(context))
    library.cuDevicePrimaryCtxRelease_v2(handle)
    return CardMemory(card.value, free.value) if card.value else None


def _load() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def _describe(library: ctypes.CDLL, code: int) -> str:
    name = ctypes.c_char_p()
    library.cuGetErrorName(code, ctypes.byref(name))  # it leaves no name for a code that it doesn't know
    text = f"{code} ({name.value.decode()})" if name.value else str(code)
    return f"{text}; {_ADVICE[code]}" if code in _ADVICE else text
