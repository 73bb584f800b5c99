"""What a model family has to say: how to read its config, and what its tensors are called."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .config import ModelConfig
from .decoder import Decoder
from .model import Model


class Source(NamedTuple):
    """A checkpoint module whose tensors, such as `weight` and `bias`, fill rows of those of one of ours."""

    name: str  # "{layer}" stands for the layer's index
    rows: int | None = None  # None: all of them
    transposed: bool = False  # its matrix is stored with the axes the other way round


# From the path of one of our modules to its sources, in the order of their rows. A path that is missing is its own
# source's name. The decoder's stacks all go by "blocks", without an index.
type Sources = Mapping[str, Sequence[Source]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # as in config.json's "architectures"
    model_type: str
    configure: Callable[[Any, str], ModelConfig]  # from a transformers config and a dtype
    sources: Callable[[ModelConfig], Sources] = lambda config: {}
    prefixes: tuple[str, ...] = ("model.",)  # any of which may stand before a tensor's name, or none
    overflows_float16: bool = False  # its activations do, so that type is refused
    build: Callable[[ModelConfig], Model] = Decoder  # it is only traced, so its initial weights cost nothing
