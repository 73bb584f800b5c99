"""What a model remembers of its checkpoint, so that it can be saved in the same shape."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..family import Family, RawConfig
from ..quantization.config import read_quantization_config
from .checkpoint import Checkpoint
from .matching import open_tensors
from .tensor_files import TensorFiles


@dataclasses.dataclass(eq=False)
class Origin:
    checkpoint: Checkpoint
    stored_config: RawConfig  # config.json
    text_config: RawConfig  # the text model's, with `hf_overrides`
    generation_config: Mapping[str, Any]
    tensors: TensorFiles | None = None  # their names and shapes; None until they are loaded, and for random weights

    def note_tensors(self, family: Family) -> None:
        self.tensors = open_tensors(self.checkpoint.weight_files(), family)

    @property
    def is_quantized(self) -> bool:
        return read_quantization_config(self.text_config) is not None

    @property
    def is_multimodal(self) -> bool:
        return isinstance(self.stored_config.get("text_config"), Mapping) and "text_config" not in self.text_config

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self
