"""What `embed`, `classify`, `score` and `encode` return."""

import dataclasses
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(eq=False)
class PoolingOutput:
    data: np.ndarray  # [dimensions] or [labels] in float32

    def __eq__(self, other: object) -> bool:
        """Compares the data. A dataclass's own method would ask for the truth of an array."""
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


@dataclasses.dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclasses.dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclasses.dataclass
class ScoringOutput:
    score: float


@dataclasses.dataclass(kw_only=True)
class PoolingRequestOutput[Output]:
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int  # prompt tokens that came from the prefix cache
    finished: bool = True

    @classmethod
    def _like(cls, base: "Pooled", outputs: Output) -> Self:
        fields: dict[str, Any] = vars(base) | {"outputs": outputs}
        return cls(**fields)

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(request_id={self.request_id!r}, {len(self.prompt_token_ids)} tokens, outputs={self.outputs!r})"


type Pooled = PoolingRequestOutput[PoolingOutput]


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    @classmethod
    def from_base(cls, base: Pooled) -> Self:
        return cls._like(base, EmbeddingOutput(base.outputs.data.tolist()))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    @classmethod
    def from_base(cls, base: Pooled) -> Self:
        return cls._like(base, ClassificationOutput(base.outputs.data.tolist()))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    @classmethod
    def from_base(cls, base: Pooled) -> Self:
        return cls._like(base, ScoringOutput(base.outputs.data.item()))
