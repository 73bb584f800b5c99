"""What is fixed about a quantized weight when a program is compiled."""

import dataclasses
from typing import Literal

PACKED_RUN = 32  # 4-bit weights may be cut, and scaled, at multiples of this many inputs


@dataclasses.dataclass(frozen=True)
class QuantScheme:
    """A weight is (value - zero) * scale. Every row has its own scales and zeros, one for each group of inputs."""

    kind: Literal["fp8", "int4", "fp4"]  # values are E4M3, signed integers from -8 to 7, or E2M1
    group_size: int | None = None  # None: the whole row. A row's last group may be short.
    has_zeros: bool = False  # only int4 may

    @property
    def bits(self) -> int:
        return 8 if self.kind == "fp8" else 4

    def num_groups(self, in_size: int) -> int:
        return -(-in_size // (self.group_size or in_size))

    def __str__(self) -> str:
        scales = "by channel" if self.group_size is None else f"in groups of {self.group_size}"
        return f"{self.kind} {scales}" + (", with zeros" if self.has_zeros else "")
