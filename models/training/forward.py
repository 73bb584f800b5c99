"""The programs behind a model's call and its `token_logprobs`."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from .batch import TrainingBatch
from .uncached import UncachedContext

logger = logging.getLogger("jax_runner")

_MAX_LOGITS = 1 << 24  # held at once, unless that makes a chunk of fewer than _MIN_CHUNK tokens
_MIN_CHUNK = 256  # with fewer, a product is bound by reading the head, and by adding up its gradient

type _Program = Callable[[Any, TrainingBatch], jax.Array]


def _on_any_mesh(function: _Program) -> _Program:
    """Jits a program, and lets XLA choose its shardings even under explicit axes. Output rows are sharded as `ids`."""
    function = jax.jit(function)

    @functools.wraps(function)
    def run(model: Any, batch: TrainingBatch) -> jax.Array:
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((model, batch))]
        mesh = next((mesh for mesh in (jax.sharding.get_abstract_mesh(), *meshes) if mesh.explicit_axes), None)
        if mesh is None:
            return function(model, batch)
        return _with_auto_axes(function, mesh, jax.P(jax.typeof(batch.ids).sharding.spec[0]), model, batch)

    return run


@functools.partial(jax.jit, static_argnames=("function", "mesh", "partition"))
def _with_auto_axes(function: _Program, mesh: Any, partition: jax.P, model: Any, batch: TrainingBatch) -> jax.Array:
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=partition)(model, batch)


@_on_any_mesh
def all_logits(model: Any, batch: TrainingBatch) -> jax.Array:
    context = UncachedContext(model.config, batch)
    hidden = _forward(model, _token_ids(model, batch), context)
    return model.logits(hidden).reshape(*batch.ids.shape, -1)


@_on_any_mesh
def token_logprobs(model: Any, batch: TrainingBatch) -> jax.Array:
    context = UncachedContext(model.config, batch)
    ids = _token_ids(model, batch)
    hidden = _forward(model, ids, context)
    logprobs = _score_in_chunks(model, hidden.reshape(*ids.shape, -1), next_ids=jnp.roll(ids, -1, axis=1))
    is_scored = context.sequences.is_real & (context.sequences.positions > 0)
    return jnp.where(is_scored[:, 1:], logprobs[:, :-1], 0)


def _forward(model: Any, ids: jax.Array, context: UncachedContext) -> jax.Array:
    """Maps [rows, length] ids to [rows * length, hidden] states."""
    hidden = model.forward(ids.ravel(), context)
    return hidden if context.intermediates.started_layers else _warn_if_differentiated(type(model).__name__, hidden)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _warn_if_differentiated(model_name: str, hidden: jax.Array) -> jax.Array:
    """Returns `hidden`. JAX calls the rule below only when it traces a gradient, so a plain call doesn't warn."""
    return hidden


@_warn_if_differentiated.defjvp
def _warn(model_name: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    logger.warning(
        "%s.forward doesn't call run_layers, so a gradient keeps every layer's activations in memory, unless the model "
        "rematerialises its layers itself",
        model_name,
    )
    return primals[0], tangents[0]


def _token_ids(model: Any, batch: TrainingBatch) -> jax.Array:
    return jnp.clip(batch.ids.astype(jnp.int32), 0, model.config.vocab_size - 1)  # padding may be anything


def _score_in_chunks(model: Any, hidden: jax.Array, next_ids: jax.Array) -> jax.Array:
    """Returns [rows, length] logprobs. A chunk has a few tokens of every row, so that rows stay on their devices."""
    num_rows, length = next_ids.shape
    most_tokens = max(_MAX_LOGITS // model.config.vocab_size, _MIN_CHUNK)
    num_chunks = min(-(-next_ids.size // most_tokens), length)

    def in_chunks(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, 0), (0, -length % num_chunks)] + [(0, 0)] * (array.ndim - 2))
        return rearrange(padded, "row (chunk t) ... -> chunk (row t) ...", chunk=num_chunks)

    @jax.checkpoint
    def score(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        own_hidden, own_ids = chunk
        logits = model.logits(own_hidden)
        is_next = lax.broadcasted_iota(jnp.int32, logits.shape, 1) == own_ids[:, None]
        # A sum, unlike a gather, fuses with the softmax's gradient and needs no other device's part of the vocabulary.
        return jnp.where(is_next, logits, 0).sum(axis=1) - jax.nn.logsumexp(logits, axis=1)

    scores = lax.map(score, (in_chunks(hidden), in_chunks(next_ids)))
    return rearrange(scores, "chunk (row t) -> row (chunk t)", row=num_rows)[:, :length]
