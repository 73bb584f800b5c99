"""Jobs for a value at each token of a prompt: its log-probability, or its hidden states."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...utils import checks
from ..inputs.input_processor import InputProcessor
from ..inputs.prompt_reader import TokenizedPrompt
from ..inputs.tokenization import Tokenization
from ..outputs.prompt_outputs import HiddenStates, LogprobArray
from ..records import PoolingValues
from ..request import requests_of
from .requests import PrefillJob


class HiddenShape(NamedTuple):
    """The hidden states that a model can return."""

    num_layers: int
    hidden_size: int
    gives_inner_layers: Callable[[], bool]  # False: it gives only the last. The first call may trace the model.


def logprobs_job(processor: InputProcessor, prompts: Any, loras: Any) -> PrefillJob[np.ndarray]:
    processor.check_generates()
    return values_job(processor, processor.reader.read_all(prompts, Tokenization()), LogprobArray, loras)


def hidden_states_job(
    processor: InputProcessor, shape: HiddenShape, prompts: Any, layers: Sequence[int], loras: Any
) -> PrefillJob[np.ndarray]:
    depth = shape.num_layers
    checks.instance("layers", layers, list | tuple | range, "a list of integers")
    wanted = tuple(checks.integer("each of layers", layer, -depth - 1, depth) % (depth + 1) for layer in layers)
    if not wanted:
        raise ValueError("layers must name at least one layer")
    if min(wanted) < depth and not shape.gives_inner_layers():
        raise ValueError(
            f"layers={checks.brief(layers)} is not supported: your own architecture gives only its last, -1, "
            "unless its forward calls run_layers and can be traced up to that call"
        )
    make_output = functools.partial(HiddenStates, layers=wanted, hidden_size=shape.hidden_size)
    return values_job(processor, processor.reader.read_all(prompts, Tokenization()), make_output, loras)


def values_job(
    processor: InputProcessor,
    prompts: Sequence[TokenizedPrompt],
    make_output: Callable[[int], LogprobArray | HiddenStates],  # from a prompt's length
    loras: Any,
) -> PrefillJob[np.ndarray]:
    # A model without a head has no token to end a request with, so a pooled result with no entries ends it.
    pooling = None if processor.generates else PoolingValues(dimensions=0, use_activation=False)
    groups = processor.make_prefill_only(prompts, [pooling] * len(prompts), loras)
    outputs = [make_output(len(prompt.token_ids)) for prompt in prompts]
    for request, output in zip(requests_of(groups), outputs, strict=True):
        request.prompt_output = output

    def values() -> list[np.ndarray]:
        for index, request in enumerate(requests_of(groups)):
            if request.pending_prompt_output is not None:
                raise RuntimeError(f"prompt {index} can't be read: {request.completion.error}")
        return [output.values for output in outputs]

    return PrefillJob(groups, values)
