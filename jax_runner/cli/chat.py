"""Talk with a model. Its answers are shown as they come."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from ..engine.params import LoRARequest, SamplingParams
from . import flags
from .output import WriteError, show

if TYPE_CHECKING:
    from ..entrypoints.assembly import Engine

_MAX_TOKENS = 1024
_FLAGS = {name: flag for name, flag in flags.SAMPLING.items() if name not in ("n", "logprobs", "prompt_logprobs")}
_HELP = "Ctrl-C stops an answer, /reset forgets the conversation, and /quit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{_HELP} {flags.GREEDY_BY_DEFAULT}"
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    flags.add_lora(parser)
    flags.add_flags(parser, "engine", flags.ENGINE)
    flags.add_flags(parser, "sampling", _FLAGS)


def run(parsed: argparse.Namespace) -> None:
    params = flags.sampling_params(parsed, {}, _MAX_TOKENS)
    is_terminal = sys.stdin.isatty()

    from ..entrypoints.assembly import start_engine

    opening = [] if parsed.system is None else [{"role": "system", "content": parsed.system}]
    arguments, lora = flags.with_lora(parsed)
    with start_engine(**arguments) as engine:
        engine.input_processor.check_generates()
        if (tokenizer := engine.input_processor.tokenizer) is None:
            raise ValueError("this LLM was built without a tokenizer")
        if not tokenizer.chat_template:
            raise ValueError("this model has no chat template; use `jax-runner generate`")
        if is_terminal:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 - gives `input` editing and history
            print(_HELP, file=sys.stderr)
        conversation = opening
        with contextlib.suppress(EOFError):
            while (line := input("> " if is_terminal else "").strip().removeprefix("\ufeff")) not in ("/quit", "/exit"):
                if line == "/reset":
                    conversation = opening
                elif line:
                    asked = [*conversation, {"role": "user", "content": line}]
                    try:
                        answer = _answer(engine, asked, params, lora, is_terminal)
                        conversation = [*asked, {"role": "assistant", "content": answer}]
                    except ValueError as error:
                        if not is_terminal or isinstance(error, WriteError):
                            raise
                        print(f"{error}; /reset starts again", file=sys.stderr)


def _answer(
    engine: "Engine",
    conversation: list[dict[str, str]],
    params: SamplingParams,
    lora: LoRARequest | None,
    is_terminal: bool,
) -> str:
    from ..engine.client import stream
    from ..engine.inputs.chat import FOR_AN_ANSWER, chat_prompts
    from ..engine.params import RequestOutputKind

    name = "the conversation"
    answer = ""
    finish_reason = None
    stop_reason = None
    prompts = chat_prompts(engine.input_processor, conversation, FOR_AN_ANSWER, name)
    groups = engine.input_processor.process(prompts, params, lora, names=[name])
    deltas = stream(engine.core, groups, RequestOutputKind.DELTA)
    interrupts = [KeyboardInterrupt] if is_terminal else []
    with contextlib.suppress(*interrupts), contextlib.closing(deltas):
        for delta in deltas:
            [output] = delta.outputs
            answer += output.text
            finish_reason = output.finish_reason
            stop_reason = output.stop_reason
            show(output.text, end="")
    show("")
    if finish_reason == "error":
        raise ValueError(f"the answer ended in an error: {stop_reason}")
    if finish_reason == "length":
        print("The answer was cut off by --max-tokens or --max-model-len", file=sys.stderr)
    return answer
