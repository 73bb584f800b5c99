"""The XLA backend's flat list of tiles, with the sums of a CPU and those of a GPU."""

import jax
import numpy as np
import pytest

from jax_runner.attention.paged.xla.decode_loop import add_by_mask, add_by_scatter


@pytest.mark.parametrize("add", [add_by_scatter, add_by_mask])
def test_each_request_gets_its_own_tiles_and_no_others_nan(add):
    rng = np.random.default_rng(0)
    totals, terms = rng.normal(size=(4, 2, 3, 5)).astype("f"), rng.normal(size=(7, 2, 3, 5)).astype("f")
    terms[[3, 6]] = np.nan
    owners = np.array([0, 0, 0, 1, 3, 3, 4])  # the last is out of range
    expected = [total + terms[owners == block].sum(axis=0) for block, total in enumerate(totals)]
    np.testing.assert_allclose(jax.jit(add)(totals, terms, owners), expected, rtol=0, atol=1e-6)
