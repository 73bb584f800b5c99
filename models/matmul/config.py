"""What is fixed about a grouped product when it is compiled."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

type Activation = Callable[[jax.Array, jax.Array], jax.Array]  # of gate and up, elementwise in float32; hashable


@dataclasses.dataclass(frozen=True)
class MatmulBackend:
    """`select_matmul_backend` makes one for a device. The default is plain XLA, which runs anywhere."""

    name: str = "xla"
    gpu: str | None = None  # the closest of the known GPUs; None: a CPU
    num_sms: int = 2  # the kernels' grids fill this many; the interpreter runs them block by block
    interpret: bool = False  # run Pallas kernels in JAX's interpreter, on the CPU
    differentiable: bool = False  # for `jax.grad`: it has no loop of unknown length, and copies the chosen experts

    def __post_init__(self) -> None:
        if self.differentiable and self.name != "xla":
            raise ValueError(f"only the xla backend is differentiable, not {self.name!r}")


@dataclasses.dataclass(frozen=True)
class ExpertShape:
    """One device's part of a layer's experts."""

    num_experts: int
    hidden_size: int
    intermediate_size: int
    dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype).name)
        for name in ("num_experts", "hidden_size", "intermediate_size"):
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
