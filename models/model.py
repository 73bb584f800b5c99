"""What the engine needs of a model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .config import ModelConfig
from .context import Context
from .layers.quantized import QuantizedWeight
from .training.uncached import UncachedContext


class Model(nnx.Module):
    """A subclass sets `config`, and writes `forward` and `logits`."""

    config: ModelConfig

    def forward(self, token_ids: jax.Array, context: Context) -> jax.Array:
        """From [tokens] to the final hidden states, [tokens, hidden]. Only the context may mix tokens."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(token_ids, context)")

    def logits(self, hidden: jax.Array) -> jax.Array:
        """From [rows, hidden] to [rows, vocab] in float32."""
        raise NotImplementedError(f"{type(self).__name__} must define logits(hidden)")

    def __call__(self, ids: Any, lengths: Any = None) -> jax.Array:
        """From [batch, length] ids, padded on the right, to [batch, length, vocab] logits. It can be differentiated.

        `lengths` are the rows' real ones, which choose LongRoPE's factors; with None, no row is padded.
        """
        ids = _integers("ids", ids)
        if ids.ndim != 2 or not ids.size:
            raise ValueError(f"ids must be [batch, length], with at least one token, not {list(ids.shape)}")
        batch, length = ids.shape
        vocab_size = self.config.vocab_size
        if length > (self.config.max_positions or length):
            raise ValueError(f"ids has length {length}, above this model's {self.config.max_positions} positions")
        lengths = _integers("lengths", [length] * batch if lengths is None else lengths)
        if lengths.shape != (batch,):
            raise ValueError(f"lengths must have one entry for each of the {batch} rows, not shape {lengths.shape}")
        # Values that are still on the host cost nothing to check.
        if isinstance(lengths, np.ndarray):
            if lengths.min() < 0 or lengths.max() > length:
                raise ValueError(f"lengths must be between 0 and {length}, not {lengths.tolist()!r:.80}")
            real = ids[np.arange(length) < lengths[:, None]] if isinstance(ids, np.ndarray) else np.zeros(0)
            if (outside := real[(real < 0) | (real >= vocab_size)]).size:
                raise ValueError(f"ids has the id {outside[0]}; the vocabulary's ids are 0 to {vocab_size - 1}")
        return _uncached_logits(self, ids, lengths)


def named_weights(model: nnx.Module) -> dict[str, Any]:
    """By path, such as "blocks.0.mlp.up.weight", in the order of the model's leaves."""
    found = jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(keys, simple=True, separator="."): weight for keys, weight in found}


class DeclaredWeight(NamedTuple):
    leaf: int  # the index of its first array among the model's leaves
    weight: Any  # a variable or a `QuantizedWeight`; both have a shape and a dtype


def declared_weights(model: nnx.Module) -> dict[str, DeclaredWeight]:
    """As `named_weights`, but a quantized weight is one entry, under the path of the parameter that it replaced."""
    weights = {}
    leaf = 0
    for keys, weight in jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable | QuantizedWeight)):
        weights[jax.tree_util.keystr(keys, simple=True, separator=".")] = DeclaredWeight(leaf, weight)
        leaf += len(jax.tree.leaves(weight))
    return weights


@jax.jit
def _uncached_logits(model: Model, ids: jax.Array, lengths: jax.Array) -> jax.Array:
    token_ids = jnp.clip(ids.reshape(-1).astype(jnp.int32), 0, model.config.vocab_size - 1)  # padding may be anything
    hidden = model.forward(token_ids, UncachedContext(model.config, lengths, ids.shape[1]))
    return model.logits(hidden).reshape(*ids.shape, -1)


def _integers(name: str, values: Any) -> Any:
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length; pad them on the right, and give lengths") from error
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    return array
