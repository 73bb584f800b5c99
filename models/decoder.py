"""The pre-norm transformer decoder that Llama and Phi-3 share."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from .config import ModelConfig
from .layers import GatedMLP, Linear, RMSNorm, wide_product

# (qkv [tokens, heads + 2 * kv_heads, head_dim], cache, layer) -> ([tokens, heads, head_dim], cache)
type Attend[Cache] = Callable[[jax.Array, Cache, jax.Array | int], tuple[jax.Array, Cache]]
type Carry[Cache] = tuple[jax.Array, Cache, jax.Array]  # hidden states, cache, layer


class Block(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        size, head_dim, dtype, stack = config.hidden_size, config.head_dim, config.dtype, (config.num_layers,)
        all_heads = config.num_heads + 2 * config.num_kv_heads
        self.head_dim = head_dim
        self.attention_norm = RMSNorm(size, config.norm_eps, dtype, stack)
        self.qkv = Linear(size, all_heads * head_dim, dtype, stack, config.attention_bias)
        self.out = Linear(config.num_heads * head_dim, size, dtype, stack, config.attention_bias)
        self.mlp_norm = RMSNorm(size, config.norm_eps, dtype, stack)
        self.mlp = GatedMLP(size, config.intermediate_size, dtype, stack, config.mlp_bias)

    def __call__[Cache](
        self, hidden: jax.Array, attend: Attend[Cache], cache: Cache, layer: jax.Array | int
    ) -> tuple[jax.Array, Cache]:
        qkv = self.qkv(self.attention_norm(hidden)).reshape(*hidden.shape[:-1], -1, self.head_dim)
        attended, cache = attend(qkv, cache, layer)
        hidden += self.out(attended.reshape(*hidden.shape[:-1], -1))
        return hidden + self.mlp(self.mlp_norm(hidden)), cache


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.embedding = Linear(config.hidden_size, config.vocab_size, config.dtype)
        self.blocks = Block(config)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, config.dtype)
        self.head = None if config.tied_embeddings else Linear(config.hidden_size, config.vocab_size, config.dtype)

    def forward[Cache](
        self, token_ids: jax.Array, attend: Attend[Cache], cache: Cache, unroll: bool
    ) -> tuple[jax.Array, Cache]:
        """The final hidden states, [tokens, hidden], and the cache as `attend` left it."""
        hidden = jnp.take(self.embedding.weight[...], token_ids, axis=0, mode="clip")
        if unroll:
            for layer in range(self.config.num_layers):
                block = jax.tree.map(operator.itemgetter(layer), self.blocks)
                hidden, cache = block(hidden, attend, cache, layer)
        else:

            def run_block(carry: Carry[Cache], block: Block) -> tuple[Carry[Cache], None]:
                hidden, cache, layer = carry
                return (*block(hidden, attend, cache, layer), layer + 1), None

            (hidden, cache, _), _ = lax.scan(run_block, (hidden, cache, jnp.int32(0)), self.blocks)
        return self.norm(hidden), cache

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[..., vocab] in float32."""
        return wide_product(hidden, (self.embedding if self.head is None else self.head).weight[...])
