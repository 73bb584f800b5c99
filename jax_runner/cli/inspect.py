"""Compile a model for a GPU that you don't have, and see how it would fit."""

import argparse
import re
from typing import Any

from tqdm.auto import tqdm

from ..diagnostics.inspect.cards import CARDS, COMPILING_ONLY
from ..utils.isolation import isolated
from . import flags
from .output import show, strict_json, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs the model's config.json and JAX's CUDA plugin, but no weights and no GPU."
    parser.add_argument("--gpu", required=True, choices=CARDS)
    parser.add_argument("--buckets", type=_buckets, metavar="KIND:N,...", help="such as decode:32,mixed:2048 (all)")
    parser.add_argument("--no-samplers", action="store_true", help="leave out the sampling and logprob programs")
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags.add_flags(parser, "engine", flags.COMPILED)


def run(parsed: argparse.Namespace) -> None:
    arguments = parsed.gpu, flags.given(parsed, flags.COMPILED), parsed.buckets, not parsed.no_samplers
    results = isolated("jax_runner.diagnostics.inspect.inspection:inspect", *arguments, variables=COMPILING_ONLY)
    report = next(results)
    num_buckets = report.pop("num_buckets")
    total = num_buckets + report.pop("num_samplers")
    programs = list(tqdm(results, "Compiling", total, unit=" programs", disable=None))
    report["buckets"] = programs[:num_buckets]
    report["samplers"] = programs[num_buckets:]
    show(strict_json(report, indent=2) if parsed.json else _as_text(report))


def _buckets(text: str) -> list[tuple[str, int]]:
    found = [re.fullmatch(r"\s*(decode|mixed|encoder):([1-9]\d*)\s*", part) for part in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not like decode:32,mixed:2048")
    return [(match[1], int(match[2])) for match in found if match]


def _as_text(report: dict[str, Any]) -> str:
    gib = {name.removesuffix("_bytes"): f"{size / 2**30:,.1f}" for name, size in report.items() if "_bytes" in name}
    holds = []
    costs = []
    if per_token := report["decode_floor_ms_per_1000_cached_tokens"]:
        holds.append(f"cache for {report['cache_tokens']:,} tokens")
        costs.append(f"{per_token:.3f} ms more per 1,000 cached tokens that it sees")
    if per_request := report["decode_floor_ms_per_request"]:
        holds.append(f"recurrent state for {report['max_num_seqs']} requests")
        costs.append(f"{per_request:.3f} ms more per request for its state")
    if num_snapshots := report.get("num_snapshots"):
        holds.append(f"{num_snapshots:,} snapshots of it")
    fitted = filter(None, [", ".join(holds), f"max_model_len={report['max_model_len']}"])
    verdict = f"It fits, with {' and '.join(fitted)}."
    bandwidth_bound = (
        f"A decode step takes at least {report['decode_floor_ms']:.2f} ms to read the weights, and "
        f"{' and '.join(costs)}."
    )
    columns = ["bucket", "attn", "reqs", "compile s", "temp MiB", "largest copy MiB"]
    columns += ["launches", "a layer", "graphs", "registers", "spilled"]
    rows = [
        (
            f"{bucket['kind']}:{bucket['num_input_tokens']}",
            bucket["num_attn_tokens"],
            bucket["num_reqs"],
            f"{bucket['compile_seconds']:.1f}",
            f"{bucket['temp_bytes'] / 2**20:,.1f}",
            f"{bucket['largest_copy_bytes'] / 2**20:,.1f}",
            *(bucket[name] for name in ("launches", "launches_per_layer", "command_buffers", "registers")),
            f"{bucket['spill_bytes']} B",
        )
        for bucket in report["buckets"]
    ]
    return "\n".join(
        [
            f"{report['model']} in {report['dtype']} on {report['num_gpus']} x {report['card']}, "
            f"attention backend {report['backend']}",
            *([_quantization(report)] if report["quantization"] or report["kv_cache_dtype"] == "fp8" else []),
            verdict if report["fits"] else f"It does not fit: {report['objection']}.",
            f"Of a GPU's {gib['memory']} GiB, weights take {gib['weight']}, state and work space {gib['working']}, "
            f"and the cache {gib['cache']}.",
            *([bandwidth_bound] if report.get("generates", True) else []),
            "",
            table([columns, *rows]),
            *(_collectives(bucket) for bucket in report["buckets"] if bucket["collectives"]),
            *(["", _samplers(report["samplers"])] if report["samplers"] else []),
            "",
            "Compiled, not run. Graphs are XLA's command buffers, which run as CUDA graphs.",
        ]
    )


def _quantization(report: dict[str, Any]) -> str:
    weights = f"Its weights are {report['dtype']}"
    if schemes := report["quantization"]:
        weights = f"Its quantized weights are {'; '.join(schemes)} (backend {report['matmul_backend']})"
    return f"{weights}, and its cache is {report['kv_cache_dtype']}."


def _samplers(samplers: list[dict[str, Any]]) -> str:
    columns = "sampler", "rows", "temp MiB", "launches", "outside graphs", "sorts vocabulary"
    rows = [
        (
            sampler["name"],
            sampler["rows"],
            f"{sampler['temp_bytes'] / 2**20:,.1f}",
            sampler["executed_launches"],
            sampler["launches_outside_command_buffers"],
            "yes" if sampler["sorts_vocabulary"] else "no",
        )
        for sampler in samplers
    ]
    return table([columns, *rows])


def _collectives(bucket: dict[str, Any]) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in bucket["collectives"].items())
    largest = bucket["largest_collective_bytes"] / 2**20
    return f"{bucket['kind']}:{bucket['num_input_tokens']} has {counts}; the largest moves {largest:,.2f} MiB"
