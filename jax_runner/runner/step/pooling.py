"""The program that turns final states into embeddings or class scores. It is compiled for a few numbers of rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.records import PoolingValues
from ...models.layers.pooler import activate
from ..distributed.partitions import BY_REPLICA
from .adapters import HEAD_ARRAYS, LoRAStacks, lora_mask_of, with_head_lora
from .model_outputs import LastHiddenStates
from .program import like_weights, program
from .spec import ProgramSpec, Weights


def pack_pooling(by_row: Sequence[PoolingValues | None], rows: int) -> np.ndarray:
    """Returns the [rows, fields of PoolingValues] upload, with zeros for a row that isn't pooled."""
    upload = np.zeros((rows, len(PoolingValues._fields)), np.int32)
    for row, values in enumerate(by_row):
        upload[row] = values or 0
    return upload


@program(
    arrays={"weights": like_weights, "last": BY_REPLICA, "upload": BY_REPLICA},
    lora_arrays=HEAD_ARRAYS,
    returns=BY_REPLICA,
)
def pool_rows(
    spec: ProgramSpec,
    rows: int,
    *,
    weights: Weights,
    last: LastHiddenStates,
    upload: jax.Array,
    lora: LoRAStacks | None = None,
) -> jax.Array:
    """Returns [rows, dimensions or labels] in float32. The host drops the entries past a request's dimensions."""
    model = with_head_lora(spec, weights, lora)
    pooler = model.config.pooler
    dimensions, use_activation, cuts_last, _ = jnp.split(upload, len(PoolingValues._fields), axis=1)
    states = last.hidden[:: spec.decode_query_len][:rows]
    lora_mask = None if last.lora_indices is None else lora_mask_of(spec, last.lora_indices[:rows])
    values = model.class_logits(states, lora_mask) if pooler.has_own_classifier else states.astype(jnp.float32)
    for layer in model.pooler_layers if pooler.layers else ():
        values = layer(values)
    values = jnp.where((jnp.arange(values.shape[1])[None] < dimensions) | (cuts_last != 0), values, 0)
    activated = jnp.where(use_activation != 0, activate(pooler.activation, values), values)
    # A sigmoid would hide an infinite logit.
    return jnp.where(jnp.isfinite(values), activated, jnp.nan)
