"""Compares each operation's kernels with its reference, on the cases that a part names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ....attention.paged import selection as attention_selection
from ....attention.paged.backend import BACKENDS
from ....attention.paged.reference import dense_attention
from ....attention.paged.samples import disagreement
from ....attention.paged.suite import HUGE_POOL, Case
from ....attention.recurrent.backend import candidates
from ....attention.recurrent.config import ScanShape
from ....attention.recurrent.samples import ScanOutcome, ScanSample, scan_disagreement, tolerance_for
from ....attention.recurrent.trial import trial_samples
from ....models.matmul import selection as matmul_selection
from ....models.matmul.config import MatmulShape
from ....models.matmul.reference import verify
from ....models.matmul.samples import ExpertSample, LinearSample
from ..worker import CheckTask, Result, task
from .measuring import capability

# Of a log-probability, between two ways of rounding in bfloat16. Random weights spread them about 0.6 either way.
_LOGPROB_TOLERANCE = 0.15


class KernelComparison(NamedTuple):
    """How one operation's backends are compared with its reference."""

    supports: Callable[[str, Any], bool]  # takes a backend's name and a case
    find_error: Callable[[str, Any, int], str | None]  # also takes the offset at which the case's arrays start

    def tasks(
        self, backends: Sequence[str], cases: Mapping[str, Any], name: str = "{backend}, {case}", offset: int = 0
    ) -> Iterator[CheckTask]:
        """Yields a task for each case on each backend that supports it. `name` may also have "{offset}"."""
        for case_name, case in cases.items():
            for backend in backends:
                if self.supports(backend, case):
                    yield task(
                        name.format(backend=backend, case=case_name, offset=offset), self._run, backend, case, offset
                    )

    def _run(self, backend: str, case: Any, offset: int) -> Result:
        return {"error": self.find_error(backend, case, offset)}


def large_offset() -> int:
    """Returns an offset in elements that overflows a 32-bit index. A CPU takes a tiny one."""
    return HUGE_POOL if capability() else 1


def backends_or(on_cpu: str) -> Sequence[str]:
    """Returns every backend in order of preference, or on a CPU this one alone."""
    return BACKENDS if capability() else [on_cpu]


def judge_logprob_gap(gap: float) -> Result:
    return {"logprob_gap": gap} if gap < _LOGPROB_TOLERANCE else {"error": f"log-probabilities differ by {gap:.3g}"}


def _attention_error(backend: str, case: Case, offset: int) -> str | None:
    sample = case.sample()
    found = sample.run(case.config_for(backend, capability()), least_elements=offset)
    return disagreement(found, dense_attention(sample), case.config.dtype)


def matmul_backends(shape: MatmulShape) -> list[str]:
    """Returns the backends that support a product here. A CPU takes Triton's, which is the quicker to interpret."""
    return [name for name in backends_or("triton") if not matmul_selection.objection_to(shape, name, capability())]


def matmul_trial(shape: MatmulShape) -> Result:
    """Runs the trial of start-up. The warning of a failed one fails the part."""
    return {"backend": matmul_selection.select_matmul_backend(shape).name}


def _matmul_error(name: str, sample: ExpertSample | LinearSample, offset: int) -> str | None:
    backend = matmul_selection.untried_matmul_backend(sample.shape, name, capability())
    return verify(sample.run(backend, least_elements=offset), sample, backend)


def _scan_error(name: str, shape: ScanShape, offset: int) -> str | None:
    backend = candidates(shape, name, capability())[0]
    sample = trial_samples(shape)[0]
    return scan_disagreement(sample.run(backend, offset), token_by_token(sample), tolerance_for(shape, backend))


def token_by_token(sample: ScanSample) -> ScanOutcome:
    """Runs the recurrence in float64 NumPy, with no code of a backend's."""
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


ATTENTION = KernelComparison(
    lambda name, case: not attention_selection.objection_to(case.config, name, capability()), _attention_error
)
MATMUL = KernelComparison(
    lambda name, sample: not matmul_selection.objection_to(sample.shape, name, capability()), _matmul_error
)
SCAN = KernelComparison(lambda name, shape: candidates(shape, name, capability())[0].name == name, _scan_error)
