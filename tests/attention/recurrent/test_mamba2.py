"""The ragged convolution and scan, against the recurrence token by token in float64 NumPy."""

import numpy as np
import pytest

from jax_runner.attention import build_metadata
from jax_runner.attention.recurrent.mamba2 import Mamba2Config, ScanInputs, convolve, scan

CONFIG = Mamba2Config(num_heads=4, head_dim=3, state_size=5, num_groups=2, conv_len=4, dtype="float32")
SLOTS, TOKENS = 8, 400
# Each row's slot, tokens, computed count and prompt length.
BATCHES = {
    "chunks' edges": [(5, 1, 9, 4), (0, 64, 0, 64), (7, 65, 3, 99), (2, 1, 0, 1), (3, 1, 6, 7), (1, 200, 2, 202)],
    "padding between": [(0, 0, 0, 0), (4, 2, 1, 9), (0, 0, 0, 0), (6, 1, 2, 2), (3, 129, 0, 500), (0, 0, 0, 0)],
    "all padding": [(0, 0, 0, 0)] * 6,
}


def step(rows, seed=0, spoiled_tokens=slice(0)):
    """Runs the second of two layers. Returns the inputs, and each function's old pool, outputs and new pool."""
    rng, (slots, query_lens, computed, prompt_lens) = np.random.default_rng(seed), map(list, zip(*rows, strict=True))
    lengths = {"query_lens": query_lens, "num_computed": computed, "prompt_lens": prompt_lens, "table_rows": slots}
    metadata = build_metadata(**lengths, page_table=np.zeros((SLOTS, 1)), num_tokens=TOKENS, page_size=512)
    shapes = [(4, 3), (4,), (2, 5), (2, 5), (6,)]
    values, decay, keys, queries, signal = arrays = [rng.normal(size=(TOKENS, *one)).astype("f") for one in shapes]
    for array in arrays:
        array[sum(query_lens) :] = array[spoiled_tokens] = np.nan
    inputs, taps = ScanInputs(values, -np.abs(decay) / 20, keys, queries), rng.normal(size=(4, 6)).astype("f")
    conv, ssm = (rng.normal(size=(2 * SLOTS, *shape)).astype("f") for shape in [(3, 6), (4, 3, 5)])
    for pool in (conv, ssm):
        pool[np.setdiff1d(range(2 * SLOTS), [SLOTS + row[0] for row in rows if row[2]])] = np.nan
    convolved = convolve(signal, taps, conv.copy(), metadata, SLOTS)
    return (inputs, signal, taps), (conv, *convolved), (ssm, *scan(CONFIG, inputs, ssm.copy(), metadata, SLOTS, 5))


@pytest.mark.parametrize("name", BATCHES)
def test_it_equals_the_recurrence(name):
    (inputs, signal, taps), (conv, convolved, new_conv), (ssm, scanned, new_ssm) = step(BATCHES[name])
    conv, ssm, convolved, scanned, token = (
        conv.astype(float),
        ssm.astype(float),
        np.array(convolved),
        np.array(scanned),
        0,
    )
    for slot, count, computed, _ in BATCHES[name]:
        for position in range(computed, computed + count):
            history, state = conv[SLOTS + slot], ssm[SLOTS + slot]
            if position == 0:
                history[:] = state[:] = 0
            window = np.vstack([history, signal[token]])
            history[:] = window[1:]
            np.testing.assert_allclose(convolved[token], (window * taps).sum(0), atol=1e-5)
            values, log_decay, keys, queries = (field[token] for field in inputs)
            for head in range(4):
                state[head] = np.exp(log_decay[head]) * state[head] + np.outer(values[head], keys[head // 2])
                np.testing.assert_allclose(scanned[token, head], state[head] @ queries[head // 2], atol=1e-4)
            token += 1
    np.testing.assert_allclose(new_conv, conv, atol=1e-5)
    np.testing.assert_allclose(new_ssm, ssm, atol=1e-4)


def test_one_requests_nan_stays_its_own():
    clean, spoiled = (step(BATCHES["chunks' edges"], spoiled_tokens=tokens) for tokens in (slice(0), slice(1, 65)))
    for (_, expected, _), (_, found, _) in zip(clean[1:], spoiled[1:], strict=True):
        assert np.isnan(found[1:65]).all() and np.isfinite(found[65:332]).all()
        np.testing.assert_array_equal(found[65:332], expected[65:332])
