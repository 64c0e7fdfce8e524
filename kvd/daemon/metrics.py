"""Prometheus metrics, read from the daemon's state when they are scraped."""

import contextlib
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvd.errors import KvdError
from kvd.printable import printable
from kvd.protocol import Estimate, NamespaceInfo, Status
from kvd.settings import Settings

Snapshot = Callable[[], tuple[Status, list[NamespaceInfo]]]

_LABELLED = {"hit_blocks": "tier", "miss_blocks": "cause", "promoted_objects": "tier", "unwritten_objects": "tier"}
_GAUGES = ("payload_bytes", "locked_bytes", "clients", "leases", "leased_objects", "reserved_objects")
_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 5)


def _about(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _labels(*names: str) -> list[str]:
    """Backslashes are doubled, so that two names never share a series."""
    return [printable(name.replace("\\", "\\\\")) for name in names]


def _estimated(estimate: Estimate) -> Iterator[Metric]:
    yield CounterMetricFamily("kvd_saved_prefill_seconds", "Engines' time saved, estimated", estimate.saved_prefill_s)
    yield CounterMetricFamily("kvd_estimate_lookup_tokens", "Prompt tokens in the estimate", estimate.lookup_tokens)
    yield CounterMetricFamily("kvd_estimate_lost_events", "Requests left out of the estimate", estimate.lost_events)
    about = "Tokens that a tier alone would have hit at a multiple of its size"
    hits = CounterMetricFamily("kvd_estimate_hit_tokens", about, labels=["tier", "scale"])
    for what_if in estimate.what_ifs:
        hits.add_metric([what_if.tier, f"{what_if.scale:g}"], what_if.hit_tokens)
    yield hits


class _StateCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        status, namespaces = self._snapshot()
        families = {
            name: CounterMetricFamily(f"kvd_{name}", f"{_about(name)} by {label}", labels=[label])
            for name, label in _LABELLED.items()
        }
        for name, value in status.counters.items():
            if family := next((family for family in families if name.startswith(f"{family}_")), None):
                families[family].add_metric([name.removeprefix(f"{family}_")], value)
            else:
                yield CounterMetricFamily(f"kvd_{name}", _about(name), value)
        yield from families.values()
        if status.estimate:
            yield from _estimated(status.estimate)
        for name in _GAUGES:
            yield GaugeMetricFamily(f"kvd_{name}", _about(name), getattr(status, name))
        for name in ("capacity_bytes", "used_bytes", "objects", "healthy"):
            gauge = GaugeMetricFamily(f"kvd_tier_{name}", f"{_about(name)} of a tier", labels=["tier", "location"])
            for tier in status.tiers:
                gauge.add_metric(_labels(tier.tier, tier.location), getattr(tier, name))
            yield gauge
        for name in ("used_bytes", "objects", "lookup_blocks", "hit_blocks"):
            kind = CounterMetricFamily if name.endswith("blocks") else GaugeMetricFamily
            metric = kind(f"kvd_namespace_{name}", f"{_about(name)} of a namespace", labels=["namespace", "model"])
            for namespace in namespaces:
                metric.add_metric(_labels(namespace.name, namespace.model), getattr(namespace, name))
            yield metric


@contextlib.contextmanager
def serve_metrics(settings: Settings, snapshot: Snapshot) -> Iterator[Callable[[str, float], None]]:
    """Yields the function that records how long a kind of request took."""
    registry = CollectorRegistry()
    registry.register(_StateCollector(snapshot))
    ProcessCollector(registry=registry)
    latency = Histogram(
        "kvd_request_seconds", "From a request to its reply", ["request"], buckets=_BUCKETS_S, registry=registry
    )
    assert settings.metrics_port is not None
    try:
        server, _ = start_http_server(settings.metrics_port, settings.metrics_host, registry)
    except (OSError, UnicodeError) as error:
        raise KvdError(f"cannot serve metrics on {settings.metrics_host}:{settings.metrics_port}: {error}") from None
    try:
        yield lambda kind, duration_s: latency.labels(kind).observe(duration_s)
    finally:
        server.shutdown()
        server.server_close()
