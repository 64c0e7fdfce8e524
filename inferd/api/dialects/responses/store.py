"""The responses that later requests may refer to. They lie in memory alone, within a budget of bytes."""

import re
import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from inferd.api.errors import ApiError
from inferd.api.gate.exchange import Exchange
from inferd.api.wire import Json
from inferd.text.errors import InputError
from kvd.scope import Scope
from kvd.tenants import NO_TENANT

STORE_BYTES = 256 << 20
MAX_HISTORY_BYTES = 16 << 20
"""Beside its images."""
_ENTRY_BYTES = 1024  # What an entry, and an item within it, cost beside their JSON.
_ITEM_BYTES = 64
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_([0-9]{1,9})")


class Owner(NamedTuple):
    """Only requests that agree in both see each other's responses."""

    tenant: str
    cache_salt: str
    label: int = NO_TENANT
    """The same two, as kvd knows them."""


@dataclass(frozen=True)
class Stored:
    """One response, as JSON. It holds only its own items, and those before them are its ancestors'."""

    previous_id: str | None
    input: list[bytes]
    output: list[bytes]
    envelope: bytes
    """The response without its output."""
    scored_output: list[bytes] = field(default_factory=list)
    """The output with its logprobs, if it has any. They are no part of a history."""

    @property
    def size_bytes(self) -> int:
        items = self.input + self.output + self.scored_output
        return _ENTRY_BYTES + len(self.envelope) + sum(len(item) + _ITEM_BYTES for item in items)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id names its response, so a reference to it needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """When it is full, the tenant that holds most loses the response that it used longest ago. Safe across threads."""

    def __init__(self, capacity_bytes: int = STORE_BYTES) -> None:
        self._capacity_bytes = capacity_bytes
        self._by_tenant: dict[str, OrderedDict[tuple[Owner, str], Stored]] = {}
        self._held_bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def put(self, owner: Owner, response_id: str, stored: Stored) -> None:
        with self._lock:
            self._by_tenant.setdefault(owner.tenant, OrderedDict())[owner, response_id] = stored
            self._held_bytes[owner.tenant] += stored.size_bytes
            self._chain(owner, stored.previous_id)
            while self._held_bytes.total() > self._capacity_bytes:
                ((tenant, _),) = self._held_bytes.most_common(1)
                self._held_bytes[tenant] -= self._by_tenant[tenant].popitem(last=False)[1].size_bytes

    def history(self, owner: Owner, response_id: str) -> list[bytes]:
        """The items of this response and of all before it, oldest first."""
        with self._lock:
            chain = self._chain(owner, response_id)
        if not chain or chain[-1].previous_id is not None:
            problem = f"the response {response_id[:100]!r}, or one before it, is not stored; send the whole history"
            raise InputError("previous_response_id", problem, "previous_response_not_found")
        return [item for stored in reversed(chain) for item in stored.input + stored.output]

    def item(self, owner: Owner, wanted_id: str) -> bytes | None:
        if not (named := _ITEM_ID.fullmatch(wanted_id)):
            return None
        with self._lock:
            stored, index = self._use(owner, f"resp_{named[1]}"), int(named[2])
        return stored.output[index] if stored and index < len(stored.output) else None

    def response(self, owner: Owner, response_id: str) -> Json:
        with self._lock:
            stored = self._need(owner, response_id)
        output = stored.scored_output or stored.output
        if exchange := Exchange.find():
            exchange.weigh([stored.envelope, *output])
        return msgspec.json.decode(stored.envelope) | {"output": list(map(msgspec.Raw, output))}

    def delete(self, owner: Owner, response_id: str) -> None:
        with self._lock:
            self._held_bytes[owner.tenant] -= self._need(owner, response_id).size_bytes
            del self._by_tenant[owner.tenant][owner, response_id]

    def forget(self, scope: Scope) -> None:
        """A tenant's eviction takes its responses too. Other evictions concern the cache, and end no conversation."""
        if scope.tenant is None:
            return
        with self._lock:
            for tenant, responses in self._by_tenant.items():
                for key in [key for key in responses if scope.has(key[0].label, None)]:
                    self._held_bytes[tenant] -= responses.pop(key).size_bytes

    def _need(self, owner: Owner, response_id: str) -> Stored:
        if stored := self._use(owner, response_id):
            return stored
        raise ApiError(404, f"the response {response_id[:100]!r} is not stored", "response_not_found")

    def _chain(self, owner: Owner, response_id: str | None) -> list[Stored]:
        """From a response towards its first ancestor. That one is used last, so it outlives those that need it."""
        chain = []
        while response_id is not None and (stored := self._use(owner, response_id)):
            chain.append(stored)
            response_id = stored.previous_id
        return chain

    def _use(self, owner: Owner, response_id: str) -> Stored | None:
        responses, key = self._by_tenant.get(owner.tenant), (owner, response_id)
        if responses is None or key not in responses:
            return None
        responses.move_to_end(key)
        return responses[key]
