"""What a model remembers of its checkpoint, so that it can be saved in the same shape."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from ..family import Family, RawConfig
from .checkpoint import Checkpoint
from .matching import open_tensors
from .tensor_files import TensorFiles


@dataclasses.dataclass(eq=False)
class Origin:
    checkpoint: Checkpoint
    stored_config: RawConfig  # config.json
    text_config: RawConfig  # the text model's, with `hf_overrides`
    tensors: TensorFiles | None = None  # their names and shapes; None until they are loaded, and for random weights

    def note_tensors(self, family: Family) -> None:
        self.tensors = open_tensors(self.checkpoint.weight_files(), family)

    @functools.cached_property
    def is_multimodal(self) -> bool:
        return isinstance(self.stored_config.get("text_config"), Mapping) and "text_config" not in self.text_config

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self
