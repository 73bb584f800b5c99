"""Runs one caller's requests in the engine's loop, for `generate`, `stream`, `llm_engine` and the command line.

Whoever needs a token steps the loop, for all callers. Each sees only the outputs of its own requests.
"""

from collections.abc import Generator, Iterable, Sequence
from typing import Self

from tqdm.auto import tqdm

from ..utils import interrupts
from .core import EngineCore
from .outputs.results import RequestOutput
from .params import RequestOutputKind
from .request import PendingOutputs, RequestGroup, requests_of


class EngineClient:
    """One caller's requests. Leaving its `with` block aborts those that are unfinished."""

    def __init__(self, core: EngineCore, output_kind: RequestOutputKind | None = None) -> None:
        self._core = core
        self._output_kind = output_kind  # None: each request's parameters name its kind
        self._groups: dict[str, RequestGroup] = {}  # until their last output has been taken
        self._pending_outputs: PendingOutputs = {}

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._groups)

    @property
    def has_pending_outputs(self) -> bool:
        return bool(self._pending_outputs)

    def check_unused(self, request_id: str) -> None:
        if request_id in self._groups:
            raise ValueError(f"request_id={request_id!r} belongs to an unfinished request")

    def add(self, groups: Sequence[RequestGroup]) -> None:
        """Adds all of the groups to the engine, or none."""
        with self._core.lock:
            for group in groups:
                self.check_unused(group.id)
            try:
                self.follow(groups)
                self._core.add(requests_of(groups))
            except BaseException:
                self.abort(group.id for group in groups)
                raise

    def follow(self, groups: Sequence[RequestGroup]) -> None:
        """Claims the groups' outputs, for a caller that gives their requests to the core later."""
        for group in groups:
            group.output_kind = self._output_kind or group.requests[0].params.output_kind
            for request in group.requests:
                request.pending_outputs = self._pending_outputs
                request.is_streamed = group.is_streamed
            self._groups[group.id] = group

    def next_outputs(self) -> list[RequestOutput]:
        """Runs a step, unless another caller's step has left outputs to take. There may be none yet."""
        with self._core.lock:
            if not self.has_pending_outputs:
                self._core.step()
            return self.take_outputs()

    def take_outputs(self) -> list[RequestOutput]:
        """Returns the outputs of the requests that have new tokens or have ended, in any caller's step."""
        with self._core.lock:
            groups = [self._groups[request_id] for request_id in self._pending_outputs if request_id in self._groups]
            if self._core.is_closed and any(request.is_aborted for request in requests_of(groups)):
                raise RuntimeError("this LLM was closed while it was generating")
            groups = [group for group in groups if group.is_streamed or group.is_finished]
            outputs = self._core.outputs(groups) if groups else []
            finished_ids = [output.request_id for output in outputs if output.finished]
            outputs = [output for output in outputs if output.outputs]
            # Last, so that after an interrupt before this, the next call has these outputs.
            self._pending_outputs.clear()
            for request_id in finished_ids:
                del self._groups[request_id]
            return outputs

    def abort(self, request_ids: Iterable[str]) -> None:
        """Drops requests, with no further output. Ids that are unknown or finished are ignored."""
        with self._core.lock, interrupts.held():
            known = [request_id for request_id in dict.fromkeys(request_ids) if request_id in self._groups]
            requests = requests_of(self._groups[request_id] for request_id in known)
            for request in requests:
                request.pending_outputs = None
            self._core.abort(requests)
            for request_id in known:
                self._pending_outputs.pop(request_id, None)
                del self._groups[request_id]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._groups:
            self.abort(list(self._groups))


def stream(
    core: EngineCore, groups: Sequence[RequestGroup], kind: RequestOutputKind
) -> Generator[RequestOutput, None, None]:
    """Yields outputs as they come. However it ends, its requests are gone afterwards."""
    with EngineClient(core, kind) as client:
        client.add(groups)
        while client.has_unfinished_requests:
            yield from client.next_outputs()


def generate(core: EngineCore, groups: Sequence[RequestGroup], label: str | None) -> list[RequestOutput]:
    """Returns the final outputs in the order of `groups`. It shows a progress bar, unless `label` is None."""
    requests = set(requests_of(groups))
    outputs: dict[str, RequestOutput] = {}
    num_tokens = 0
    with EngineClient(core, RequestOutputKind.FINAL_ONLY) as client:
        client.add(groups)
        with interrupts.held():  # tqdm would keep its own lock
            bar = tqdm(desc=label, total=len(requests), unit=" requests", miniters=0, disable=label is None)
        try:
            while client.has_unfinished_requests:
                with core.lock:
                    token_owners = [] if client.has_pending_outputs else core.step()
                    finished = client.take_outputs()
                outputs.update((output.request_id, output) for output in finished)
                if label is not None:
                    num_tokens += sum(request in requests for request in token_owners)
                    with interrupts.held():
                        bar.set_postfix_str(f"{num_tokens} tokens", refresh=False)
                        bar.update(sum(len(output.outputs) for output in finished))
        finally:
            with interrupts.held():
                bar.close()
    return [outputs[group.id] for group in groups]
