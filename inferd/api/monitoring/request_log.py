"""One line for each request. Of what the client sent, only its id is in it."""

import logging
import time
from collections import Counter

from inferd.api.gate.exchange import Exchange
from inferd.api.monitoring.timeline import Timeline

log = logging.getLogger(__name__)

CLIENT_LEFT = 499


def write_line(exchange: Exchange, route: str | None) -> None:
    """`route` is the pattern that matched, since a path may hold anything."""
    fields = {
        "id": exchange.id,
        "route": route or "unknown",
        "status": exchange.status or CLIENT_LEFT,
        "error": exchange.error_code,
        "tenant": exchange.tenant or None,
        **(_generation_fields(exchange.sequences) if exchange.sequences else {}),
        "total_ms": _ms(time.perf_counter() - exchange.arrival_s),
    }
    log.info("request %s", " ".join(f"{name}={value}" for name, value in fields.items() if value is not None))


def _generation_fields(sequences: list[Timeline]) -> dict[str, object]:
    """Tokens are summed as in `usage`. The times are those of the first choice."""
    prompts, first = [each for each in sequences if not each.is_copy], sequences[0]
    cached: Counter[str] = Counter()
    for each in prompts:
        cached.update(each.cached)
    fields: dict[str, object] = {
        "prompt_tokens": sum(each.prompt_tokens for each in prompts),
        "cached_tokens": cached.total(),
        **{f"cached_{tier}": tokens for tier, tokens in (+cached).items()},
        "hit_end": ",".join(sorted({each.hit_end for each in prompts if each.hit_end})) or None,
        "output_tokens": sum(each.tokens for each in sequences),
        "finish": ",".join(sorted({each.finish for each in sequences})),
        "prepare_ms": _ms(first.sent_s - first.arrival_s),
    }
    if first.first_s is not None:
        fields |= {"queue_ms": _ms(first.queue_s), "prefill_ms": _ms(first.prefill_s), "decode_ms": _ms(first.decode_s)}
    return fields


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"
