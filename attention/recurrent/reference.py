"""The recurrence in float64 NumPy. It shares no code with any backend."""

import jax
import numpy as np

from .samples import ScanOutcome, ScanSample


def token_by_token(sample: ScanSample) -> ScanOutcome:
    shape = sample.shape
    tokens = jax.tree.map(lambda field: field.astype(np.float64), sample.tokens)
    groups = np.arange(shape.num_heads) // shape.group_size
    pool = sample.pool.astype(np.float64)
    outputs: list[np.ndarray] = []
    for request in sample.requests:
        state = pool[sample.num_slots + request.slot]  # [heads, value_dim, key_dim], a view
        if request.num_tokens and not request.num_computed:
            state[:] = 0
        for token in range(len(outputs), len(outputs) + request.num_tokens):
            keys = tokens.keys[token, groups]
            update = tokens.values[token]
            state *= np.exp(tokens.log_decay[token])[:, None, None]
            if tokens.beta is not None:
                update = tokens.beta[token, :, None] * (update - np.einsum("hvk,hk->hv", state, keys))
            state += np.einsum("hv,hk->hvk", update, keys)
            outputs.append(np.einsum("hvk,hk->hv", state, tokens.queries[token, groups]))
    return ScanOutcome(np.reshape(outputs, (-1, shape.num_heads, shape.value_dim)), pool)
