"""What the runner asks of a kind of model. The defaults are those of a plain language model."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from ...attention import AttentionConfig
from ...config.engine import EngineConfig
from ...engine.records import Admission, Limits
from ...models.config import ModelConfig
from ...models.context import Context, Intermediates
from ..step.cache_groups import BackendChoice, Cache, CacheGroups
from ..step.input_batch import InputBatch
from ..step.model_outputs import LastHiddenStates
from ..step.program import ProgramKey
from ..step.request_state import RequestState, SlotFields
from ..step.spec import ProgramSpec


class ModelStep(NamedTuple):
    """What the model's program has prepared by the time that it runs the model."""

    spec: ProgramSpec
    inputs: InputBatch
    state: RequestState
    cache: Cache
    intermediates: Intermediates  # collects the layers' inputs and routed experts that the step returns
    lora_mask: jax.Array | None  # [num_input_tokens, max_loras] None without adapters


class EncoderBucket(NamedTuple):
    """One size of a program that encodes requests' other inputs, such as audio, into the cache at admission."""

    key: ProgramKey  # the program takes the weights, the cache and an upload, and returns the cache
    pack: Callable[[Sequence[Admission]], Any]  # makes one replica's upload
    num_reqs: int
    num_input_tokens: int
    layers: Sequence[Any]  # the configs of the encoder's layers
    backend: str


class ModelState(abc.ABC):
    """What the runner does differently for one kind of model. The name is vLLM's: an instance holds only a config.

    The methods are in the order in which an engine calls them.
    """

    limitation = "only pools"  # ends the message that refuses an option: "..., which only pools"
    chunks_prompts = True  # False: a prompt is computed whole, in one step
    tasks: tuple[str, ...] = ()  # beyond generating and pooling

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @property
    def can_draft(self) -> bool:
        """Whether this model can be another's draft model."""
        return self.config.generates

    def refused_options(self, options: EngineConfig, has_draft_model: bool) -> dict[str, bool]:
        """Returns the options that this model doesn't support, each with whether it was asked for."""
        return {"speculative_config": options.speculation.num_drafts > 0 and not self.config.generates}

    def trial_query_lens(self, layer: AttentionConfig, decode_query_lens: set[int]) -> set[int]:
        """Returns the decode query lengths to try a layer's kernels with. 0 stands for steps with no decode rows."""
        return decode_query_lens

    def encoder_groups(self, page_size: int, choose_backend: BackendChoice) -> CacheGroups | None:
        """Returns the attention groups of the encoder that runs at admission, or None if there is no such encoder."""
        return None

    def max_model_len(self, options: EngineConfig, default: int) -> int:
        return options.max_model_len or default

    def extend_limits(self, limits: Limits) -> Limits:
        """Returns the limits with what the scheduler must know of this kind of model."""
        return limits

    def slot_fields(self, limits: Limits) -> SlotFields:
        """Returns the arrays that admission fills for this kind of model, in `RequestState.extras`."""
        return {}

    def encoder_buckets(self, spec: ProgramSpec, limits: Limits) -> list[EncoderBucket]:
        """Returns the programs that this kind of model adds, from the smallest."""
        return []

    def encoder_weights(self, model: Any) -> Any:
        """Returns the weights that only the encoder buckets read."""
        return None

    def audio_input(self) -> tuple[Any, int | None] | None:
        """Returns the feature extractor and the token that starts a transcript, or None if the model takes no audio."""
        return None

    def needs_encoding(self, admission: Admission) -> bool:
        """Returns whether an encoder bucket must run for this request before its first step."""
        return False

    @abc.abstractmethod
    def context(self, step: ModelStep) -> Context:
        """Returns the context that the model's layers run in."""

    @abc.abstractmethod
    def cache_after(self, step: ModelStep, context: Context) -> Cache:
        """Returns the engine's cache once the model has run."""

    @abc.abstractmethod
    def last_hidden_states(self, step: ModelStep, hidden: jax.Array) -> LastHiddenStates:
        """Reduces [num_input_tokens, hidden] final states to those that a sampler or the pooler takes."""

    def last_hidden_shape(self, token_state: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """Returns the shape of one row of `last_hidden_states`, given that of one token's final state."""
        return token_state
