"""Prometheus metrics. Nothing is recorded for each token."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from autodeploy import LLM

PREFIX = "autodeploy"
SECONDS = [float(f"{digit}e{power}") for power in range(-4, 3) for digit in (1, 2, 5)]

# For each field of `LLM.stats`: its metric's kind, name and meaning.
STATS = {
    "running": (GaugeMetricFamily, "sequences_running", "Sequences in the batch"),
    "waiting": (GaugeMetricFamily, "sequences_waiting", "Sequences in the queue"),
    "free_pages": (GaugeMetricFamily, "pages_free", "KV cache pages that no sequence holds"),
    "total_pages": (GaugeMetricFamily, "pages", "KV cache pages in all"),
    "reused_tokens": (CounterMetricFamily, "prefix_hit_tokens", "Tokens found in the prefix cache"),
    "preemptions": (CounterMetricFamily, "preemptions", "Sequences that had to start again"),
}


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Generation requests that have ended", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of those requests")
        self.completion_tokens = self._counter("completion_tokens", "Their new tokens")
        self.first_token = self._histogram("time_to_first_token", "From arrival to the first token")
        self.per_token = self._histogram("time_per_output_token", "A request's mean, after that")
        self.duration = self._histogram("request_duration", "From arrival to the last token")

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats
        for field, (family, name, meaning) in STATS.items():
            yield family(f"{PREFIX}_{name}", meaning, getattr(stats, field))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, PREFIX, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            name, meaning, (), PREFIX, unit="seconds", registry=self.registry, buckets=SECONDS
        )
