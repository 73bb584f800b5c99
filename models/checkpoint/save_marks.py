"""The mark that a save leaves in its safetensors files, by which a later save recognises it."""

import dataclasses
import json
import uuid
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open

QUANTIZED = "quantized"

_METADATA_KEY = "jax_runner_save"


@dataclasses.dataclass(frozen=True)
class SaveMark:
    precision: str  # the weights' types, sorted and joined by "+", or QUANTIZED if they were dequantized
    files: list[str]  # those that were saved beside the weights
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Returns None for a file that something else wrote, or that can't be read."""
        try:
            with safe_open(path, "numpy") as file:
                return cls(**json.loads(file.metadata()[_METADATA_KEY]))
        except (OSError, SafetensorError, LookupError, TypeError, ValueError):
            return None

    @property
    def metadata(self) -> dict[str, str]:
        return {_METADATA_KEY: json.dumps(dataclasses.asdict(self))}

    def is_coarser_than(self, other: Self) -> bool:
        as_fine = other.precision, "float32", f"{other.precision}+float32"
        return self.precision not in as_fine and other.precision != QUANTIZED
