"""The batches that every backend must pass, and their results in float64 NumPy, which shares no code with a backend."""

from collections.abc import Callable

import numpy as np

from .config import ExpertShape
from .samples import FIRST_EXPERT, ExpertSample

EXPERT_CASES = {
    "one token": ExpertSample(ExpertShape(16, 128, 64), 1, 4),
    "decode": ExpertSample(ExpertShape(6, 256, 96), 8, 2, num_padded=3, routing="skewed", has_bias=True),
    "only padding": ExpertSample(ExpertShape(6, 256, 96), 8, 2, num_padded=8, has_bias=True),
    "long sums": ExpertSample(ExpertShape(3, 1664, 64), 8, 2, num_padded=1),
    "low tiles": ExpertSample(ExpertShape(12, 128, 64), 24, 2, num_padded=2, routing="skewed"),
    "another device's experts": ExpertSample(ExpertShape(8, 64, 128), 32, 2, num_padded=4, routing="remote"),
    "float16": ExpertSample(ExpertShape(8, 192, 64, "float16"), 48, 2, num_padded=5, routing="skewed", has_bias=True),
    "sizes in sixteens": ExpertSample(ExpertShape(4, 112, 80), 8, 2, num_padded=1, has_bias=True),
    "sizes in thirty-twos": ExpertSample(ExpertShape(4, 160, 96), 60, 2, num_padded=1, has_bias=True),
    "prefill": ExpertSample(ExpertShape(4, 320, 128), 270, 2, num_padded=9, routing="skewed", has_bias=True),
    "many choices": ExpertSample(ExpertShape(24, 64, 64), 70, 10, num_padded=3, routing="remote"),
}


def _swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate)) * up


def dense_experts(
    sample: ExpertSample, activation: Callable[[np.ndarray, np.ndarray], np.ndarray] = _swiglu
) -> np.ndarray:
    """[tokens, hidden], one expert at a time."""
    inputs, expert_ids, routing_weights, weights = sample.arrays
    outputs = np.zeros(inputs.shape)
    for expert in range(weights.num_experts):
        tokens, choices = np.nonzero(expert_ids == expert)
        up, down, up_bias, down_bias = (
            np.float64(0) if stack is None else np.asarray(stack[FIRST_EXPERT + expert], np.float64)
            for stack in (weights.up, weights.down, weights.up_bias, weights.down_bias)
        )
        inner = activation(*np.split(inputs[tokens].astype(np.float64) @ up.T + up_bias, 2, axis=1))
        np.add.at(outputs, tokens, routing_weights[tokens, choices, None] * (inner @ down.T + down_bias))
    return outputs
