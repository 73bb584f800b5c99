"""Checks and times jax-runner on one GPU, beside its peers, in three stages of under nine minutes each.

    python benchmarks/card.py --stage 1 --output results    # correctness
    python benchmarks/card.py --stage 2 --output results    # the 8B engine, and attention
    python benchmarks/card.py --stage 3 --output results    # experts, quantized products, tiles and samplers

It runs from a plain checkout, with no network and on random weights. On a CPU it runs the same code at tiny sizes.
docs/gpu.md describes the stages and the results.
"""

import argparse
import functools
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # this checkout, whether or not one is installed

from jax_runner.cli.check import failure_of, show_progress, time_limit, write_report
from jax_runner.cli.output import table
from jax_runner.diagnostics.check.jobs import CheckJob
from jax_runner.diagnostics.check.parts import jobs_of
from jax_runner.diagnostics.check.run import Report, run_jobs
from jax_runner.diagnostics.check.worker import Result

# The first stage runs the comparisons of its parts, and the others run the timings of theirs.
STAGES = {
    1: ["smoke", "backends", "pool", "experts", "recurrent", "quantized", "engine", "training"],
    2: ["card", "kernels", "engine", "flashinfer", "pytorch", "transformers", "vllm"],
    3: [
        "card",
        "experts",
        "recurrent",
        "quantized",
        "quantized-steps",
        "pytorch",
        "tiles",
        "samplers",
        "layers",
        "graphs",
        "collectives",
    ],
}
_SECONDS = 525
_SMOKE_SHARDS = 4


def stage_jobs(options: argparse.Namespace, scratch: Path, machine: Result) -> list[CheckJob]:
    from card_peers import Peers  # it imports JAX, which takes time that must count against the limit

    ours = [job for job in jobs_of(options.parts, machine) if job.is_required == (options.stage == 1)]
    peers = Peers(machine, options.torch_python, options.vllm_python, scratch)
    if options.stage == 1:
        count = _SMOKE_SHARDS if machine["platform"] == "gpu" else 1
        smoke = [CheckJob("smoke", "card_smoke:run_shard", (index, count), is_required=True) for index in range(count)]
        jobs = smoke + ours
    elif options.stage == 2:  # the builds of FlashInfer and of transformers take longest, so they start first
        ours = [job for job in ours if job.part != "engine" or job.is_exclusive]  # only the default engine
        jobs = peers.flashinfer() + peers.transformers() + ours + peers.sdpa() + peers.vllm()
    else:
        jobs = ours + peers.products()
    return [job for job in jobs if job.part in options.parts]


def summary(report: Report) -> str:
    """Returns tables of the figures that have a target or a peer, and a line for each failure and each skip."""
    results = [(part, result) for part, own in report["parts"].items() for result in own["results"]]
    targets = [
        [result["name"], figure, *(f"{result[name]:.4g}" for name in (figure, f"target_{figure}", "share_of_target"))]
        for _, result in results
        for figure in ("ms", "gb_per_s", "tflop_per_s")
        if f"target_{figure}" in result
    ]
    peers = [
        [result["name"], *(_figure(result.get(name)) for name in ("ms", "our_ms", "our_speed", "distance"))]
        for _, result in results
        if "peer" in result
    ]
    sections = [report["label"]]
    if targets:
        sections.append(table([["ours", "figure", "measured", "target", "share of target"], *targets]))
    if peers:
        sections.append(table([["peer", "its ms", "our ms", "our speed", "outputs' distance"], *peers]))
    notes = [
        f"skipped: {part}: {result['name']}: {result['skipped']}" for part, result in results if "skipped" in result
    ]
    failures = [f"FAILED: {part}: {one['name']}: {_gist(one['error'])}" for part, one in results if one.get("error")]
    counts = f"{len(results)} results: {len(failures)} failed, and {len(notes)} were skipped."
    return "\n\n".join([*sections, "\n".join([*notes, *failures, counts])])


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _gist(error: str) -> str:
    """Returns the start of an error, on one line. The report has all of it."""
    return " ".join(error.split())[:300]


def _python(text: str) -> str:
    if not shutil.which(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    return text


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", type=int, choices=STAGES, required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="for stage-N.json and stage-N.txt")
    parser.add_argument(
        "--parts", type=lambda text: text.split(","), metavar="NAME,...", help="some of the stage's (all)"
    )
    parser.add_argument(
        "--seconds", type=time_limit, default=_SECONDS, metavar="N", help="its whole limit (%(default)s)"
    )
    parser.add_argument(
        "--torch-python", type=_python, default=sys.executable, help="with PyTorch and FlashInfer (this)"
    )
    parser.add_argument("--vllm-python", type=_python, default=sys.executable, help="with vLLM (this one)")
    options = parser.parse_args()
    own = STAGES[options.stage]
    if unknown := set(options.parts or ()) - set(own):
        parser.error(f"{min(unknown)!r} is not a part of stage {options.stage}, which has {', '.join(own)}")
    options.parts = [part for part in own if part in (options.parts or own)]
    options.json = options.output / f"stage-{options.stage}.json"
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        options.json.write_text("{}\n")  # now, rather than after minutes of work
    except OSError as error:
        parser.error(f"--output {options.output} can't be written: {error.strerror}")
    return options


def main() -> str | None:
    """Returns what failed, which makes the exit status 1."""
    options = read_options()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        choose_jobs = functools.partial(stage_jobs, options, Path(scratch))
        report = run_jobs(choose_jobs, options.parts, functools.partial(show_progress, options.json), options.seconds)
    write_report(options.json, report)
    options.json.with_suffix(".txt").write_text(summary(report) + "\n")
    print(summary(report))
    return failure_of(report)


if __name__ == "__main__":
    sys.exit(main())
