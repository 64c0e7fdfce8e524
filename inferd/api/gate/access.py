"""Who may call what, and whose cache a request shares."""

import enum
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from inferd.api.errors import ApiError
from inferd.api.settings import ServerSettings


class Need(enum.Enum):
    """What a route asks for on a server that has API keys."""

    NOTHING = enum.auto()
    METRICS_KEY = enum.auto()
    """An API key does too."""
    API_KEY = enum.auto()


@dataclass(frozen=True)
class Caller:
    tenant: str = ""
    """Empty where all callers share one cache. It may be logged."""
    secret: str = ""
    """Begins the tenant's salts. Whoever lacks the key cannot guess it, not even at another server of the same kvd."""


class Keys:
    """Looks keys up by their digests, so that the time taken tells nothing about them."""

    def __init__(self, settings: ServerSettings) -> None:
        separate = len(set(settings.api_keys)) > 1 and not settings.share_cache_between_keys
        self.callers = {_digest(key): _tenant_of(key) if separate else Caller() for key in settings.api_keys}
        self._scrapers = set(map(_digest, settings.metrics_keys))
        self._metrics_are_open = settings.public_metrics or not (self.callers or self._scrapers)

    def admit(self, headers: Mapping[str, str], need: Need) -> Caller:
        if need is Need.NOTHING or (self._metrics_are_open if need is Need.METRICS_KEY else not self.callers):
            return Caller()
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        for key in filter(None, (bearer if scheme.lower() == "bearer" else None, headers.get("x-api-key"))):
            if caller := self.callers.get(_digest(key)):
                return caller
            if need is Need.METRICS_KEY and _digest(key) in self._scrapers:
                return Caller()
        raise ApiError(401, "the API key is missing or wrong; send 'Authorization: Bearer KEY'", "invalid_api_key")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def _tenant_of(key: str) -> Caller:
    return Caller(f"key-{_digest(key)[:16]}", _digest(f"cache_salt\0{key}")[:32])
