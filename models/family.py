"""What a model family has to say: how to read its config, and what its tensors are called."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .config import ModelConfig


class Source(NamedTuple):
    """A checkpoint module whose `weight` and `bias` fill rows of one of ours."""

    name: str  # "{layer}" stands for the layer's index
    rows: int | None = None  # None: all of them


# From the path of a module in `Decoder` to its sources, in the order of their rows.
type Sources = Mapping[str, list[Source]]


@dataclasses.dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    configure: Callable[[Any, str], ModelConfig]  # from a transformers config and a dtype
    sources: Callable[[ModelConfig], Sources]
