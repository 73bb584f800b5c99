"""PyTorch's dense, FP8 and grouped products, on the layers of `check`'s parts "quantized" and "experts".

What lies between the products goes through `torch.compile`, as it would in an engine.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from . import Task
from .torch_timing import DEVICE, Program, seeded, timed

_FP8 = torch.float8_e4m3fn
_fused = functools.partial(torch.compile, dynamic=False, fullgraph=True)
# Every shape has a program of its own.
torch._dynamo.config.recompile_limit = 64


def time_layers(matrices: list[list[int]], num_layers: int, num_tokens: int, cases: dict[str, str]) -> Iterator[Task]:
    """Times a dense layer. `cases` names the work in "bfloat16" and in "fp8"."""
    build = functools.partial(_layers, matrices=matrices, num_tokens=num_tokens)
    yield timed("linear", cases["bfloat16"], functools.partial(build, _plain_products), num_layers)
    if DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        yield timed("scaled_mm", cases["fp8"], functools.partial(build, _fp8_products), num_layers)
    else:
        yield f"scaled_mm, {cases['fp8']}", lambda: {"skipped": "it needs a GPU with FP8 tensor cores"}


def time_experts(sizes: dict[str, int], cases: dict[str, int]) -> Iterator[Task]:
    """Times a layer of experts. `cases` has each batch's number of tokens, by its name."""
    for case, num_tokens in cases.items():
        yield timed("grouped_mm", case, functools.partial(_experts, num_tokens, **sizes), sizes["num_calls"])


def _layers(
    products: Callable[..., list[Any]], num_layers: int, *, matrices: list[list[int]], num_tokens: int
) -> Program:
    """Builds a program that returns the first layer's outputs."""
    stacks = [products(seed, num_layers, *matrix) for seed, matrix in enumerate(matrices, 1)]
    inputs = seeded(0, num_tokens, matrices[0][1])

    def program() -> torch.Tensor:
        outputs = [inputs]
        for layer in zip(*stacks, strict=True):
            hidden = outputs[-1]
            for multiply, (_, in_size) in zip(layer, matrices, strict=True):
                hidden = multiply(hidden[:, :in_size])
            outputs.append(hidden)
        return outputs[1]

    return program


def _plain_products(seed: int, num_layers: int, out_size: int, in_size: int) -> list[Any]:
    weights = [seeded(seed, out_size, in_size, scale=in_size**-0.5) for _ in range(num_layers)]
    return [functools.partial(functional.linear, weight=weight) for weight in weights]


def _fp8_products(seed: int, num_layers: int, out_size: int, in_size: int) -> list[Any]:
    """Multiplies in FP8, with a scale for each channel of the weights and for each token of the activations."""
    scales = torch.full((1, out_size), in_size**-0.5, device=DEVICE)
    by_row = functional.ScalingType.RowWise

    def multiply(weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        rounded, input_scales = _round_to_fp8(inputs)
        return functional.scaled_mm(rounded, weight.T, input_scales, by_row, scales, by_row, output_dtype=inputs.dtype)

    return [functools.partial(multiply, weight) for weight in seeded(seed, num_layers, out_size, in_size, dtype=_FP8)]


@_fused
def _round_to_fp8(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = inputs.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / torch.finfo(_FP8).max
    return (inputs / scales).to(_FP8), scales


def _experts(
    num_tokens: int,
    calls: int,
    *,
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    top_k: int,
    num_layers: int,
    num_calls: int,
) -> Program:
    """Builds a program that does all that follows the router, `calls` times, and returns the first call's outputs."""
    stack = min(num_layers, calls), num_experts
    ups = seeded(1, *stack, 2 * intermediate_size, hidden_size, scale=hidden_size**-0.5)
    downs = seeded(2, *stack, hidden_size, intermediate_size, scale=intermediate_size**-0.5)
    scores = np.random.default_rng(0).random((num_calls, num_tokens, num_experts))
    choices = torch.from_numpy(scores.argsort()[:calls, :, :top_k].astype(np.int32)).to(DEVICE)
    inputs = seeded(0, num_tokens, hidden_size)
    experts = torch.arange(num_experts, dtype=torch.int32, device=DEVICE)
    places = torch.arange(num_tokens * top_k, device=DEVICE)

    def program() -> torch.Tensor:
        hidden = inputs
        outputs = []
        for call, expert_ids in enumerate(choices):
            sorted_ids, order = expert_ids.flatten().sort()
            ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
            inner = _swiglu(functional.grouped_mm(hidden[order // top_k], ups[call % len(ups)].mT, offs=ends))
            rows = functional.grouped_mm(inner, downs[call % len(downs)].mT, offs=ends)
            outputs.append(_combine(rows, torch.empty_like(order).scatter_(0, order, places).view(-1, top_k)))
            hidden = hidden + outputs[-1]
        return outputs[0]

    return program


@_fused
def _swiglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=1)
    return functional.silu(gate) * up


@_fused
def _combine(rows: torch.Tensor, rows_of_tokens: torch.Tensor) -> torch.Tensor:
    """Sums each token's experts, which all have the same routing weight."""
    return rows[rows_of_tokens].float().mean(dim=1).to(rows.dtype)
