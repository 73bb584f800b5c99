"""The known GPUs, the names of the backends, and what each backend needs of a device."""

import dataclasses
import importlib
from typing import Any, NamedTuple, Self

import jax

BACKENDS = ("mosaic", "triton", "xla")  # in order of preference
# An older interpreter takes no wgmma operands from registers.
CAN_INTERPRET_MOSAIC = jax.__version_info__ >= (0, 12, 1)


class Gpu(NamedTuple):
    capability: str
    num_sms: int


GPUS = {
    "t4": Gpu("7.5", 40),  # only the XLA backend runs on it
    "a100": Gpu("8.0", 108),
    "a6000": Gpu("8.6", 84),
    "h100": Gpu("9.0", 132),
    "b200": Gpu("10.0", 148),
}


@dataclasses.dataclass(frozen=True)
class KernelBackend:
    """A backend and the device that its kernels are built for. The default is plain XLA, which runs anywhere."""

    name: str = "xla"
    gpu: str | None = None  # a key of `GPUS`; None: a CPU
    num_sms: int = 2  # the kernels' grids fill this many; the interpreter runs them block by block
    differentiable: bool = False  # `jax.grad` can go through it, since it has no loop of unknown length

    def __post_init__(self) -> None:
        if self.differentiable and self.name != "xla":
            raise ValueError(f"only the xla backend is differentiable, not {self.name!r}")

    @classmethod
    def for_capability(cls, name: str, capability: str | None) -> Self:
        """Returns the backend for a GPU of this compute capability, or for a CPU if that is None."""
        if capability is None:
            return cls(name)
        # An unknown GPU gets the smallest tiles.
        gpu = next((gpu for gpu, known in GPUS.items() if known.capability == capability), "a6000")
        return cls(name, gpu, GPUS[gpu].num_sms)

    @property
    def interpret(self) -> bool:
        """Whether Pallas kernels run in JAX's interpreter."""
        return self.gpu is None and self.name != "xla"


def compute_capability(device: jax.Device) -> str | None:
    """Returns an NVIDIA GPU's compute capability, and None for any other device."""
    capability = str(getattr(device, "compute_capability", ""))
    return capability if device.platform == "gpu" and capability[:1].isdigit() else None


def check_backend_name(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"attention_backend={name!r} is not supported; use 'auto', {str(BACKENDS)[1:-1]}")


def import_kernels(package: str, name: str) -> Any:
    """Imports an operation's module for one backend.

    Backends are imported on first use, so that a JAX without one Pallas dialect loses only that backend.
    """
    check_backend_name(name)
    return importlib.import_module(f".{name}", package)


def unsupported_reason(package: str, shape: Any, name: str, capability: str | None) -> str | None:
    """Returns why a backend of an operation can't run the shape on this GPU (None: a CPU), or None if it can."""
    if name == "xla":
        return None
    if name == "mosaic" and capability is None and not CAN_INTERPRET_MOSAIC:
        return f"needs JAX 0.12.1 or newer to be interpreted on a CPU, and this is {jax.__version__}"
    if name == "mosaic" and capability not in (None, "9.0"):
        return f"needs a Hopper GPU, and this one has compute capability {capability}"
    if name == "triton" and capability is not None and float(capability) < 8:
        return f"needs an Ampere GPU or newer, and this one has compute capability {capability}"
    return import_kernels(package, name).unsupported_reason(shape, capability)


def full_precision(dtype: Any) -> jax.lax.Precision | None:
    """Returns the precision of a product in this type. By default, a GPU rounds float32 operands to ten bits."""
    return jax.lax.Precision.HIGHEST if dtype == "float32" else None
