"""The batches that every scan must get right, on a CPU and in the emulator. `run(sample)` returns its outcome."""

import jax
import numpy as np

from jax_runner.attention.recurrent.reference import token_by_token
from jax_runner.attention.recurrent.samples import NO_REQUEST, ScanOutcome, ScanRequest, ScanSample, scan_disagreement

TOKENS = 160  # with five rows, as in the trial, so that all share one program
BATCHES = {
    "chunks' edges": [(5, 1, 9, 4), (0, 64, 0, 64), (4, 65, 3, 99), (2, 1, 0, 1), (3, 29, 6, 35)],
    "padding between": [NO_REQUEST, (4, 2, 1, 9), NO_REQUEST, (0, 1, 2, 2), (3, 129, 0, 500)],
    "one-token chunks": [(1, 1, 6, 7), (0, 1, 0, 5), (2, 1, 0, 0), (5, 33, 1, 40), (3, 1, 7, 7)],
    "one prompt fills the bucket": [(2, 160, 5, 165), *[NO_REQUEST] * 4],
    "all padding": [NO_REQUEST] * 5,
}


def draw(shape, rows, num_tokens=TOKENS, **options):
    return ScanSample.draw(shape, [ScanRequest(*row) for row in rows], num_tokens, **options)


def with_alike_keys(shape):
    """A repeated token makes keys that are alike. Never forgotten, they give the worst triangular system."""
    sample = draw(shape, BATCHES["one prompt fills the bucket"])
    sample.tokens.keys[:] = sample.tokens.keys[0]
    sample.tokens.log_decay[:] = 0
    if shape.has_delta_rule:
        sample.tokens.beta[:] = 0.999
    return sample


def with_huge_decays(shape, log_decay):
    sample = draw(shape, BATCHES["one prompt fills the bucket"])
    sample.tokens.log_decay[3::32] = log_decay
    return sample


def spread_of_nan(shape, run):
    """Returns how one request's NaN changes the others' results, or None."""
    sample = draw(shape, BATCHES["chunks' edges"])
    clean = run(sample)
    for field in jax.tree.leaves(sample.tokens):
        field[1:65] = np.nan
    outputs = clean.outputs.copy()
    outputs[1:65] = np.nan
    pool = clean.pool.copy()
    pool[sample.num_slots] = np.nan
    return scan_disagreement(run(sample), ScanOutcome(outputs, pool), tolerance=0)


def all_faults(shape, run, tolerance):
    """Returns what is wrong in each batch, by its name."""
    samples = {name: draw(shape, rows) for name, rows in BATCHES.items()} | {"alike keys": with_alike_keys(shape)}
    samples |= {f"decays of {log_decay}": with_huge_decays(shape, log_decay) for log_decay in (-3000.0, -np.inf)}
    faults = {name: scan_disagreement(run(one), token_by_token(one), tolerance) for name, one in samples.items()}
    return faults | {"one request's NaN": spread_of_nan(shape, run)}
