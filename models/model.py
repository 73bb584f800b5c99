"""What the engine needs of a model."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx

from .config import ModelConfig
from .context import Context, Intermediates
from .layers.quantized import QuantizedWeight
from .training import forward as uncached
from .training.batch import read_batch


class _ProbeContext(Context):
    """Ends a trace at the first attention. By then, a model that uses the layer loop has entered it."""

    def attend(self, qkv: jax.Array, layer: int, sinks: jax.Array | None = None) -> jax.Array:
        raise NotImplementedError


class Model(nnx.Module):
    """The base of all models. A subclass sets `config`, and writes `forward` and `logits`."""

    config: ModelConfig
    origin_digest: str  # set by the engine on a model from a checkpoint; see `remember_origin`
    # True for a class that is built from its config alone, of modules that declare their weights (layers/axes.py).
    # The engine can then build it without tracing, and again in another type.
    declares_weights: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The flag isn't inherited, since a subclass may take other arguments or hold weights that it doesn't declare.
        cls.declares_weights = vars(cls).get("declares_weights", False)

    @property
    def supports_tensor_parallel(self) -> bool:
        """Whether all weights declare their axes, and the class builds one device's part from `config.shard(...)`."""
        return False

    def layer_stacks(self) -> Mapping[str, Sequence[int]]:
        """Returns the layers in each stack of built-in layers, by its path. Quantization and adapters need those."""
        return {}

    def uses_layer_loop(self) -> bool:
        """Returns whether `forward` calls `run_layers`, which is what lets a step return inner layers' states.

        The answer comes from tracing `forward`, so it is False if the code before that call only runs eagerly.
        """
        token = np.zeros(1, np.int32)
        intermediates = Intermediates()

        def trace(model: Model, token_ids: jax.Array, positions: jax.Array) -> None:
            context = _ProbeContext(self.config, positions, cache=None, unroll=True, intermediates=intermediates)
            model.forward(token_ids, context)

        with contextlib.suppress(Exception):  # a real step reports any fault of the model's
            jax.eval_shape(trace, self, token, token)
        return bool(intermediates.started_layers)

    def forward(self, token_ids: jax.Array, context: Context) -> jax.Array:
        """Maps [tokens] to the final hidden states, [tokens, hidden]. Only the context may mix tokens."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(token_ids, context)")

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Maps [rows, hidden] to [rows, vocab] in float32."""
        raise NotImplementedError(f"{type(self).__name__} must define logits(hidden)")

    def __call__(
        self, ids: Any, lengths: Any = None, *, segment_ids: Any = None, routed_experts: Any = None
    ) -> jax.Array:
        """Maps [batch, length] ids, padded on the right, to [batch, length, vocab] logits, differentiably.

        `lengths` are the rows' real lengths; with None, no row is padded. Runs of equal `segment_ids` are separate
        sequences. `routed_experts`, [batch, length, layers, k], takes the place of the routers' choices.
        """
        return uncached.all_logits(self, read_batch(self.config, ids, lengths, segment_ids, routed_experts))

    def token_logprobs(
        self, ids: Any, lengths: Any = None, *, segment_ids: Any = None, routed_experts: Any = None
    ) -> jax.Array:
        """Returns [batch, length - 1] in float32: the log-probability of each token after a row's first.

        Padding and a segment's first token get 0. Unlike a call, this never holds all tokens' logits.
        """
        return uncached.token_logprobs(self, read_batch(self.config, ids, lengths, segment_ids, routed_experts))


def named_weights(model: nnx.Module) -> dict[str, Any]:
    """Returns the weights by path, such as "blocks.0.mlp.up.weight", in the order of the model's leaves."""
    found = jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(keys, simple=True, separator="."): weight for keys, weight in found}


class DeclaredWeight(NamedTuple):
    leaf: int  # the index of its first array among the model's leaves
    weight: Any  # a variable or a `QuantizedWeight`; both have a shape and a dtype


def declared_weights(model: nnx.Module) -> dict[str, DeclaredWeight]:
    """Returns the weights by path. A quantized weight is one entry, under the path of the parameter it replaced."""
    weights = {}
    leaf = 0
    for keys, weight in jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable | QuantizedWeight)):
        weights[jax.tree_util.keystr(keys, simple=True, separator=".")] = DeclaredWeight(leaf, weight)
        leaf += len(jax.tree.leaves(weight))
    return weights
