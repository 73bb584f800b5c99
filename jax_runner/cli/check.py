"""Test the kernels and the engine on this machine's GPU, and measure their speed."""

import argparse
import functools
import math
import sys
from pathlib import Path

from ..diagnostics.check.parts import ALL_PARTS, PARTS
from ..diagnostics.check.run import GPU_SECONDS, Report, run_check
from ..diagnostics.check.worker import Result
from .output import show, strict_json, writing_to


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes under 8 minutes and needs no network. On a CPU it runs the same code at tiny sizes."
    parser.add_argument("--output", type=Path, metavar="FILE", help="where to write the JSON (standard output)")
    parser.add_argument("--json", action="store_true", help="print the JSON even with --output")
    parts = f"of {', '.join(ALL_PARTS)} (all but {', '.join(name for name in ALL_PARTS if name not in PARTS)})"
    parser.add_argument("--parts", type=_parts, default=PARTS, metavar="NAME,...", help=parts)
    limit = f"the whole time limit ({GPU_SECONDS} on a GPU, and none on a CPU)"
    parser.add_argument("--seconds", type=time_limit, metavar="N", help=limit)


def run(parsed: argparse.Namespace) -> None:
    if parsed.output:
        with writing_to(f"--output {parsed.output}"):
            parsed.output.open("a").close()  # now, rather than after minutes of work
    parts = [part for part in ALL_PARTS if part in parsed.parts]
    report = run_check(parts, functools.partial(show_progress, parsed.output), parsed.seconds)
    if parsed.output:
        write_report(parsed.output, report)
    if parsed.json or not parsed.output:
        show(strict_json(report, indent=2))
    print(report["label"], file=sys.stderr)
    if failure := failure_of(report):
        raise ValueError(failure)


def time_limit(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def failure_of(report: Report) -> str | None:
    failed = [name for name, part in report["parts"].items() if not part["ok"]]
    return report.get("error") or (f"these parts failed: {', '.join(failed)}" if failed else None)


def write_report(output: Path, report: Report) -> None:
    with writing_to(f"--output {output}"):
        output.write_text(strict_json(report, indent=2) + "\n")


def show_progress(output: Path | None, part: str, result: Result, report: Report) -> None:
    """Prints a result, and writes the report so far. A pipe or a device gets only the last report."""
    if output and output.is_file():
        write_report(output, report)
    figures = [f"{name}={value:.4g}" for name, value in result.items() if isinstance(value, float)]
    figures += [f"{name}=unknown" for name, value in result.items() if value is None and name != "error"]
    outcome = f"FAILED: {result['error']}" if result.get("error") else " ".join(figures) or "ok"
    if "skipped" in result:
        outcome = f"skipped: {result['skipped']}"
    print(f"{part}: {result['name']}: {outcome}", file=sys.stderr)


def _parts(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(ALL_PARTS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(ALL_PARTS)}")
    return text.split(",")
