"""The series that routers and dashboards read from vLLM 0.36, with its labels and its bucket edges."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from inferd.api.monitoring.timeline import Timeline
from inferd.engine.messages import EngineInfo, Stats
from inferd.models.cache_groups import BLOCK_TOKENS

# A fleet's histograms can be added up only if their edges are the same.
_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_TOKEN_TAIL_S = (160, 640, 2560)
_TOKEN_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_SOURCES = {"gpu": "device", "ram": "host", "disk": "disk", "remote": "external_unspecified"}
_FINISHES = ("stop", "length", "abort", "error")


class VllmMetrics:
    def __init__(self, registry: CollectorRegistry, model_name: str, engine: EngineInfo) -> None:
        self._labels = labels = {"model_name": model_name, "engine": "0"}
        self._prompt_tokens = 0
        self._cached_tokens = dict.fromkeys(_SOURCES, 0)

        def histogram(name: str, help: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"vllm:{name}", help, labels, buckets=buckets, registry=registry).labels(**labels)

        lengths = [n for power in range(9) for step in (1, 2, 5) if (n := step * 10**power) <= engine.max_model_len]
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_S + _FIRST_TOKEN_TAIL_S
        )
        self._gap = histogram("inter_token_latency_seconds", "Between one step's tokens and the next.", _TOKEN_S)
        self._pace = histogram("request_time_per_output_token_seconds", "A sequence's mean for a token.", _TOKEN_S)
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_S)
        self._queue = histogram("request_queue_time_seconds", "In the engine before the first step.", _REQUEST_S)
        self._prefill = histogram("request_prefill_time_seconds", "From the first step to the first token.", _REQUEST_S)
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.", _REQUEST_S)
        self._inference = histogram("request_inference_time_seconds", "Prefill and decode.", _REQUEST_S)
        self._prompt_length = histogram("request_prompt_tokens", "A sequence's prompt tokens.", lengths)
        self._reply_length = histogram("request_generation_tokens", "A sequence's generated tokens.", lengths)
        self._longest = histogram("request_max_num_generation_tokens", "A request's longest choice.", lengths)
        generated = Counter("vllm:generation_tokens", "Tokens generated.", labels, registry=registry)
        self._generated = generated.labels(**labels)
        finished = Counter("vllm:request_success", "Sequences ended.", [*labels, "finished_reason"], registry=registry)
        self._finished = {reason: finished.labels(**labels, finished_reason=reason) for reason in _FINISHES}

    def first_tokens(self, sequence: Timeline) -> None:
        self._first_token.observe(sequence.last_s - sequence.arrival_s)
        self._generated.inc(sequence.tokens)
        self._prompt_tokens += sequence.prompt_tokens
        for tier, tokens in sequence.cached.items():
            self._cached_tokens[tier] += tokens

    def further_tokens(self, count: int, gap_s: float) -> None:
        self._gap.observe(gap_s)
        self._generated.inc(count)

    def sequence_ended(self, sequence: Timeline) -> None:
        self._finished[sequence.finish].inc()
        if sequence.finish in ("abort", "error"):
            return
        self._whole.observe(sequence.last_s - sequence.arrival_s)
        self._queue.observe(sequence.queue_s)
        self._prefill.observe(sequence.prefill_s)
        self._decode.observe(sequence.decode_s)
        self._inference.observe(sequence.prefill_s + sequence.decode_s)
        self._prompt_length.observe(sequence.prompt_tokens)
        self._reply_length.observe(sequence.tokens)
        if sequence.tokens > 1:
            self._pace.observe(sequence.decode_s / (sequence.tokens - 1))

    def request_finished(self, sequences: list[Timeline]) -> None:
        self._longest.observe(max(sequence.tokens for sequence in sequences))

    def families(self, stats: Stats) -> Iterator[Metric]:
        """Those that are worked out at each scrape."""
        usage = max(stats.units_in_use[group] / max(1, units) for group, units in stats.units_total.items())
        asked, cached, own = self._prompt_tokens, sum(self._cached_tokens.values()), self._cached_tokens["gpu"]
        gauges = [
            ("num_requests_running", "Sequences in the batch.", stats.running),
            ("num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "The share in use of the fullest cache group, from 0 to 1.", usage),
            ("gpu_cache_usage_perc", "The same, under the name that production-stack reads.", usage),
            ("gpu_prefix_cache_hit_rate", "The GPU cache's hits over its queries.", own / max(1, asked)),
        ]
        counters = [
            ("prompt_tokens", "Prompt tokens, cached or not.", asked),
            ("prompt_tokens_cached", "Prompt tokens that were not computed.", cached),
            ("prefix_cache_queries", "Tokens looked for in the GPU cache.", asked),
            ("prefix_cache_hits", "Tokens found in the GPU cache.", own),
            ("gpu_prefix_cache_queries", "prefix_cache_queries, under the name that production-stack reads.", asked),
            ("gpu_prefix_cache_hits", "prefix_cache_hits, under the name that production-stack reads.", own),
            ("external_prefix_cache_queries", "Tokens that the GPU cache lacked.", asked - own),
            ("external_prefix_cache_hits", "Tokens that came from kvd.", cached - own),
            ("num_preemptions", "Sequences taken out of the batch for lack of memory.", stats.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens drafted by the MTP head.", stats.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted.", stats.accepted_tokens),
        ]
        names, values = list(self._labels), list(self._labels.values())
        for kind, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, help, value in rows:
                family = kind(f"vllm:{name}", help, labels=names)
                family.add_metric(values, value)
                yield family

        sources = CounterMetricFamily("vllm:prompt_tokens_cached_by_source", "By tier.", labels=[*names, "source"])
        for tier, tokens in self._cached_tokens.items():
            sources.add_metric([*values, _SOURCES[tier]], tokens)
        steps = HistogramMetricFamily("vllm:iteration_tokens_total", "The engine's steps and tokens.", labels=names)
        steps.add_metric(values, [("+Inf", stats.steps)], stats.step_tokens)
        cache = {"block_size": str(BLOCK_TOKENS), "num_gpu_blocks": str(stats.cache_blocks)}
        info = GaugeMetricFamily("vllm:cache_config_info", "The GPU cache's size.", labels=[*names, *cache])
        info.add_metric([*values, *cache.values()], 1)
        yield from (sources, steps, info)
