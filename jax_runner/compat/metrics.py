"""`LLM.get_metrics`: the engine's statistics under vLLM's names."""

import dataclasses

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


class VectorReading(MetricReading):
    """There are none, but scripts test for the class."""


class HistogramReading(MetricReading):
    """Likewise. Timings are in each `RequestOutput.metrics`."""


def read_metrics(load: EngineLoad, model_name: str) -> list[MetricReading]:
    stats = load.stats
    gauges = {
        "num_requests_running": load.num_running,
        "num_requests_waiting": load.num_waiting,
        "kv_cache_usage_perc": 1 - stats.num_free_blocks / stats.num_blocks if stats.num_blocks else 0.0,
    }
    counters = {
        "num_preemptions": stats.num_preemptions,
        "prefix_cache_hits": stats.num_cached_tokens,
        "spec_decode_num_draft_tokens": stats.num_draft_tokens,
        "spec_decode_num_accepted_tokens": stats.num_accepted_tokens,
    }
    labels = {"model_name": model_name}
    return [
        *(GaugeReading(f"vllm:{name}", labels, value) for name, value in gauges.items()),
        *(CounterReading(f"vllm:{name}", labels, value) for name, value in counters.items()),
    ]
