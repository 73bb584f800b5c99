"""Complete prompts and print the results."""

import argparse
import sys

from ..engine.params import SamplingParams
from . import flags

_EXAMPLE_PROMPT = "The three primary colours are"
_MAX_TOKENS = 64
_MAX_INTERPRETED_TOKENS = 4  # each takes seconds
_RANDOMISING = {"temperature", "top_p", "top_k", "min_p", "seed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It is greedy unless one of --temperature, --top-p, --top-k, --min-p and --seed is given."
    parser.add_argument("prompts", nargs="*", metavar="prompt", help=f"default: {_EXAMPLE_PROMPT!r}")
    parser.add_argument("--prompt", action="append", default=[], help="one more prompt; may be repeated")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message")
    flags.add_flags(parser, "engine", flags.ENGINE)
    flags.add_flags(parser, "sampling", flags.SAMPLING)


def run(parsed: argparse.Namespace) -> None:
    sampling = flags.given(parsed, flags.SAMPLING)
    if not _RANDOMISING & vars(parsed).keys():
        sampling["temperature"] = 0
    params = SamplingParams(**sampling)  # before the slow part, so that a bad flag is reported at once

    from ..llm import LLM

    prompts = [*parsed.prompts, *parsed.prompt]
    with LLM(**flags.given(parsed, flags.ENGINE)) as llm:
        if "max_tokens" not in sampling:
            params.max_tokens = _MAX_INTERPRETED_TOKENS if llm._runner.plan.spec.groups.is_interpreted else _MAX_TOKENS
        if not prompts:
            prompts = [_EXAMPLE_PROMPT]
            print(f"No prompt was given, so continuing {_EXAMPLE_PROMPT!r}", file=sys.stderr)
        if parsed.chat:
            results = llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params)
        else:
            results = llm.generate(prompts, params)
    print(*(result.outputs[0].text for result in results), sep="\n\n")
