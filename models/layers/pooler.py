"""Pools a sequence's hidden states into one vector: an embedding, or a classifier's probabilities."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from ...attention import AttentionMetadata
from .activations import ACTIVATIONS
from .axes import ModuleWithAxes, axis
from .linear import matmul
from .norm import unit_rms

type PoolingMethod = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "last"]

# PyTorch's defaults.
_MIN_NORM = 1e-12
_LAYER_NORM_EPS = 1e-5

# By the name of PyTorch's class in lower case. Each takes [rows, size].
POOLER_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "identity": lambda values: values,
    "sigmoid": jax.nn.sigmoid,
    "softmax": functools.partial(jax.nn.softmax, axis=1),
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leakyrelu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": ACTIVATIONS["gelu"],
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": jax.nn.softplus,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolerLayerSpec:
    """One of the sentence-transformers modules that follow the pooling."""

    kind: Literal["dense", "layer_norm", "normalize"]
    folder: str  # of its files, in the checkpoint
    in_size: int
    out_size: int
    has_bias: bool = False
    activation: str = "identity"
    has_residual: bool = False  # its input is added to its output


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolerSpec:
    methods: tuple[PoolingMethod, ...]  # the methods' results are concatenated
    layers: tuple[PoolerLayerSpec, ...] = ()  # in a classifier, these replace the model's own head
    activation: str = "normalize"  # or one of POOLER_ACTIVATIONS
    num_labels: int | None = None  # None: the pooler gives embeddings
    # The rest is for the host.
    use_activation: bool = True  # unless a request says otherwise
    normalizes_tokens: bool = True  # the same default, for requests that get a vector for each token
    max_seq_len: int | None = None  # the length that the model was trained on; None: the model's positions
    lowercases: bool = False  # text is lowercased before it is tokenized
    padding_id: int | None = None  # a decoder's classifier reads the last token that isn't this one
    prompts: tuple[tuple[str, str], ...] = ()  # the name and text of each prompt that may go before a text
    default_prompt_name: str | None = None
    include_prompt: bool = True  # False: that prompt's tokens are left out of the pooling
    needs_chat_template: bool = False  # the model was trained on texts inside its chat template
    truncate_dim: int | None = None  # how many of an embedding's entries are kept; None: all
    similarity: str = "cosine"  # of two embeddings

    @property
    def has_own_classifier(self) -> bool:
        """Whether the labels' logits come from the head of a `...ForSequenceClassification` model."""
        return self.num_labels is not None and not self.layers

    def output_size(self, hidden_size: int) -> int:
        """Returns the number of labels, or of an embedding's dimensions before any are cut."""
        return self.num_labels or (self.layers[-1].out_size if self.layers else len(self.methods) * hidden_size)


class PoolerLayer(ModuleWithAxes):
    """A module that follows the pooling. Its weights have the model's type, and are whole on every device."""

    def __init__(self, spec: PoolerLayerSpec, dtype: str) -> None:
        self.spec = spec
        outputs = axis("pooled", spec.out_size)
        matrix = (outputs, axis("pooled", spec.in_size))
        weight_axes = {"dense": matrix, "layer_norm": (outputs,)}.get(spec.kind)
        self.weight = None if weight_axes is None else self.declare("weight", weight_axes, dtype, ())
        self.bias = self.declare("bias", (outputs,), dtype, ()) if spec.has_bias else None
        projects_residual = spec.has_residual and spec.in_size != spec.out_size
        self.residual = self.declare("residual", matrix, dtype, ()) if projects_residual else None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps [rows, in] to [rows, out], both in float32."""
        if self.weight is None:
            return activate("normalize", inputs)
        weight = self.weight[...]
        if self.spec.kind == "dense":
            values = matmul(inputs.astype(weight.dtype), weight)
        else:
            centred = inputs - inputs.mean(axis=1, keepdims=True)
            values = unit_rms(centred, _LAYER_NORM_EPS) * weight[None].astype(jnp.float32)
        if self.bias is not None:
            values += self.bias[...][None].astype(jnp.float32)
        values = activate(self.spec.activation, values)
        if self.residual is not None:
            return values + matmul(inputs.astype(weight.dtype), self.residual[...])
        return values + inputs if self.spec.has_residual else values


def pool_states(
    methods: tuple[PoolingMethod, ...], hidden: jax.Array, metadata: AttentionMetadata, is_pooled: jax.Array
) -> jax.Array:
    """Maps [tokens, hidden] to [reqs, methods * hidden] in float32. `is_pooled` is [tokens]."""
    starts = metadata.query_starts[:-1, None]
    ends = metadata.query_starts[1:, None]
    positions = jnp.arange(len(hidden))[None] - starts  # [reqs, tokens]
    is_own = (positions >= 0) & (positions < ends - starts) & is_pooled[None]
    return jnp.concatenate([_pool(method, hidden, positions, is_own) for method in methods], axis=1)


def _pool(method: PoolingMethod, hidden: jax.Array, positions: jax.Array, is_own: jax.Array) -> jax.Array:
    """Returns [reqs, hidden]. `positions` and `is_own` are [reqs, tokens]."""
    if method in ("cls", "last"):
        ranks = -positions if method == "cls" else positions
        # With no token of its own, a request takes its first.
        tokens = jnp.where(is_own, ranks, -len(hidden) - jnp.abs(positions)).argmax(axis=1)
        return jnp.take(hidden, tokens, axis=0, mode="clip").astype(jnp.float32)
    # Zero times NaN is NaN, so bad tokens are counted apart.
    is_finite = jnp.isfinite(hidden).all(axis=1)
    values = jnp.where(is_finite[:, None], hidden, 0).astype(jnp.float32)
    if method == "max":
        owners = jnp.where(is_own.any(axis=0), is_own.argmax(axis=0), len(is_own))  # [tokens]
        pooled = jax.ops.segment_max(values, owners, len(is_own), mode="drop")
    else:
        weights = jnp.where(is_own, positions + 1 if method == "weightedmean" else 1, 0).astype(jnp.float32)
        totals = jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
        # A product, since a GPU's scatter adds in any order.
        sums = jnp.matmul(weights, values, precision=lax.Precision.HIGHEST)
        pooled = sums / (jnp.sqrt(totals) if method == "mean_sqrt_len_tokens" else totals)
    is_spoiled = (is_own & ~is_finite[None]).any(axis=1, keepdims=True)
    return jnp.where(is_spoiled, jnp.nan, pooled)


def activate(activation: str, values: jax.Array) -> jax.Array:
    """Applies a pooler's activation to [rows, size]."""
    if activation == "normalize":
        return values / jnp.maximum(jnp.linalg.norm(values, axis=1, keepdims=True), _MIN_NORM)
    return POOLER_ACTIVATIONS[activation](values)
