"""Runs a job's prompts through a bounded window, so that memory doesn't grow with their number."""

import argparse
import contextlib
import dataclasses
import functools
import random
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..engine.client import EngineClient
from ..engine.outputs.results import CompletionOutput, RequestOutput
from ..engine.params import LoRARequest, RequestOutputKind
from ..engine.request import RequestGroup, requests_of
from ..server.protocol.call import ApiCall
from ..server.protocol.wire import ApiError
from . import flags
from .openai_batch import ApiReader, ApiResponse, api_refusal, api_response, check_request
from .prompt_files import Entry

if TYPE_CHECKING:
    from ..entrypoints.assembly import Engine

MAX_TOKENS = 64
_MAX_INTERPRETED_TOKENS = 4  # each takes seconds

_TRIAL_ENTRIES = 2000  # this many are tokenized before any work, up to _TRIAL_CHARS
_TRIAL_CHARS = 2**20
_WINDOW_STEPS = 2  # the window holds this many steps' worth of requests, so that a free slot is never idle
_WINDOW_CHARS = 2**24
_REFILL_CHARS = 2**18  # tokenized between two steps; more than a step can compute
_MAX_REMEMBERED_CHARS = 2**20

type EntryResult = RequestOutput | ApiResponse


class SeededEntry(NamedTuple):
    entry: Entry
    seed: int | None  # None if the entry has its own


class JobSurvey(NamedTuple):
    num_entries: int
    last_line: int
    trial: list[Entry]  # tokenized before any work: the first entries, and the longest, the likeliest not to fit


def survey(entries: Iterable[Entry], parsed: argparse.Namespace) -> JobSurvey:
    """Counts the entries, and makes every check that needs no model. There must be at least one entry."""
    check_settings = _SettingsChecker(parsed)
    trial: list[Entry] = []
    longest: list[Entry] = []
    num_entries = 0
    num_chars = 0
    for entry in entries:
        if entry.sampling:
            check_settings(entry)
        if entry.request is not None:
            with _naming_errors(entry.name):
                check_request(entry.request)
        if num_entries < _TRIAL_ENTRIES and num_chars < _TRIAL_CHARS:
            trial.append(entry)
            num_chars += entry.size
        elif not longest or entry.size > longest[0].size:
            longest = [entry]
        num_entries += 1
    return JobSurvey(num_entries, entry.line, trial + longest)


class _SettingsChecker:
    """Checks entries' settings, and remembers those that passed, since a check costs ten times what reading does."""

    def __init__(self, parsed: argparse.Namespace) -> None:
        self._parsed = parsed
        self._passed: set[str] = set()
        self._num_chars = 0

    def __call__(self, entry: Entry) -> None:
        seed = entry.sampling.get("seed")
        is_plain_seed = type(seed) is int and 0 <= seed < 2**63
        key = repr(entry.sampling | {"seed": 0} if is_plain_seed else entry.sampling)
        if key in self._passed:
            return
        with _naming_errors(entry.name):
            flags.sampling_params(self._parsed, entry.sampling, MAX_TOKENS)
        if self._num_chars < _MAX_REMEMBERED_CHARS:
            self._passed.add(key)
            self._num_chars += len(key)


def with_seeds(entries: Iterable[Entry], seed: int) -> Iterator[SeededEntry]:
    """Gives each entry the seed that `LLM(seed=seed).generate` would draw, whichever entries are skipped later."""
    seeds = random.Random(seed)
    for entry in entries:
        has_none = entry.sampling.get("seed", -1) == -1
        yield SeededEntry(entry, seeds.getrandbits(64) if has_none else None)


@dataclasses.dataclass
class _RunningEntry:
    entry: Entry
    groups: list[RequestGroup]  # a request's body may have several prompts
    call: ApiCall | None = None  # None unless the entry is a line of an OpenAI batch file
    outputs: list[RequestOutput] = dataclasses.field(default_factory=list)

    @property
    def num_requests(self) -> int:
        return sum(len(group.requests) for group in self.groups)

    def result(self) -> EntryResult:
        return self.outputs[0] if self.call is None else api_response(self.call, self.outputs)


class BatchRunner:
    def __init__(self, engine: "Engine", parsed: argparse.Namespace, lora: LoRARequest | None) -> None:
        self._engine = engine
        self._parsed = parsed
        is_interpreted = engine.runner.plan.spec.groups.is_interpreted
        self._max_tokens = _MAX_INTERPRETED_TOKENS if is_interpreted else MAX_TOKENS
        if engine.model_config.runner_type == "pooling":
            [probe] = engine.pooling_processor.process([[0]], None, lora)
        else:
            plain = flags.sampling_params(parsed, {}, self._max_tokens)
            [probe] = engine.input_processor.process([[0]], plain, lora)  # so that no line is blamed for a flag
        self._adapter = probe.requests[0].adapter  # read once, since a trainer may replace it during the job
        limits = engine.runner.limits
        self._max_requests = _WINDOW_STEPS * limits.max_num_seqs * limits.num_replicas

    def check(self, entries: Iterable[Entry]) -> None:
        """Raises for the first entry that the engine would refuse."""
        for entry in entries:
            self._prepare(entry, None)

    def run(self, entries: Iterable[SeededEntry]) -> Generator[tuple[Entry, EntryResult], None, None]:
        """Yields results as they finish. An entry that the engine refuses gets a result that ends in an error."""
        waiting = iter(entries)
        is_exhausted = False
        window: dict[str, _RunningEntry] = {}  # by the id of each of its groups
        num_requests = 0
        num_chars = 0
        with EngineClient(self._engine.core, RequestOutputKind.FINAL_ONLY) as client:
            while window or not is_exhausted:
                groups = []
                max_chars = min(num_chars + _REFILL_CHARS, _WINDOW_CHARS)
                while not is_exhausted and num_requests < self._max_requests and num_chars < max_chars:
                    if (seeded := next(waiting, None)) is None:
                        is_exhausted = True
                        break
                    try:
                        running = self._prepare(*seeded)
                    except ValueError as error:
                        yield seeded.entry, _refusal(seeded.entry, error)
                        continue
                    groups += running.groups
                    window.update((group.id, running) for group in running.groups)
                    num_requests += running.num_requests
                    num_chars += seeded.entry.size
                if groups:
                    client.add(groups)
                for output in client.next_outputs() if window else ():
                    running = window.pop(output.request_id)
                    running.outputs.append(output)
                    if len(running.outputs) == len(running.groups):
                        num_requests -= running.num_requests
                        num_chars -= running.entry.size
                        yield running.entry, running.result()

    @functools.cached_property
    def _api_reader(self) -> ApiReader:
        return ApiReader(self._engine, self._parsed)

    def _prepare(self, entry: Entry, seed: int | None) -> _RunningEntry:
        with _naming_errors(entry.name):
            if entry.request is None:
                running = _RunningEntry(entry, self._make_groups(entry, seed))
            else:
                call = self._api_reader.read(entry.request, seed)
                running = _RunningEntry(entry, call.groups, call)
        for request in requests_of(running.groups):
            request.adapter = self._adapter
        return running

    def _make_groups(self, entry: Entry, seed: int | None) -> list[RequestGroup]:
        params = flags.sampling_params(self._parsed, entry.sampling, self._max_tokens)
        if seed is not None:
            params = dataclasses.replace(params, seed=seed)
        return self._engine.input_processor.process([self._prompt(entry)], params, names=[entry.name])

    def _prompt(self, entry: Entry) -> Any:
        from ..engine.inputs.chat import FOR_AN_ANSWER, chat_prompts

        messages = messages_of(entry, self._parsed.chat)
        if messages is None:
            return entry.prompt
        options = FOR_AN_ANSWER | {"tools": entry.extras.get("tools")}
        return chat_prompts(self._engine.input_processor, [messages], options, entry.name)[0]


def messages_of(entry: Entry, as_chat: bool) -> Any:
    """Returns the entry's conversation, or None if its prompt goes through no chat template."""
    if as_chat and entry.prompt is not None and entry.prompt.keys() == {"prompt"}:
        return [{"role": "user", "content": entry.prompt["prompt"]}]
    return entry.messages


def failure_of(result: EntryResult) -> str | None:
    if isinstance(result, ApiResponse):
        return result.error
    return next((str(output.stop_reason) for output in result.outputs if output.finish_reason == "error"), None)


def _refusal(entry: Entry, error: ValueError) -> EntryResult:
    if entry.request is not None:
        return api_refusal(error.__cause__ if isinstance(error.__cause__, ApiError) else error)
    output = CompletionOutput(
        index=0,
        text="",
        token_ids=[],
        cumulative_logprob=None,
        logprobs=None,
        finish_reason="error",
        stop_reason=str(error),
    )
    return RequestOutput(
        request_id=entry.name,
        prompt=(entry.prompt or {}).get("prompt"),
        prompt_token_ids=[],
        prompt_logprobs=None,
        outputs=[output],
        finished=True,
        num_cached_tokens=0,
    )


@contextlib.contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Raises bad input's errors again as a ValueError that names the entry."""
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(str(error) if name in str(error) else f"{name}: {error}") from error
