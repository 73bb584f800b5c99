"""Prometheus metrics. A metric that vLLM also has takes vLLM's name, so that its dashboards work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..engine.outputs.results import RequestOutput
from ..entrypoints.async_llm import AsyncLLM

_SECONDS = [digit * 10.0**exponent for exponent in range(-3, 4) for digit in (1, 2, 5)]
_LABEL = "model_name"


class ServerMetrics(Collector):
    def __init__(self, llm: AsyncLLM, model_name: str) -> None:
        self._llm = llm
        self._model_name = model_name
        self._registry = registry = CollectorRegistry()  # not the global one: a notebook may start several servers
        registry.register(self)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, [_LABEL, *labels], registry=registry)

        def seconds(name: str, description: str) -> Histogram:
            return Histogram(name, description, [_LABEL], registry=registry, buckets=_SECONDS).labels(model_name)

        self._responses = counter("http_requests", "Responses, by status", "status")
        self._finished = counter("vllm:request_success", "Completions that have ended", "finished_reason")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Tokens in finished prompts").labels(model_name)
        self._generation_tokens = counter("vllm:generation_tokens", "Tokens given to clients").labels(model_name)
        self._first_token = seconds("vllm:time_to_first_token_seconds", "From a prompt's arrival to its first token")
        self._queue_time = seconds("vllm:request_queue_time_seconds", "From the queue to a prompt's first step")
        self._token_time = seconds("vllm:request_time_per_output_token_seconds", "Between a prompt's later tokens")
        self._latency = seconds("vllm:e2e_request_latency_seconds", "From a prompt's arrival to its last token")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_response(self, status: int) -> None:
        self._responses.labels(self._model_name, status).inc()

    def count_output(self, output: RequestOutput) -> None:
        """Counts a delta, or the final output of a request that wasn't streamed."""
        for completion in output.outputs:
            self._generation_tokens.inc(len(completion.token_ids))
            if completion.finish_reason is not None:
                self._finished.labels(self._model_name, completion.finish_reason).inc()
        if output.finished:
            self._prompt_tokens.inc(len(output.prompt_token_ids))
            self._count_timings(output)

    def collect(self) -> Iterator[Metric]:
        """Yields the engine's own counts, without waiting for a step."""
        stats, num_running, num_waiting = self._llm.engine.core.load()
        num_waiting += self._llm.background.num_held_sequences
        usage = 1 - stats.num_free_blocks / stats.num_blocks if stats.num_blocks else 0
        gauges = {
            "vllm:num_requests_running": ("Sequences that have a slot", num_running),
            "vllm:num_requests_waiting": ("Sequences that wait for one", num_waiting),
            "vllm:kv_cache_usage_perc": ("The share of the cache in use, from 0 to 1", usage),
            "jax_runner:num_blocks": ("Blocks in the cache", stats.num_blocks),
            "jax_runner:num_free_blocks": ("Blocks that are free or evictable", stats.num_free_blocks),
        }
        counters = {
            "vllm:num_preemptions": ("Preemptions for want of pages", stats.num_preemptions),
            "vllm:prefix_cache_hits": ("Tokens found in the prefix cache", stats.num_cached_tokens),
            "vllm:spec_decode_num_draft_tokens": ("Drafts proposed", stats.num_draft_tokens),
            "vllm:spec_decode_num_accepted_tokens": ("Drafts accepted", stats.num_accepted_tokens),
            "jax_runner:steps": ("Steps launched", stats.num_steps),
            "jax_runner:programs": ("Model programs compiled", stats.num_programs),
        }
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (description, value) in values.items():
                metric = family(name, description, labels=[_LABEL])
                metric.add_metric([self._model_name], value)
                yield metric

    def _count_timings(self, output: RequestOutput) -> None:
        timings = output.metrics
        if timings is None or not timings.first_token_ts:
            return
        decoding = timings.last_token_ts - timings.first_token_ts
        self._first_token.observe(timings.first_token_latency)
        self._queue_time.observe(timings.scheduled_ts - timings.queued_ts)
        self._latency.observe(timings.first_token_latency + decoding)
        if timings.num_generation_tokens > 1:
            self._token_time.observe(decoding / (timings.num_generation_tokens - 1))
