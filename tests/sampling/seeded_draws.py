"""Draws whose tokens must never change: users keep seeds. seeded_tokens.json has them as first recorded."""

import itertools

import jax
import numpy as np

from jax_runner.sampling.sample import SamplingSettings, sample

# Temperature, min-p, top-k and top-p.
SETTINGS = [
    (0.0, 0.0, 0, 1.0),
    (1.0, 0.0, 0, 1.0),
    (0.7, 0.02, 0, 1.0),
    (1.0, 0.0, 50, 1.0),
    (2.0, 0.0, 900, 1.0),
    (1.0, 0.0, 0, 0.9),
    (1.5, 0.0, 0, 0.5),
    (1.3, 0.001, 200, 0.8),
]


def draw(vocab, filtered):
    """Four tokens for each of the settings."""
    rows = list(itertools.chain.from_iterable([SETTINGS] * 4))
    temperature, min_p, top_k, top_p = np.array(rows, np.float32).T
    random = np.random.RandomState(vocab)  # NumPy promises to keep this generator's stream
    logits = random.normal(0, 2.5, (len(rows), vocab)).astype(np.float32)
    seeds = random.randint(2**32, size=(len(rows), 2), dtype=np.uint32)
    positions = random.randint(10_000, size=len(rows), dtype=np.int32)
    settings = SamplingSettings(temperature, min_p, top_k.astype(np.int32), top_p, seeds)
    tokens, _ = jax.jit(lambda *arrays: sample(*arrays, filtered))(logits, settings, positions)
    return tokens.tolist()
