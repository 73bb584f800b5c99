"""What a GPU runs in place of bisection and `lax.top_k`, run on any device against sorting in NumPy."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_runner.sampling import filters
from jax_runner.sampling.histograms import filter_by_histograms
from jax_runner.sampling.logprobs import logprobs_by_groups
from tests.sampling import seeded_draws

pytestmark = pytest.mark.oldest

VOCAB = 3001
RECORDED = json.loads(Path(__file__).with_name("seeded_tokens.json").read_text())
filter_rows = jax.jit(filter_by_histograms)


def make_logits(name, rows, vocab=VOCAB):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(rows, vocab))
    logits = {
        "spread": 2.5 * normal,
        "cold": 300 * normal,
        "nearly flat": 1e-20 * normal,
        "tied": np.round(2 * normal),
        "all equal": 0 * normal,
        # These differ in their last bits only, so the last digit decides.
        "neighbours": np.where(np.arange(vocab) == 7, 0, -1 - rng.integers(2000, size=normal.shape) * 2.0**-23),
        "mostly banned": np.where(np.arange(vocab) % 100 == 0, normal, -np.inf),
    }[name].astype(np.float32)
    return logits - logits.max(axis=1, keepdims=True)


def kept_by_sorting(row, top_k, top_p):
    ranked = np.sort(row.astype(np.float64))[::-1]
    if top_k:
        ranked = ranked[ranked >= ranked[top_k - 1]]
    cutoff = ranked[-1]
    if top_p < 1:
        sums = np.cumsum(np.exp(ranked))
        cutoff = ranked[np.searchsorted(sums, float(top_p) * sums[-1])]
    return np.where(row >= cutoff, row, -np.inf)


@pytest.mark.parametrize("name", ["spread", "cold", "nearly flat", "tied", "all equal", "neighbours", "mostly banned"])
def test_histograms_keep_exactly_the_right_tokens(name):
    top_k, top_p = (grid.ravel() for grid in np.meshgrid([0, 1, 2, 50, 1777, VOCAB - 1], [1, 1e-45, 0.31, 0.9, 0.999]))
    top_k, top_p = top_k.astype(np.int32), top_p.astype(np.float32)
    logits = make_logits(name, len(top_k))
    expected = list(map(kept_by_sorting, logits, top_k, top_p))
    np.testing.assert_array_equal(filter_rows(logits, top_k, top_p), expected)


def test_a_row_of_nans_spoils_no_other():
    logits = make_logits("spread", 30)
    top_k, top_p = np.full(30, 50, np.int32), np.full(30, 0.9, np.float32)
    expected = list(map(kept_by_sorting, logits, top_k, top_p))
    logits[0] = np.nan
    np.testing.assert_array_equal(filter_rows(logits, top_k, top_p)[1:], expected[1:])


def test_a_long_tail_keeps_its_weight():
    """No token of the tail weighs a billionth of the first, but together they decide the cut."""
    logits = np.full((1, 200_000), -21, np.float32)
    logits[0, :2] = 0, -15
    top_k, top_p = np.zeros(1, np.int32), np.float32([0.9999])
    assert np.isfinite(kept_by_sorting(logits[0], 0, top_p[0])).all()
    assert np.isfinite(filter_rows(logits, top_k, top_p)).all()


@pytest.mark.parametrize(("vocab", "k"), [(VOCAB, 20), (VOCAB, 1), (20, 20), (1024, 300)])
def test_the_best_groups_hold_the_best_tokens(vocab, k):
    clustered = np.sort(make_logits("spread", 4, vocab))
    logits = np.concatenate([clustered, *(make_logits(name, 4, vocab) for name in ("spread", "tied", "mostly banned"))])
    scores = jax.jit(logprobs_by_groups, static_argnums=2)(logits, np.zeros(len(logits), np.int32), k)
    expected = np.argsort(-logits, kind="stable")[:, :k]
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    np.testing.assert_array_equal(scores.top_ids, expected)
    np.testing.assert_allclose(scores.top_logprobs, np.take_along_axis(logprobs, expected, axis=1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("vocab", [1001, pytest.param(128256, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["random", "filtered", "filtered by histograms"])
def test_seeded_tokens_stay_as_they_were_recorded(monkeypatch, vocab, way):
    if way == "filtered by histograms":
        monkeypatch.setattr(filters, "filter_by_bisection", filter_by_histograms)
    sampler = way.split()[0]
    assert seeded_draws.draw(vocab, filtered=sampler == "filtered") == RECORDED[f"{vocab} {sampler}"]
