"""What the engine needs of a model."""

from typing import Any, NamedTuple

import jax
from flax import nnx

from .config import ModelConfig
from .context import Context
from .layers.quantized import QuantizedWeight
from .training import forward as uncached
from .training.batch import read_batch


class Model(nnx.Module):
    """A subclass sets `config`, and writes `forward` and `logits`."""

    config: ModelConfig
    origin_digest: str  # the engine sets it on a model from a checkpoint; see `remember_origin`

    @property
    def supports_tensor_parallel(self) -> bool:
        """Whether all weights declare their axes, and the class builds one device's part from `config.shard(...)`."""
        return False

    def uses_layer_loop(self) -> bool:
        """Returns whether `forward` calls `run_layers`, which is what lets a step return inner layers' states."""
        return bool(jax.eval_shape(uncached.tap_first_layer, self))

    def forward(self, token_ids: jax.Array, context: Context) -> jax.Array:
        """From [tokens] to the final hidden states, [tokens, hidden]. Only the context may mix tokens."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(token_ids, context)")

    def logits(self, hidden: jax.Array) -> jax.Array:
        """From [rows, hidden] to [rows, vocab] in float32."""
        raise NotImplementedError(f"{type(self).__name__} must define logits(hidden)")

    def __call__(
        self, ids: Any, lengths: Any = None, *, segment_ids: Any = None, routed_experts: Any = None
    ) -> jax.Array:
        """From [batch, length] ids, padded on the right, to [batch, length, vocab] logits. It can be differentiated.

        `lengths` are the rows' real ones; with None, no row is padded. Runs of equal `segment_ids` are separate
        sequences. `routed_experts`, [batch, length, layers, k], takes the place of the routers' choices.
        """
        return uncached.all_logits(self, read_batch(self.config, ids, lengths, segment_ids, routed_experts))

    def token_logprobs(
        self, ids: Any, lengths: Any = None, *, segment_ids: Any = None, routed_experts: Any = None
    ) -> jax.Array:
        """[batch, length - 1] in float32: the log-probability of each token but a row's first, given those before it.

        It is 0 for padding and for a segment's first token. Unlike a call, it never holds all tokens' logits.
        """
        return uncached.token_logprobs(self, read_batch(self.config, ids, lengths, segment_ids, routed_experts))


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
