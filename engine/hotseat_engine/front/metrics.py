"""The engine's Prometheus metrics. Those that mean the same as vLLM's have its names."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from hotseat_engine.contract import AdapterReport, AdapterState, Footprint, State
from hotseat_engine.front.meter import Sleeps
from hotseat_engine.ipc.messages import DraftCounts, Stats

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 60, 160, 640)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
# Older dashboards and routers know these by other names.
_EARLIER_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}


@dataclass
class Timing:
    """The times of one choice of a request, by the monotonic clock."""

    arrived: float
    prompt_tokens: int
    # When its first step began, and when its first and its latest token came.
    began: float = 0.0
    first: float = 0.0
    latest: float = 0.0
    tokens: int = 0


class Metrics:
    """Owns the registry that /metrics serves.

    The supervisor reports steps and deaths, the replica reports swaps, and each request's `EventStream`
    reports its tokens. Gauges are set only in `scrape`.
    """

    def __init__(self, model: str) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._model = model
        # Each request's meter reads these.
        self.sleeps = Sleeps()

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, ["model_name"], registry=registry).labels(model)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, ["model_name"], registry=registry).labels(model)

        def counter_by(label: str, name: str, meaning: str) -> Counter:
            return Counter(name, meaning, ["model_name", label], registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, meaning, ["model_name"], registry=registry, buckets=buckets).labels(model)

        self._running = gauge("vllm:num_requests_running", "Requests in the batch")
        self._waiting = gauge("vllm:num_requests_waiting", "Requests that wait for the batch or the GPU")
        self._kv_usage = gauge("vllm:kv_cache_usage_perc", "The share of mapped KV blocks in use, 0 to 1")
        self._preemptions = counter("vllm:num_preemptions", "Requests that gave way when KV ran out")
        self._computed = counter("hotseat_computed_tokens", "Tokens run through the model, repeats included")
        self._copied = counter_by("kind", "hotseat_copied_bytes", "Weights and KV copied")
        self._cache = Gauge(
            "vllm:cache_config_info", "The KV cache", ["block_size", "num_gpu_blocks"], registry=registry
        )
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of requests that began")
        self._prefix_queries = counter("vllm:prefix_cache_queries", "Tokens sought in the prefix cache")
        self._prefix_hits = counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache")
        self._generation_tokens = counter("vllm:generation_tokens", "Tokens made")
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token")
        self._gaps = histogram("vllm:inter_token_latency_seconds", "From one token to the next")
        self._per_token = histogram("vllm:request_time_per_output_token_seconds", "A request's mean gap")
        self._queue = histogram("vllm:request_queue_time_seconds", "From arrival to the first step")
        self._prefill = histogram(
            "vllm:request_prefill_time_seconds", "From the first step to the first token"
        )
        self._decode = histogram("vllm:request_decode_time_seconds", "From the first token to the last")
        self._inference = histogram(
            "vllm:request_inference_time_seconds", "From the first step to the last token"
        )
        self._latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token")
        self._prompt_lengths = histogram("vllm:request_prompt_tokens", "A request's prompt", _TOKENS)
        self._answer_lengths = histogram("vllm:request_generation_tokens", "A request's answer", _TOKENS)
        self._drafts = counter("vllm:spec_decode_num_drafts", "Times that a request's drafts were checked")
        self._drafted = counter("vllm:spec_decode_num_draft_tokens", "Tokens drafted")
        self._accepted = counter("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were right")
        self._accepted_at = counter_by(
            "position",
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "The same, by their place among the drafts",
        )
        self.wakes = histogram("hotseat_wake_seconds", "From a grant that wakes to the first progress")
        self._gpu_waits = histogram("hotseat_gpu_wait_seconds", "Each time that a request waited for the GPU")
        self._swaps = counter_by("direction", "hotseat_swaps", "Turns begun and ended")
        self._deaths = counter_by("reason", "hotseat_worker_deaths", "Workers lost to a fault")
        self._adapters = Gauge(
            "hotseat_adapters", "LoRA adapters in each state", ["model_name", "state"], registry=registry
        )
        self._lora_requests = Gauge(
            "vllm:lora_requests_info",
            "The adapters that have requests. Its value is the time",
            ["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
            registry=registry,
        )
        self._grant = gauge("hotseat_grant_bytes", "The grant")
        self._held = gauge("hotseat_held_bytes", "Device memory held")
        self._degraded = gauge("hotseat_degraded", "1 while it serves worse than it should; the log says why")
        self._state = Gauge("hotseat_state", "1 for its state", ["model_name", "state"], registry=registry)
        self._finished = counter_by("finished_reason", "vllm:request_success", "Finished requests")
        self._stats = Stats()

    def stepped(self, stats: Stats) -> None:
        self._stats = stats
        if stats.preemptions:
            self._preemptions.inc(stats.preemptions)
        self._computed.inc(stats.computed)

    def verified(self, verdicts: list[DraftCounts]) -> None:
        """Counts the speculative drafts that one step has checked."""
        if not verdicts:
            return
        drafted = sum(verdict.drafted for verdict in verdicts)
        accepted = sum(verdict.accepted for verdict in verdicts)
        self._drafts.inc(len(verdicts))
        self._drafted.inc(drafted)
        self._accepted.inc(accepted)
        self._computed.inc(drafted - accepted)
        for position in range(max(verdict.drafted for verdict in verdicts)):
            self._accepted_at.labels(self._model, position).inc(
                sum(verdict.accepted > position for verdict in verdicts)
            )

    def copied(self, sizes: dict[str, int]) -> None:
        for kind, size in sizes.items():
            self._copied.labels(self._model, kind).inc(size)

    def died(self, reason: str) -> None:
        self._deaths.labels(self._model, reason).inc()

    def swapped(self, *, awake: bool) -> None:
        self.sleeps.swapped(time.monotonic(), awake=awake)
        self._swaps.labels(self._model, "in" if awake else "out").inc()

    def waited(self, waits: list[float]) -> None:
        """Counts how long each request has waited for the turn that begins."""
        for seconds in waits:
            self._gpu_waits.observe(seconds)

    def generated(self, timing: Timing, now: float, *, began: float, cached: int) -> None:
        """Counts one token of a choice. `began` and `cached` matter only for its first."""
        self._generation_tokens.inc()
        if timing.tokens:
            self._gaps.observe(now - timing.latest)
        else:
            timing.began, timing.first = began, now
            self._first_token.observe(now - timing.arrived)
            self._queue.observe(began - timing.arrived)
            self._prefill.observe(now - began)
            self._prompt_tokens.inc(timing.prompt_tokens)
            self._prefix_queries.inc(timing.prompt_tokens)
            self._prefix_hits.inc(cached)
        timing.latest, timing.tokens = now, timing.tokens + 1

    def finished(self, timing: Timing, reason: str) -> None:
        self._finished.labels(self._model, reason).inc()
        self._latency.observe(timing.latest - timing.arrived)
        self._inference.observe(timing.latest - timing.began)
        self._decode.observe(timing.latest - timing.first)
        self._prompt_lengths.observe(timing.prompt_tokens)
        self._answer_lengths.observe(timing.tokens)
        if timing.tokens > 1:
            self._per_token.observe((timing.latest - timing.first) / (timing.tokens - 1))

    def pooled(self, timing: Timing) -> None:
        """Counts a finished request to a pooling model. All its time in steps is prefill."""
        self._finished.labels(self._model, "stop").inc()
        self._latency.observe(timing.latest - timing.arrived)
        self._queue.observe(timing.began - timing.arrived)
        self._prefill.observe(timing.latest - timing.began)
        self._inference.observe(timing.latest - timing.began)
        self._prompt_tokens.inc(timing.prompt_tokens)
        self._prompt_lengths.observe(timing.prompt_tokens)

    def set_adapters(
        self, reports: Sequence[AdapterReport], slots: int, running: list[str], waiting: list[str]
    ) -> None:
        """Sets the gauges of a model that has adapters. Routers read vLLM's to choose a replica."""
        for state in AdapterState:
            self._adapters.labels(self._model, state).set(sum(report.state == state for report in reports))
        self._lora_requests.clear()
        self._lora_requests.labels(slots, ",".join(running), ",".join(waiting)).set_to_current_time()

    def scrape(
        self,
        state: State,
        footprint: Footprint | None,
        *,
        grant: int,
        held: int,
        requests: int,
        degraded: bool,
    ) -> bytes:
        """Brings the gauges up to date, and returns all metrics in Prometheus's text format."""
        self._cache.clear()
        if footprint and footprint.has_kv:
            self._cache.labels(footprint.block_size, max(footprint.blocks(held) - 1, 0)).set(1)
        for possible in State:
            self._state.labels(self._model, possible).set(possible == state)
        self._kv_usage.set(self._stats.kv_usage)
        self._grant.set(grant)
        self._held.set(held)
        self._degraded.set(degraded)
        self._running.set(min(self._stats.running, requests))
        self._waiting.set(max(requests - self._stats.running, 0))
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yields every metric, and a copy of each one that has an earlier name."""
        for metric in self._registry.collect():
            yield metric
            if name := _EARLIER_NAMES.get(metric.name):
                earlier = Metric(name, f"The earlier name of {metric.name}", metric.type)
                earlier.samples = [
                    sample._replace(name=sample.name.replace(metric.name, name)) for sample in metric.samples
                ]
                yield earlier
