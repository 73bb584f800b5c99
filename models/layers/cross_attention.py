"""A decoder layer's attention to an encoder's output."""

import jax
from einops import rearrange
from flax import nnx

from ..cache_spec import CrossCacheSpec
from ..context import Context
from .axes import axis
from .linear import Linear
from .spec import BuildOptions


class CrossAttention(nnx.Module):
    def __init__(self, spec: CrossCacheSpec, options: BuildOptions) -> None:
        config = spec.attention
        self.head_dim = config.head_dim
        heads = axis("heads", config.num_heads, config.head_dim)
        kv_heads = axis("kv_heads", config.num_kv_heads, config.head_dim)
        hidden = options.hidden_axis
        self.q = Linear(hidden, heads, options, bias=True)
        self.kv = Linear(hidden, kv_heads + kv_heads, options, bias=True, is_quantizable=False)
        self.out = Linear(heads, hidden, options, bias=True)

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        queries = rearrange(self.q(inputs, context), "token (head dim) -> token head dim", dim=self.head_dim)
        attended = context.cross_attend(queries, layer)
        return self.out(rearrange(attended, "token head dim -> token (head dim)"), context)

    def keys_and_values(self, encoded: jax.Array, stack_index: int) -> jax.Array:
        """From the encoder's [tokens, hidden] to [2, tokens, kv_heads, head_dim]. It is called on the whole stack."""
        projection = jax.tree.map(lambda stack: stack[stack_index], self.kv)
        return rearrange(projection(encoded), "token (kind head dim) -> kind token head dim", kind=2, dim=self.head_dim)
