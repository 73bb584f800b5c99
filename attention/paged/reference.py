"""Dense float64 attention in NumPy. It shares no code with any backend."""

import numpy as np
from einops import rearrange, repeat

from .rope import Rope
from .samples import Outcome, Sample


def dense_attention(sample: Sample) -> Outcome:
    config = sample.config
    pool = sample.pool.copy()
    outputs = []
    lses = []
    for req, row in enumerate(sample.rows):
        if not row.query_len:
            continue
        positions = row.computed + np.arange(row.query_len)
        qkv = sample.qkv[sample.starts[req] : sample.starts[req + 1]]
        queries, keys, values = np.split(qkv, [config.num_heads, config.num_heads + config.num_kv_heads], axis=1)
        queries = sample.rounded(_rotate(queries, positions, row.prompt_len, config.rope))
        keys = _rotate(keys, positions, row.prompt_len, config.rope)
        if sample.write_cache:
            pool[sample.slots(req, positions)] = sample.stored(np.stack([keys, values], axis=1))

        num_keys = positions[-1] + 1 if sample.encoder_lens is None else sample.encoder_lens[req]
        seen = np.arange(sample.first_seen(row), num_keys)
        cached = pool[sample.slots(req, seen)]
        keys, values = repeat(cached, "key kind kv dim -> kind (kv group) key dim", group=config.group_size)
        queries = rearrange(queries, "token head dim -> head token dim")
        scores = queries @ keys.mT * (config.scale or 1 / np.sqrt(config.head_dim))
        if config.score_cap is not None:
            scores = np.tanh(scores / config.score_cap) * config.score_cap
        weights = np.exp(scores)
        if config.is_causal:
            distance = positions[:, None] - seen
            weights *= (distance >= 0) & (distance < (config.sliding_window or np.inf))
        totals = weights.sum(-1)  # [heads, tokens]
        if sample.sinks is not None:
            totals += np.exp(sample.sinks)[:, None]
        outputs.append(rearrange(weights / totals[..., None] @ values, "head token dim -> token head dim"))
        lses.append(np.log(totals).T)
    return Outcome(np.concatenate(outputs), np.concatenate(lses), pool)


def _rotate(heads: np.ndarray, positions: np.ndarray, prompt_len: int, rope: Rope) -> np.ndarray:
    is_long = rope.long_threshold is not None and prompt_len > rope.long_threshold
    frequencies = np.array(rope.long_frequencies if is_long else rope.frequencies)
    half = len(frequencies)
    turn = rope.scale * np.exp(1j * positions[:, None, None] * frequencies)
    pairs = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * turn
    return np.concatenate([pairs.real, pairs.imag, heads[..., 2 * half :]], axis=-1)
