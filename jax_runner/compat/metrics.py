"""`LLM.get_metrics`: the engine's statistics under vLLM's names."""

import dataclasses
from collections.abc import Mapping

from ..engine.stats import EngineLoad


@dataclasses.dataclass
class MetricReading:
    name: str
    labels: dict[str, str]


@dataclasses.dataclass
class CounterReading(MetricReading):
    value: int


@dataclasses.dataclass
class GaugeReading(MetricReading):
    value: float


@dataclasses.dataclass
class VectorReading(MetricReading):
    values: list[int]


class HistogramReading(MetricReading):
    """A class that scripts test for. No metric has it, and timings are in `RequestOutput.metrics`."""


def read_metrics(
    load: EngineLoad, draft_outcomes: Mapping[int, int], max_drafts: int, model_name: str
) -> list[MetricReading]:
    stats = load.stats
    gauges = {
        "num_requests_running": load.num_running,
        "num_requests_waiting": load.num_waiting,
        "kv_cache_usage_perc": 1 - stats.num_free_blocks / stats.num_blocks if stats.num_blocks else 0.0,
    }
    counters = {
        "num_preemptions": stats.num_preemptions,
        "prefix_cache_hits": stats.num_cached_tokens,
        "spec_decode_num_drafts": sum(draft_outcomes.values()),
        "spec_decode_num_draft_tokens": stats.num_draft_tokens,
        "spec_decode_num_accepted_tokens": stats.num_accepted_tokens,
    }
    by_position = [
        sum(count for num_accepted, count in draft_outcomes.items() if num_accepted > position)
        for position in range(max_drafts)
    ]
    labels = {"model_name": model_name}
    return [
        *(GaugeReading(f"vllm:{name}", labels, value) for name, value in gauges.items()),
        *(CounterReading(f"vllm:{name}", labels, value) for name, value in counters.items()),
        VectorReading("vllm:spec_decode_num_accepted_tokens_per_pos", labels, by_position),
    ]
