"""Chooses a product's backend for a device, and tries a Pallas one there before trusting it."""

import dataclasses
import warnings
from collections.abc import Iterator

import jax

from ...attention.paged.selection import compute_capability
from ...attention.paged.tiles import GPUS, closest_gpu
from .backend import BACKENDS, get_kernels
from .config import ExpertShape, MatmulBackend, MatmulShape
from .trial import trial


def select_matmul_backend(shape: MatmulShape, name: str = "auto", device: jax.Device | None = None) -> MatmulBackend:
    """A backend that works on the device, JAX's first by default.

    A named backend that doesn't take the shape gives way to the next, with a warning. If it fails its trial, that is a
    ValueError; any other is warned of and passed over. On a CPU, "auto" is "xla", and a Pallas backend is interpreted.
    """
    device = device or jax.local_devices()[0]
    capability = compute_capability(device)
    if capability is None:
        return untried_matmul_backend(shape, name, None)
    for option in _candidates(shape, name, capability):
        chosen = dataclasses.replace(option, num_sms=getattr(device, "core_count", option.num_sms))
        if not (failure := trial(chosen, shape, device)):
            break
        if chosen.name == name:
            raise ValueError(f"with attention_backend={name!r}, {_subject(shape)} {failure}; use 'auto' or 'xla'")
        warnings.warn(f"the {chosen.name} backend of {_subject(shape)} {failure}; trying the next", stacklevel=2)
    return chosen


def untried_matmul_backend(shape: MatmulShape, name: str, capability: str | None) -> MatmulBackend:
    """The first that `select_matmul_backend` would try on a GPU of this compute capability, or on a CPU for None."""
    return next(_candidates(shape, name, capability))


def objection_to(shape: MatmulShape, name: str, capability: str | None) -> str | None:
    try:
        return get_kernels(name).unsupported(shape, capability)
    except ImportError as error:
        return f"can't be imported with JAX {jax.__version__} ({error})"


def _candidates(shape: MatmulShape, name: str, capability: str | None) -> Iterator[MatmulBackend]:
    """In order of preference. The last is always XLA."""
    if name == "auto":
        first = "xla" if capability is None else BACKENDS[0]
    elif name in BACKENDS:
        first = name
    else:
        raise ValueError(f"attention_backend={name!r} is not supported; use 'auto', {str(BACKENDS)[1:-1]}")
    for option in BACKENDS[BACKENDS.index(first) :]:
        if not (objection := objection_to(shape, option, capability)):
            yield _configure(option, capability)
        elif option == name:
            warnings.warn(f"the {name} backend of {_subject(shape)} {objection}; taking the next", stacklevel=3)


def _configure(name: str, capability: str | None) -> MatmulBackend:
    if capability is None:
        return MatmulBackend(name, interpret=name != "xla")
    gpu = closest_gpu(capability)
    return MatmulBackend(name, gpu, GPUS[gpu].num_sms)


def _subject(shape: MatmulShape) -> str:
    return "the experts' product" if isinstance(shape, ExpertShape) else "the quantized product"
