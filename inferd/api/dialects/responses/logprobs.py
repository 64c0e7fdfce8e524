"""The logprobs of one message. A response repeats them, and its events have them in a form without bytes."""

from collections.abc import Iterable

import msgspec

from inferd.api.core.text_scores import Score
from inferd.api.dialects.choices import finite
from inferd.api.wire import Json
from inferd.text.tokenizer import Tokenizer


class MessageLogprobs:
    """They are encoded at once, since a long message's logprobs are far larger as objects."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._for_part: list[bytes] = []
        self._for_events: list[bytes] = []

    def add(self, scores: Iterable[Score], streamed: bool) -> msgspec.Raw:
        """Returns these alone, for the event of their delta."""
        known = len(self._for_events)
        for score in scores:
            self._for_part.append(self._encoded(score, with_bytes=True))
            if streamed:
                self._for_events.append(self._encoded(score, with_bytes=False))
        return _as_list(self._for_events[known:])

    def for_part(self) -> msgspec.Raw:
        return _as_list(self._for_part)

    def for_event(self) -> msgspec.Raw:
        return _as_list(self._for_events)

    def _encoded(self, score: Score, with_bytes: bool) -> bytes:
        def entry(token: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token)
            named = {"token": data.decode(errors="replace"), "logprob": finite(logprob)}
            return named | {"bytes": list(data)} if with_bytes else named

        token, logprobs = score
        top = list(map(entry, logprobs.top_tokens, logprobs.top_values))
        return msgspec.json.encode(entry(token, logprobs.chosen) | {"top_logprobs": top})


def _as_list(entries: list[bytes]) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % b",".join(entries))
