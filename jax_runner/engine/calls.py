"""Turns the engine's loop for one call. However the call ends, its requests are gone afterwards."""

from collections.abc import Generator, Sequence

from tqdm.auto import tqdm

from .core import EngineCore
from .outputs import RequestOutput
from .request import Request, RequestGroup, requests_of


def run(core: EngineCore, requests: Sequence[Request], label: str | None) -> None:
    """Until all are over, with a progress bar unless `label` is None."""
    unfinished, num_tokens = set(requests), 0
    try:
        core.add(requests)
        with tqdm(desc=label, total=len(requests), unit=" requests", miniters=0, disable=label is None) as bar:
            for awaited in requests:
                while not awaited.is_over:
                    extended = core.advance()
                    if label is not None:
                        ours = [request for request in extended if request in unfinished]
                        num_tokens += len(ours)
                        ended = {request for request in ours if request.is_over}
                        unfinished -= ended
                        bar.set_postfix_str(f"{num_tokens} tokens", refresh=False)
                        bar.update(len(ended))
            bar.update(len(unfinished))  # those that another thread's steps finished
    except BaseException:
        core.abort(requests)
        raise
    if any(request.is_aborted for request in requests):
        raise RuntimeError("this LLM was closed while it was generating")


def follow(core: EngineCore, groups: Sequence[RequestGroup], deltas: bool) -> Generator[RequestOutput, None, None]:
    """Yields what is new after each step, or else each whole result when it is finished."""
    inbox: dict[str, None] = {}
    unfinished = {group.id: group for group in groups}
    for request in requests_of(groups):
        request.inbox = inbox
    try:
        core.add(requests_of(groups))
        while unfinished:
            with core.lock:
                if not inbox:
                    core.advance()
                news = [unfinished[request_id] for request_id in inbox]
                inbox.clear()
                if any(request.is_aborted for request in requests_of(news)):
                    raise RuntimeError("this LLM was closed while it was generating")
                outputs = core.outputs([group for group in news if deltas or group.is_over], deltas)
            for output in outputs:
                if output.finished:
                    del unfinished[output.request_id]
                if output.outputs:
                    yield output
    finally:
        core.abort(requests_of(unfinished.values()))
