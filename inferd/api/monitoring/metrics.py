"""Prometheus metrics: the server's own timings, and the engine's counters as it last reported them."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from inferd.api.monitoring.timeline import Timeline
from inferd.api.monitoring.vllm_metrics import VllmMetrics
from inferd.engine.messages import EngineInfo, Stats

_BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
# Each metric's name, its field in `Stats`, its label and its help.
_GAUGES = [
    ("requests_running", "running", None, "Sequences in the batch."),
    ("requests_waiting", "waiting", None, "Sequences in the queue."),
    ("cache_transfers", "transfers", None, "Lookups, loads and stores under way."),
    ("kvd_attached", "kvd_attached", None, "1 while the engine is attached to kvd."),
    ("cache_units", "units_total", "group", "Pages or state slots in the engine's cache."),
    ("cache_units_in_use", "units_in_use", "group", "Those that a request or a transfer holds."),
]
_COUNTERS = [
    ("cached_tokens", "cached_tokens", "tier", "Prompt tokens that were not computed."),
    ("lookup_stops", "lookup_stops", "reason", "Lookups, by why the hit ended where it did."),
    ("preemptions", "preemptions", None, "Sequences taken out of the batch for lack of memory."),
    ("failed_loads", "failed_loads", None, "Loads from kvd that did not arrive whole and valid."),
    ("draft_tokens", "drafted_tokens", None, "Tokens drafted by the MTP head."),
    ("accepted_draft_tokens", "accepted_tokens", None, "Drafted tokens that were accepted."),
    ("encoded_images", "encoded_images", None, "Images that the vision tower has encoded."),
]


class Metrics:
    """Keeps inferd's own series, and vLLM's beside them."""

    def __init__(self, model_name: str, engine: EngineInfo) -> None:
        disable_created_metrics()
        self._registry = CollectorRegistry()
        self._first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._inter_token = self._histogram("inter_token_latency", "Time for each token after the first.")
        self._duration = self._histogram("request_duration", "From a request's arrival to its last token.")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._generated_tokens = self._counter("generation_tokens", "Tokens generated.")
        self._finished = self._counter("requests_finished", "Sequences, by how they ended.", "reason")
        self._refused = self._counter("http_errors", "HTTP requests answered with an error.", "status")
        self._vllm = VllmMetrics(self._registry, model_name, engine)

    def first_tokens(self, sequence: Timeline) -> None:
        self._first_token.observe(sequence.last_s - sequence.arrival_s)
        self._prompt_tokens.inc(sequence.prompt_tokens)
        self._generated_tokens.inc(sequence.tokens)
        self._vllm.first_tokens(sequence)

    def further_tokens(self, count: int, gap_s: float) -> None:
        for _ in range(count):
            self._inter_token.observe(gap_s / count)
        self._generated_tokens.inc(count)
        self._vllm.further_tokens(count, gap_s)

    def sequence_ended(self, sequence: Timeline) -> None:
        self._finished.labels(sequence.finish).inc()
        if sequence.finish in ("stop", "length"):
            self._duration.observe(sequence.last_s - sequence.arrival_s)
        self._vllm.sequence_ended(sequence)

    def request_finished(self, sequences: list[Timeline]) -> None:
        self._vllm.request_finished(sequences)

    def request_refused(self, status: int) -> None:
        self._refused.labels(status).inc()

    def render(self, stats: Stats, silent_s: float) -> bytes:
        silence = GaugeMetricFamily("inferd_engine_silent_seconds", "Since the engine last made progress.", silent_s)
        families = [*self._registry.collect(), *_engine_families(stats), silence, *self._vllm.families(stats)]
        return generate_latest(_Collected(families))

    def _histogram(self, name: str, help: str) -> Histogram:
        buckets = [round(edge, 6) for edge in _BUCKETS_S]
        return Histogram(f"inferd_{name}_seconds", help, buckets=buckets, registry=self._registry)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"inferd_{name}", help, labels, registry=self._registry)


class _Collected:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _engine_families(stats: Stats) -> Iterator[Metric]:
    for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, field, label, help in rows:
            family = kind(f"inferd_{name}", help, labels=[label] if label else [])
            values = getattr(stats, field)
            for key, value in values.items() if isinstance(values, Mapping) else [(None, values)]:
                family.add_metric([] if key is None else [key], value)
            yield family
