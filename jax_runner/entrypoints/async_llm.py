"""The `AsyncLLM` class."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Self

from ..config.engine_args import EngineArgs
from ..engine.background import PAUSE_MODES, BackgroundLoop
from ..engine.inputs.prompts import Prompt
from ..engine.inputs.workers import LARGE_INPUT_SIZE, InputWorkers, choose_lane
from ..engine.output_stream import EngineStoppedError, OutputStream
from ..engine.outputs.results import RequestOutput
from ..engine.params import LoRARequest, PoolingParams, SamplingParams
from ..engine.pooling.requests import pooled_outputs
from ..engine.pooling.results import Pooled
from ..engine.request import RequestGroup
from ..models import Model
from ..utils import checks
from .llm import LLM


@dataclasses.dataclass
class _Generation:
    engine_id: str  # a caller may use its own id again while the engine still has the last request of that id
    is_aborted: bool = False


class AsyncLLM:
    """An engine for coroutines. It takes `LLM`'s arguments, or a live `LLM`, whose steps it then shares."""

    def __init__(self, model: str | os.PathLike[str] | Model | LLM, **options: Any) -> None:
        if isinstance(model, LLM) and options:
            raise TypeError(f"{', '.join(options)} can't be given with an LLM that is already built")
        self.llm = model if isinstance(model, LLM) else LLM(model, **options)
        self._owns_llm = self.llm is not model
        self.engine = self.llm.engine
        if self.engine.runner.placement.has_peers:
            raise ValueError(
                "AsyncLLM and the server run on one host, and this engine spans several, "
                "whose processes would all have to get each request at the same step"
            )
        self.model_config = self.llm.model_config
        self.workers = InputWorkers()
        self.background = BackgroundLoop(self.engine.core)
        self._generations: dict[str, _Generation] = {}  # by the caller's id
        weakref.finalize(self, self.background.stop)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs of the kind that `sampling_params.output_kind` names. Closing it aborts the request."""
        checks.instance("sampling_params", sampling_params, SamplingParams, "a SamplingParams")
        has_grammar = sampling_params.structured_outputs is not None
        lane = choose_lane(_size(prompt), has_grammar=has_grammar, has_adapter=lora_request is not None)
        with self._tracking(request_id) as generation:
            process = functools.partial(
                self.engine.input_processor.process_one,
                generation.engine_id,
                prompt,
                sampling_params,
                lora_request,
                priority,
                tokenization_kwargs,
            )
            with self._submit(generation, await self.workers.run(lane, process)) as outputs:
                async for output in outputs:
                    output.request_id = request_id
                    if output.finished:  # a caller may stop reading here, and use the id again
                        del self._generations[request_id]
                    yield output

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Pooled, None]:
        """Yields `LLM.encode`'s one result. It raises `RuntimeError` if the request is aborted."""
        lane = choose_lane(_size(prompt), has_adapter=lora_request is not None)
        process = functools.partial(
            self.engine.pooling_processor.process,
            [prompt],
            pooling_params,
            lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
        )
        with self._tracking(request_id) as generation:
            [group] = await self.workers.run(lane, process)
            generation.engine_id = group.id
            with self._submit(generation, group) as outputs:
                async for _ in outputs:
                    pass
        [output] = pooled_outputs([group])
        output.request_id = request_id
        yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests, each with a last output whose `finish_reason` is "abort". Unknown ids are ignored."""
        checks.instance("request_id", request_id, Iterable, "a string or a list of strings")
        ids = [request_id] if isinstance(request_id, str) else request_id
        generations = list(filter(None, map(self._generations.get, ids)))
        for generation in generations:
            generation.is_aborted = True
        await asyncio.wrap_future(self.background.abort([generation.engine_id for generation in generations]))

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Holds new requests until the resume. Unfinished ones are aborted, waited for, or kept with their tokens."""
        checks.one_of("mode", mode, PAUSE_MODES)
        checks.flag("clear_cache", clear_cache)
        await asyncio.wrap_future(self.background.pause(mode))
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume_generation(self) -> None:
        await asyncio.wrap_future(self.background.resume())

    async def is_paused(self) -> bool:
        return self.background.pause_mode is not None

    async def update_weights(self, weights: Any) -> None:
        """Runs `LLM.update_weights` between two steps."""
        await self._between_steps(functools.partial(self.llm.update_weights, weights))

    async def reset_prefix_cache(self) -> bool:
        return await self._between_steps(self.llm.reset_prefix_cache)

    async def sleep(self, level: int = 1) -> None:
        """Runs `LLM.sleep` between two steps. Requests wait until `wake_up`."""
        await self._between_steps(functools.partial(self.llm.sleep, level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._between_steps(functools.partial(self.llm.wake_up, tags))

    async def is_sleeping(self) -> bool:
        return self.engine.core.is_asleep

    async def check_health(self) -> None:
        if not self.is_running:
            raise EngineStoppedError("the engine has been shut down or closed")

    @property
    def is_running(self) -> bool:
        return self.background.is_running

    def get_num_unfinished_requests(self) -> int:
        return self.background.num_requests

    def get_tokenizer(self) -> Any:
        return self.llm.get_tokenizer()

    def shutdown(self) -> None:
        """Stops the engine, and unfinished requests raise `RuntimeError`. An `LLM` that was given stays usable."""
        self.background.join()
        if self._owns_llm:
            self.llm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @contextlib.contextmanager
    def _tracking(self, request_id: str) -> Iterator[_Generation]:
        checks.instance("request_id", request_id, str, "a string")
        generation = _Generation(uuid.uuid4().hex)
        if self._generations.setdefault(request_id, generation) is not generation:
            raise ValueError(f"request_id={request_id!r} belongs to an unfinished request")
        try:
            yield generation
        finally:
            if self._generations.get(request_id) is generation:
                del self._generations[request_id]

    def _submit(self, generation: _Generation, group: RequestGroup) -> OutputStream:
        outputs = self.background.submit([group])
        if generation.is_aborted:
            self.background.abort([generation.engine_id])
        return outputs

    async def _between_steps[Result](self, function: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self.background.call(function))


def _size(prompt: Any) -> int:
    """Returns a prompt's size in characters or ids. Any media count as large."""
    if isinstance(prompt, Mapping) and prompt.keys() & {"multi_modal_data", "encoder_prompt"}:
        return LARGE_INPUT_SIZE + 1
    parts = prompt.values() if isinstance(prompt, Mapping) else [prompt]
    return sum(checks.length(part) for part in parts if isinstance(part, Sized) and getattr(part, "ndim", None) != 0)
