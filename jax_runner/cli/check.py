"""Test the kernels and the engine on this machine's GPU, and measure their speed."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..diagnostics.check import ALL_PARTS, PARTS, run_check
from .output import show, strict_json, writing_to


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes under 8 minutes and needs no network. On a CPU it runs the same code at tiny sizes."
    parser.add_argument("--output", type=Path, metavar="FILE", help="where to write the JSON (standard output)")
    parser.add_argument("--json", action="store_true", help="print the JSON even with --output")
    parts = f"of {', '.join(ALL_PARTS)} (all but {', '.join(name for name in ALL_PARTS if name not in PARTS)})"
    parser.add_argument("--parts", type=_parts, default=PARTS, metavar="NAME,...", help=parts)


def run(parsed: argparse.Namespace) -> None:
    if parsed.output:
        with writing_to(f"--output {parsed.output}"):
            parsed.output.open("a").close()  # now, rather than after minutes of work
    report = run_check(parsed.parts, _show_progress)
    text = strict_json(report, indent=2)
    if parsed.output:
        with writing_to(f"--output {parsed.output}"):
            parsed.output.write_text(text + "\n")
    if parsed.json or not parsed.output:
        show(text)
    print(report["label"], file=sys.stderr)
    if "error" in report:
        raise ValueError(report["error"])
    if failed := [name for name, part in report["parts"].items() if not part["ok"]]:
        raise ValueError(f"these parts failed: {', '.join(failed)}")


def _parts(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(ALL_PARTS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(ALL_PARTS)}")
    return text.split(",")


def _show_progress(part: str, result: dict[str, Any]) -> None:
    figures = [f"{name}={value:.4g}" for name, value in result.items() if isinstance(value, float)]
    figures += [f"{name}=unknown" for name, value in result.items() if value is None and name != "error"]
    outcome = f"FAILED: {result['error']}" if result.get("error") else " ".join(figures) or "ok"
    if "skipped" in result:
        outcome = f"skipped: {result['skipped']}"
    print(f"{part}: {result['name']}: {outcome}", file=sys.stderr)
