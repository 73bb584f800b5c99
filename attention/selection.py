"""Chooses a backend for a device, and tries a Pallas one there before trusting it."""

import dataclasses
import functools
import warnings

import jax

from .backend import BACKENDS, get_backend
from .config import AttentionConfig
from .samples import PADDING, Row, Sample, decoding, disagreement
from .tiles import GPUS, closest_gpu

_INTERPRETED_SMS = 2  # the interpreter runs a grid block by block, empty ones too


def select_backend(config: AttentionConfig, name: str = "auto", device: jax.Device | None = None) -> AttentionConfig:
    """The config with a backend that works on the device, JAX's first by default.

    "auto" warns about a backend that fails its trial, and takes the next. A named one raises ValueError instead. On a
    CPU, "auto" is "xla", and a named Pallas backend is interpreted.
    """
    device = device or jax.local_devices()[0]
    capability = compute_capability(device)
    options = candidates(config, capability) if name == "auto" else [configure(config, name, capability)]
    if capability is None:
        return options[0]
    for option in options:
        chosen = dataclasses.replace(option, num_sms=getattr(device, "core_count", option.num_sms))
        if not (failure := _trial(chosen, device)):
            break
        if name != "auto":
            raise ValueError(f"attention_backend={name!r} {failure}; use 'auto' or 'xla'")
        warnings.warn(f"the {chosen.backend} attention backend {failure}; trying the next", stacklevel=2)
    return chosen


def candidates(config: AttentionConfig, capability: str | None) -> list[AttentionConfig]:
    """What "auto" would try on a GPU of this compute capability, or on a CPU for None. The last is always XLA."""
    # Without tensor cores, a float32 kernel has nothing on XLA's products.
    names = BACKENDS if capability is not None and config.dtype != "float32" else ("xla",)
    return [configure(config, name, capability) for name in names if not objection_to(config, name, capability)]


def configure(config: AttentionConfig, name: str, capability: str | None) -> AttentionConfig:
    """The config with this backend, untried."""
    if objection := objection_to(config, name, capability):
        raise ValueError(f"attention_backend={name!r} {objection}; use 'auto' or 'xla'")
    if capability is None:
        return dataclasses.replace(config, backend=name, num_sms=_INTERPRETED_SMS, interpret=name != "xla")
    gpu = closest_gpu(capability)
    return dataclasses.replace(config, backend=name, gpu=gpu, num_sms=GPUS[gpu].num_sms, interpret=False)


def compute_capability(device: jax.Device) -> str | None:
    """None for anything but an NVIDIA GPU."""
    capability = str(getattr(device, "compute_capability", ""))
    return capability if device.platform == "gpu" and capability[:1].isdigit() else None


def objection_to(config: AttentionConfig, name: str, capability: str | None) -> str | None:
    try:
        return get_backend(name).unsupported(config, capability)
    except ImportError as error:
        return f"can't be imported with JAX {jax.__version__} ({error})"


@functools.cache
def _trial(config: AttentionConfig, device: jax.Device) -> str | None:
    """How the backend fails on a small ragged batch, or None if it agrees with XLA."""
    if config.backend == "xla":
        return None
    long_prompt = min(config.rope.longest_short_prompt, 2**20) + 1
    # A split context and a whole one, a one-token chunk, and a chunk of several blocks over several turns of the ring.
    rows = [decoding(700), Row(20, 1, long_prompt), PADDING, Row(300, 150, 450), decoding(33)]
    sample = Sample(config, rows, num_tokens=160)
    with jax.default_device(device):
        try:
            expected = sample.run(dataclasses.replace(config, backend="xla"), return_lse=False)
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeError(
                f"{device.device_kind} can't run XLA's attention. A fault in a kernel does that for the rest of a "
                f"process; if one was just warned of, start again with attention_backend={config.backend!r}"
            ) from error
        try:
            found = sample.run(config, return_lse=False)
        except Exception as error:  # tracing, lowering, ptxas and the driver each raise their own
            return f"failed on {device.device_kind} ({type(error).__name__}: {str(error).strip().partition('\n')[0]})"
    difference = disagreement(found, expected, config.dtype)
    return difference and f"disagrees with XLA on {device.device_kind}: {difference}"
