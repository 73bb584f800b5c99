"""Hands outputs from the thread that steps the engine to a coroutine."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from .outputs.results import CompletionOutput, RequestOutput
from .params import RequestOutputKind
from .request import RequestGroup


class EngineStoppedError(RuntimeError):
    """The engine was shut down or closed, and takes no more requests."""


class StepFailedError(RuntimeError):
    """A step that held this request raised an exception. The engine goes on."""


class OutputStream:
    """The outputs of some requests, as an async iterator. Leaving its `with` block aborts the unfinished ones.

    The engine never waits for its reader: a request's outputs that are not yet read are joined into one.
    """

    def __init__(self, groups: Sequence[RequestGroup], drop: Callable[[list[str]], None]) -> None:
        self.event_loop = asyncio.get_running_loop()
        self._drop = drop
        self._unfinished = {group.id: group for group in groups}
        self._unread: dict[str, RequestOutput] = {}
        self._error: Exception | None = None
        self._has_changed = asyncio.Event()

    def put(self, output: RequestOutput | Exception) -> None:
        """Delivers an output or an error. Only the event loop's thread may call it."""
        if isinstance(output, Exception):
            self._error = output
        elif (group := self._unfinished.get(output.request_id)) is not None:
            earlier = self._unread.get(output.request_id)
            if earlier is not None and group.output_kind is RequestOutputKind.DELTA:
                output = _joined(earlier, output)
            self._unread[output.request_id] = output
            if output.finished:
                del self._unfinished[output.request_id]
        self._has_changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while not self._unread:
            if self._error is not None:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._has_changed.clear()
            await self._has_changed.wait()
        return self._unread.pop(next(iter(self._unread)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unfinished:
            self._drop(list(self._unfinished))
            self._unfinished = {}


def _joined(earlier: RequestOutput, later: RequestOutput) -> RequestOutput:
    completions = {completion.index: completion for completion in earlier.outputs}
    for completion in later.outputs:
        start = completions.get(completion.index)
        completions[completion.index] = completion if start is None else _extended(start, completion)
    outputs = [completions[index] for index in sorted(completions)]
    return dataclasses.replace(later, outputs=outputs, prompt_logprobs=earlier.prompt_logprobs)


def _extended(start: CompletionOutput, rest: CompletionOutput) -> CompletionOutput:
    """Appends `rest` to `start` in place, which is safe since no reader has seen `start`."""
    start.text += rest.text
    start.token_ids += rest.token_ids
    if start.logprobs is not None and rest.logprobs is not None:
        start.logprobs += rest.logprobs
    if start.routed_experts is not None and rest.routed_experts is not None:
        start.routed_experts = np.concatenate([start.routed_experts, rest.routed_experts])
    start.cumulative_logprob = rest.cumulative_logprob
    start.finish_reason = rest.finish_reason
    start.stop_reason = rest.stop_reason
    return start
