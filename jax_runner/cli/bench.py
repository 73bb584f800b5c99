"""Measure throughput, latency, padding, host time and memory on seeded workloads."""

import argparse
import dataclasses
import os
from typing import Any

from ..diagnostics.bench.workloads import WORKLOADS
from ..engine.params import SamplingParams
from . import flags
from .output import show, strict_json, table

_SIZES: flags.Flags = {
    "num_requests": ("how many requests", flags.INTEGER),
    "input_len": ("a prompt's tokens; the most, where lengths are mixed", flags.INTEGER),
    "output_len": ("an output's tokens; the most, where lengths are mixed", flags.INTEGER),
    "request_rate": ("requests a second, in place of all at once", flags.NUMBER),
}
_SAMPLING = {name: flags.SAMPLING[name] for name in ("temperature", "top_p", "top_k", "min_p")}
_ROWS = {
    "num_requests": ("Requests", "{:,}"),
    "num_input_tokens": ("Input tokens", "{:,}"),
    "num_cached_tokens": ("  from the prefix cache", "{:,}"),
    "num_output_tokens": ("Output tokens", "{:,}"),
    "seconds": ("Time, s", "{:.2f}"),
    "output_tokens_per_s": ("Output tokens a second", "{:,.0f}"),
    "total_tokens_per_s": ("All tokens a second", "{:,.0f}"),
    "first_token_ms_median": ("First token, median ms", "{:,.1f}"),
    "first_token_ms_p99": ("  p99", "{:,.1f}"),
    "inter_token_ms_median": ("Between tokens, median ms", "{:,.1f}"),
    "inter_token_ms_p99": ("  p99", "{:,.1f}"),
    "padding_share": ("Padding", "{:.1%}"),
    "prefill_padding_share": ("  in steps with prefill", "{:.1%}"),
    "acceptance": ("Drafts accepted", "{:.1%}"),
    "host_ms_per_step": ("Host time a step, ms", "{:.2f}"),
    "peak_host_bytes": ("Peak host memory so far, GB", "{:.2f}"),
    "peak_device_bytes": ("Peak GPU memory so far, GB", "{:.2f}"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each workload runs twice, and the first run, which compiles, is not counted. It is greedy by default."
    )
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="may be repeated (all)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags.add_flags(parser, "sizes, in place of the workloads' own", _SIZES)
    flags.add_flags(parser, "engine", flags.ENGINE)
    flags.add_flags(parser, "sampling", _SAMPLING)


def run(parsed: argparse.Namespace) -> None:
    sizes = flags.given(parsed, _SIZES)
    sampling = flags.given(parsed, _SAMPLING)
    sampling.setdefault("temperature", 1.0 if sampling else 0.0)
    workloads = {name: dataclasses.replace(WORKLOADS[name], **sizes) for name in parsed.workload or WORKLOADS}
    SamplingParams(**sampling)  # before the slow part, so that a bad flag is reported at once

    from ..diagnostics.bench.measure import measure
    from ..entrypoints.assembly import start_engine

    results = {}
    seed = getattr(parsed, "seed", 0)
    with start_engine(**flags.given(parsed, flags.ENGINE)) as engine:
        engine.input_processor.check_generates()
        if engine.model_config.is_encoder_decoder:
            raise ValueError("this model needs audio, and the workloads have only text")
        plan = engine.runner.plan
        device = engine.runner.placement.device
        for name, workload in workloads.items():
            if (needed := workload.input_len + workload.output_len) > plan.limits.max_model_len:
                raise ValueError(f"{name} needs {needed} tokens, and max_model_len is {plan.limits.max_model_len}")
        for name, workload in workloads.items():
            # The buckets of arrivals depend on timing, and beside a GPU's steps other programs would be compiling.
            if workload.request_rate or device.platform != "cpu":
                engine.warmup(progress=False)
            for round_index in range(2):
                engine.core.reset_prefix_cache()
                results[name] = measure(engine, workload.jobs(plan.config.vocab_size, seed, round_index), sampling)
    setting = {"model": parsed.model, "dtype": plan.config.dtype, "device": device.device_kind}
    setting |= {"backend": plan.spec.groups.backend, "cores": os.cpu_count(), "seed": seed, "sampling": sampling}
    if parsed.json:
        show(strict_json({**setting, "workloads": results}, indent=2))
    else:
        show("{model} in {dtype} on {device}, with {backend} attention and {sampling}\n".format(**setting))
        show(table([["", *results], *(_row(figure, results) for figure in _ROWS)]))


def _row(figure: str, results: dict[str, dict[str, Any]]) -> list[str]:
    label, form = _ROWS[figure]
    unit = 1e9 if figure.endswith("_bytes") else None
    values = [result[figure] for result in results.values()]
    return [label, *("-" if value is None else form.format(value / unit if unit else value) for value in values)]
