"""Complete prompts and print the results."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator

from tqdm.auto import tqdm

from ..engine.outputs.results import RequestOutput
from . import flags
from .batch import MAX_TOKENS, BatchRunner, EntryResult, JobSurvey, failure_of, survey, with_seeds
from .output import show
from .prompt_files import FORMATS, Entry, open_source, read_entries, text_entry
from .result_files import JobProgress, ResultFormat, open_results

_EXAMPLE_PROMPT = "The three primary colours are"
_MAX_NAMED_FAILURES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = flags.GREEDY_BY_DEFAULT
    parser.add_argument("prompts", nargs="*", metavar="prompt", help=f"default: {_EXAMPLE_PROMPT!r}")
    parser.add_argument("--prompt", action="append", default=[], help="one more prompt; may be repeated")
    parser.add_argument("--chat", action="store_true", help="send each text as a user's message")
    flags.add_lora(parser)
    files = parser.add_argument_group("files", "Each result is written as a line of JSON as soon as it is finished.")
    files.add_argument("--input", metavar="FILE", help="a file of prompts or conversations; - is standard input")
    files.add_argument(
        "--input-format",
        choices=FORMATS,
        help="csv takes tabs too, and tsv has no quoting (by its name and first lines)",
    )
    files.add_argument("--output", metavar="FILE", help="a new file for the results (standard output)")
    files.add_argument("--resume", action="store_true", help="go on with an --output file that was cut short")
    files.add_argument(
        "--served-model-name",
        action="append",
        metavar="NAME",
        help="what the lines of an OpenAI batch file call the model; may be repeated",
    )
    flags.add_flags(parser, "engine", flags.ENGINE)
    flags.add_flags(parser, "sampling", flags.SAMPLING)


def run(parsed: argparse.Namespace) -> None:
    # All that can be checked comes before the slow part.
    flags.sampling_params(parsed, {}, MAX_TOKENS)
    if parsed.resume and parsed.output is None:
        raise ValueError("--resume needs --output, the file to go on with")
    with contextlib.ExitStack() as stack:
        read = stack.enter_context(_open_entries(parsed))
        job = survey(read(), parsed)
        form = ResultFormat(parsed)
        progress = JobProgress(with_seeds(read(), getattr(parsed, "seed", 0)))
        write: Callable[[str], None] = show
        if parsed.output is not None:
            file = stack.enter_context(open_results(parsed.output))
            write = file.write
            if parsed.resume:
                progress = file.resume(progress.remaining, job.last_line, form)
            else:
                file.check_empty()
            stack.push(_suggest_resuming)
        failures = _Failures(progress.num_failed)
        is_plain_text = parsed.input is None and parsed.output is None
        generating = _generate(parsed, job, progress, None if is_plain_text else form)
        results = failures.watch(stack.enter_context(contextlib.closing(generating)))
        if is_plain_text:
            in_order = sorted(results, key=lambda pair: pair[0].line)
            outputs = (
                output for _, result in in_order if isinstance(result, RequestOutput) for output in result.outputs
            )
            show("\n\n".join(output.text for output in outputs))
        else:
            for entry, result in results:
                with tqdm.external_write_mode() if parsed.output is None else contextlib.nullcontext():
                    write(form.line(entry, result))
    if failures.count:
        ending = 'finish_reason="error"' if job.trial[0].request is None else "an error"
        raise ValueError(f"{failures.count:,} of {job.num_entries:,} prompts ended with {ending}")


@contextlib.contextmanager
def _open_entries(parsed: argparse.Namespace) -> Iterator[Callable[[], Iterable[Entry]]]:
    """Yields a function that reads the job's entries from the start."""
    texts = [*parsed.prompts, *parsed.prompt]
    if parsed.input is None:
        entries = [text_entry(index + 1, f"prompt {index}", text) for index, text in enumerate(texts)]
        yield lambda: entries or [text_entry(1, "prompt 0", _EXAMPLE_PROMPT)]
    elif texts:
        raise ValueError("give prompts or --input, not both")
    else:
        with open_source(parsed.input) as source:
            yield functools.partial(read_entries, source, parsed.input_format)


def _generate(
    parsed: argparse.Namespace, job: JobSurvey, progress: JobProgress, form: ResultFormat | None
) -> Generator[tuple[Entry, EntryResult], None, None]:
    if progress.num_done == job.num_entries:
        print(f"All {job.num_entries:,} prompts have their results already", file=sys.stderr)
        return

    from ..entrypoints.assembly import start_engine

    arguments, lora = flags.with_lora(parsed)
    with start_engine(**arguments) as engine:
        runner = BatchRunner(engine, parsed, lora)
        if form is not None:
            form.model_digest()  # now, since a trainer may replace the files during the job
        runner.check(job.trial)
        if parsed.input is None and not parsed.prompts and not parsed.prompt:
            print(f"No prompt was given, so continuing {_EXAMPLE_PROMPT!r}", file=sys.stderr)
        with (
            tqdm(desc="Generating", total=job.num_entries, initial=progress.num_done, unit=" prompts") as bar,
            contextlib.closing(runner.run(progress.remaining)) as results,
        ):
            for pair in results:
                yield pair
                bar.update()


def _suggest_resuming(kind: type[BaseException] | None, *details: object) -> None:
    if kind is KeyboardInterrupt:
        print("Interrupted; the same command with --resume goes on from here", file=sys.stderr)


class _Failures:
    """Counts the prompts that end in an error, and names the first few as they do."""

    def __init__(self, num_earlier: int) -> None:
        self.count = num_earlier
        self._num_named = 0

    def watch(self, results: Iterable[tuple[Entry, EntryResult]]) -> Iterator[tuple[Entry, EntryResult]]:
        for entry, result in results:
            if (reason := failure_of(result)) is not None:
                self.count += 1
                self._name(entry, " ".join(reason.split()))
            yield entry, result

    def _name(self, entry: Entry, reason: str) -> None:
        if self._num_named < _MAX_NAMED_FAILURES:
            self._num_named += 1
            message = reason if entry.name in reason else f"{entry.name}: {reason}"
            tqdm.write(f"jax-runner: failed: {message}", sys.stderr)
