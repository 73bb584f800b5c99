"""Checks the recurrent kernels against the recurrence in float64, and times them at published shapes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...attention import AttentionMetadata
from ...attention.paged.suite import HUGE_POOL
from ...attention.recurrent.backend import candidates
from ...attention.recurrent.config import RecurrentBackend, ScanShape
from ...attention.recurrent.recurrence import run_scan
from ...attention.recurrent.samples import (
    NO_REQUEST,
    ScanOutcome,
    ScanRequest,
    ScanSample,
    draw_tokens,
    scan_disagreement,
    scan_metadata,
    tolerance_for,
)
from ...attention.recurrent.trial import trial_samples
from ...attention.recurrent.work import ScanTokens
from .measuring import capability, compile_program, seconds_per_call
from .worker import CheckTask, Result, Timer, task

# Qwen3-Next's and Granite-4.0-H-Micro's.
PUBLISHED_SHAPES = {
    "gated delta": ScanShape(32, num_groups=16, key_dim=128, value_dim=128, has_delta_rule=True, dtype="bfloat16"),
    "Mamba-2": ScanShape(64, num_groups=1, key_dim=128, value_dim=64, has_delta_rule=False, dtype="bfloat16"),
}
TINY_SHAPE = ScanShape(4, num_groups=2, key_dim=40, value_dim=20, has_delta_rule=True, dtype="bfloat16")
_DECODES = ((32, 32), (256, 256), (1, 1), (8, 256))  # real requests, and their bucket's
_PREFILL_LEN = 8192
_LAYERS = 36  # so that even one request's states outgrow an H100's L2 cache
_MAX_STATES = 1024  # of all timed layers together, which is 2 GiB


def compare() -> Iterator[CheckTask]:
    elements = HUGE_POOL if capability() else 0
    for mixer, shape, backend in _scans():
        yield task(f"{mixer}, {backend.name}, past element {elements}", _compare, shape, backend, elements)


def time_scans() -> Iterator[CheckTask]:
    timed = [(mixer, shape, backend) for mixer, shape, backend in _scans() if backend.name != "xla"] or _scans()
    for num_real, num_reqs in _DECODES if capability() else [(1, 2)]:
        batch = f"decode of {num_real} in {num_reqs}"
        for mixer, shape, backend in timed:
            arguments = shape, backend, num_real, num_reqs, f"{mixer}, {batch}"
            yield task(f"{mixer}, {backend.name}, {batch}", _time_decode, *arguments)
    prompt_len = _PREFILL_LEN if capability() else 8
    for mixer, shape, backend in timed:
        if backend.name != "mosaic":  # its prefill is Triton's
            yield task(f"{mixer}, {backend.name}, prefill of {prompt_len}", _time_prefill, shape, backend, prompt_len)


def _scans() -> list[tuple[str, ScanShape, RecurrentBackend]]:
    shapes = PUBLISHED_SHAPES if capability() else {"gated delta": TINY_SHAPE}
    return [
        (mixer, shape, backend)
        for mixer, shape in shapes.items()
        for backend in candidates(shape, "auto" if capability() else "triton", capability())
    ]


def token_by_token(sample: ScanSample) -> ScanOutcome:
    """The recurrence in float64 NumPy. It shares no code with a backend."""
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


def _compare(shape: ScanShape, backend: RecurrentBackend, least_elements: int) -> Result:
    sample = trial_samples(shape)[0]
    found = sample.run(backend, least_elements)
    return {"error": scan_disagreement(found, token_by_token(sample), tolerance_for(shape, backend))}


def _time_decode(shape: ScanShape, backend: RecurrentBackend, num_real: int, num_reqs: int, case: str) -> Timer:
    """Times one layer. The bytes are the real requests' states, read once and written once."""
    requests = [ScanRequest(slot, num_tokens=1, num_computed=1, prompt_len=1) for slot in range(num_real)]
    measure = _layer_timer(shape, backend, requests + [NO_REQUEST] * (num_reqs - num_real), mixed=False)

    def timer() -> Result:
        seconds = measure()
        rate = 2 * num_real * 4 * math.prod(shape.state_shape) / seconds / 1e9
        return {"ms": 1e3 * seconds, "gb_per_s": rate, "case": case}

    return timer


def _time_prefill(shape: ScanShape, backend: RecurrentBackend, prompt_len: int) -> Timer:
    request = ScanRequest(slot=0, num_tokens=prompt_len, num_computed=0, prompt_len=prompt_len)
    measure = _layer_timer(shape, backend, [request], mixed=True)
    return lambda: {"ms": 1e3 * measure()}


def _layer_timer(
    shape: ScanShape, backend: RecurrentBackend, requests: Sequence[ScanRequest], mixed: bool
) -> Callable[[], float]:
    """Compiles, and returns a function that measures the seconds of one layer."""
    num_slots = 1 + max(request.slot for request in requests)
    num_layers = min(_LAYERS, _MAX_STATES // num_slots) if capability() else 1
    num_tokens = sum(max(1, request.num_tokens) for request in requests)
    metadata = scan_metadata(requests, num_slots, num_tokens, mixed)
    host_tokens = draw_tokens(shape, num_tokens, np.random.default_rng(0))

    def draw() -> tuple[ScanTokens, jax.Array, AttentionMetadata]:
        pool = jnp.zeros((num_layers * num_slots, *shape.state_shape), jnp.float32)
        return jax.device_put(host_tokens), pool, jax.device_put(metadata)

    program = jax.jit(functools.partial(_run_layers, shape, backend, num_layers), donate_argnums=1)
    compiled = compile_program(program, draw)

    def measure() -> float:
        tokens, pool, device_metadata = draw()

        def run_layers() -> jax.Array:
            nonlocal pool
            outputs, pool = compiled(tokens, pool, device_metadata)
            return outputs

        return seconds_per_call(run_layers) / num_layers

    return measure


def _run_layers(
    shape: ScanShape,
    backend: RecurrentBackend,
    num_layers: int,
    tokens: ScanTokens,
    pool: jax.Array,
    metadata: AttentionMetadata,
) -> tuple[jax.Array, jax.Array]:
    """Each layer's outputs are the next one's values."""
    for first_row in range(0, len(pool), len(pool) // num_layers):
        outputs, pool = run_scan(shape, backend, tokens, pool, metadata, first_row, max_prefills=1)
        tokens = tokens._replace(values=outputs)
    return tokens.values, pool
