"""Measures what speculative decoding gains and loses at batch 1, beside the same engine without it, in turns.

    .venv/bin/python benchmarks/drafts.py [--drafts 3] [--dtype bfloat16]

Prompts come from the prefix cache, so the times are nearly all decoding.
"""

import argparse
import functools
from typing import Any

from engine_costs import MODEL, in_turns

from jax_runner import LLM, SamplingParams
from jax_runner.cli.output import table

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_TEXT = (
    "A lighthouse keeper wrote down the weather every morning: the wind, the clouds and the height of the waves. After "
    "forty years, his notebooks filled a whole room, and scientists came from the mainland to read them. They wanted "
    "to know whether the storms had changed, and they found that the winters had become shorter and wilder."
)
# A prompt, and a temperature.
CASES = {
    "repeats": (f"Original: {_TEXT}\nCopy: {_TEXT}\nCopy:", 0),
    "new text": ("Here is how a lighthouse works.", 0),
    "noise": ("Here is how a lighthouse works.", 100),
}


def compare(model: str, drafts: dict[str, Any], cases: list[str], dtype: str) -> list[list[str]]:
    options = {"dtype": dtype, "max_num_seqs": 1, "max_model_len": 256, "use_tqdm_on_load": False}
    rows = []
    with LLM(model, **options) as plain, LLM(model, speculative_config=drafts, **options) as drafting:
        for case in cases:
            prompt, temperature = CASES[case]
            before = drafting.stats()
            params = SamplingParams(temperature=temperature, seed=0, max_tokens=64, ignore_eos=True)
            engines = {"plain": plain, "drafting": drafting}
            calls = {
                name: functools.partial(llm.generate, prompt, params, use_tqdm=False) for name, llm in engines.items()
            }
            for call in calls.values():
                call()  # fills the prefix cache, after which other buckets are used
            without, with_drafts = in_turns(calls, 3).values()
            proposed = drafting.stats().num_draft_tokens - before.num_draft_tokens
            accepted = drafting.stats().num_accepted_tokens - before.num_accepted_tokens
            acceptance = f"{accepted / proposed:.0%}" if proposed else "none proposed"
            figures = f"{without:.2f}", f"{with_drafts:.2f}", f"{without / with_drafts:.2f}"
            rows.append([f"{drafts['method']}, {case}", acceptance, *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--method", choices=("ngram", "draft_model"), help="(both)")
    options = parser.parse_args()
    count = {"num_speculative_tokens": options.drafts}
    rows = []
    if options.method != "draft_model":
        rows += compare(MODEL, {"method": "ngram", **count}, list(CASES), options.dtype)
    if options.method != "ngram":
        rows += compare(LARGER, {"method": "draft_model", "model": MODEL, **count}, list(CASES)[:2], options.dtype)
    print(table([["", "accepted", "plain s", "drafting s", "speed"], *rows]))


if __name__ == "__main__":
    main()
