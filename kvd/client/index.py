"""The half of the client that needs no memory: it looks up, and tells kvd what is wanted."""

import hashlib
import logging
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import msgspec

from kvd import protocol
from kvd.client.copying.job import Copier
from kvd.client.feed import Feed
from kvd.client.forgetting import Forgetting, OnForget
from kvd.client.groups import check_window, count_keys
from kvd.client.link.attachment import Attachment
from kvd.client.link.connection import Connection
from kvd.client.match import Match
from kvd.client.transfers.prefetching import Prefetcher
from kvd.errors import KvdError
from kvd.protocol import KEY_BYTES
from kvd.resuming import GroupRule, ResumeRule

_MAX_SOCKET_PATH_BYTES = 107
_MAX_LOOKUP_KEYS = (protocol.MAX_REQUEST_BYTES - (64 << 10)) // KEY_BYTES
_NOTHING: Mapping[str, Any] = MappingProxyType({})
_log = logging.getLogger("kvd.client")


def _team_number(team: str) -> int:
    return int.from_bytes(hashlib.sha256(team.encode()).digest()[:8]) >> 1


def _without_repeats(keys: list[bytes]) -> list[bytes | int]:
    """Groups often have the same keys, which a lookup then carries once."""
    return [keys.index(entry) if keys.index(entry) < group else entry for group, entry in enumerate(keys)]


class Index:
    """Looks up the objects of `groups` in the daemon at `directory`, for a process that has none of their memory.

    It attaches once a `Client` with these groups has, from which kvd takes their sizes. Its matches hold no lease.
    Only the waits and `close` block, and no method raises for an absent, slow or restarted daemon.
    `on_forget` is called on a thread of the library, and must not block. All clients of one engine share one random
    `team`, by which kvd counts them as one.
    """

    _leases = False

    def __init__(
        self,
        directory: str | os.PathLike[str],
        namespace: str,
        groups: Sequence[GroupRule],
        *,
        model: str = "",
        team: str | None = None,
        on_forget: OnForget | None = None,
    ) -> None:
        specs = [protocol.GroupSpec(g.name, g.kind, 0, 1, g.window_blocks, g.block_tokens) for g in groups]
        self._attach(directory, self._introduce(directory, namespace, specs, model, team), None, on_forget)
        self._attachment.start()

    def _introduce(
        self,
        directory: str | os.PathLike[str],
        namespace: str,
        specs: list[protocol.GroupSpec],
        model: str,
        team: str | None,
    ) -> protocol.Hello:
        if len(os.fsencode(protocol.socket_path(directory))) > _MAX_SOCKET_PATH_BYTES:
            raise KvdError(f"{directory} is too long a path: a socket's may have {_MAX_SOCKET_PATH_BYTES} bytes")
        self._names = [spec.name for spec in specs]
        if len(set(self._names)) < len(specs):
            raise ValueError("two cache groups have the same name")
        self.team = secrets.token_hex(16) if team is None else team
        hello = protocol.Hello(namespace, specs, _team_number(self.team), model[:1024], pid=os.getpid())
        try:
            msgspec.convert(msgspec.to_builtins(hello), protocol.Hello)
        except msgspec.ValidationError as error:
            raise ValueError(f"kvd cannot take this namespace or these groups: {error}") from None
        for spec in specs:
            check_window(spec.kind, spec.window_blocks)
        self.rule = ResumeRule(specs)
        return hello

    def _attach(
        self,
        directory: str | os.PathLike[str],
        hello: protocol.Hello,
        copier: Copier | None,
        on_forget: OnForget | None,
    ) -> None:
        hello.notices, hello.forgets = True, on_forget is not None
        self._on_forget = on_forget or Forgetting.done
        self._closed = False
        self.directory, self.namespace, self.model = Path(directory).absolute(), hello.namespace, hello.model
        self._attachment = Attachment(self.directory, hello, copier, self._notified)
        self._prefetcher = Prefetcher(self._attachment)

    @property
    def attached(self) -> bool:
        return self._attachment.session is not None

    @property
    def speeds(self) -> Sequence[protocol.TierSpeed]:
        """One for each tier below RAM, as of the latest lookup or fetch."""
        return session.speeds if (session := self._attachment.session) else ()

    @property
    def speeds_at_s(self) -> float:
        """When `speeds` came, by `time.monotonic`."""
        return session.speeds_at_s if (session := self._attachment.session) else 0.0

    @property
    def ram_bytes(self) -> int:
        """The size of the daemon's pool, or 0 without a daemon."""
        return session.pool_bytes if (session := self._attachment.session) else 0

    @property
    def object_bytes(self) -> Sequence[int]:
        """For each group, or nothing without a daemon."""
        return session.object_bytes if (session := self._attachment.session) else ()

    def wait_attached(self, timeout_s: float) -> bool:
        return self._attachment.wait(timeout_s) is not None

    def lookup(
        self,
        chain: bytes | Mapping[str, bytes],
        held: Mapping[str, Sequence[range]] = _NOTHING,
        *,
        loose: Mapping[str, bytes] = _NOTHING,
        count: bool = True,
        remote: bool = True,
    ) -> Future[Match]:
        """Find where a prompt can resume, given one chain for all groups or one for each.

        `held` names the blocks of each group that the engine has itself, and `loose` further keys to locate. Without
        `count`, the lookup changes neither kvd's counters nor what it evicts. Without `remote`, it passes over the
        remote tier, and so never waits for a network.
        """
        if isinstance(chain, Mapping):
            chains = self._by_group(chain)
        elif max(self.rule.blocks_per_position) > 1:
            raise ValueError("groups whose blocks differ in size need a chain each")
        else:
            chains = [bytes(chain)] * len(self._names)
        others = self._by_group(loose)
        ranges: list[list[tuple[int, int]]] = [[] for _ in self._names]
        for name, spans in held.items():
            if any(span and (span.start < 0 or span.step != 1) for span in spans):
                raise ValueError("held blocks must be ranges from 0 or later, with a step of 1")
            blocks = len(chains[self._number(name)]) // KEY_BYTES
            clipped = [(span.start, min(span.stop, blocks)) for span in spans]
            ranges[self._number(name)] = [(start, stop) for start, stop in clipped if start < stop]
        request = protocol.Lookup(b"", ranges, _without_repeats(chains), lease=self._leases, count=count, remote=remote)
        request.loose = _without_repeats(others) if any(others) else []
        counts = [count_keys(entry) for entry in request.chains + request.loose if isinstance(entry, bytes)]
        if max(counts) > protocol.MAX_CHAIN_BLOCKS or sum(counts) > _MAX_LOOKUP_KEYS:
            raise ValueError(
                f"a chain is at most {protocol.MAX_CHAIN_BLOCKS} keys, and a lookup has at most {_MAX_LOOKUP_KEYS}"
            )
        future: Future[Match] = Future()
        future.set_running_or_notify_cancel()
        match = Match(self._names, chains, others, self.rule.position_tokens)
        session = self._attachment.session

        def resolve(request: int, reply: protocol.Reply | None) -> None:
            if session and isinstance(reply, protocol.Found):
                session.note_speeds(reply.speeds)
                match._fill(session, request, reply)
            future.set_result(match)

        if session and any(counts):
            session.connection.send(request, resolve)
        else:
            future.set_result(match)
        return future

    def prefetch(self, keys: Mapping[str, bytes], for_s: float = math.inf) -> Future[int]:
        """Bring these objects of each group from the lower tiers into RAM. The future gives how many arrived there.

        No further reads begin once it has read for `for_s`, or once the future is cancelled.
        """
        self._check_open()
        return self._prefetcher.prefetch(self._by_group(keys), for_s)

    def touch(self, keys: Mapping[str, bytes], retain_s: float | None = None) -> None:
        """Count these objects of each group as used. With `retain_s`, RAM evicts them last for so long; 0 ends that."""
        if retain_s is not None and not 0 <= retain_s <= protocol.MAX_RETAIN_S:
            raise ValueError(f"objects can be retained for 0 to {protocol.MAX_RETAIN_S} s, not {retain_s}")
        for group, batch in self._batches(keys):
            self._tell(protocol.Touch(group, batch, retain_s))

    def supersede(self, group: str, keys: Sequence[bytes]) -> None:
        """Say that a newer snapshot of the same chat exists, so that these are evicted early."""
        if any(len(key) != KEY_BYTES for key in keys):
            raise ValueError(f"a key has {KEY_BYTES} bytes")
        for number, batch in self._batches({group: b"".join(keys)}):
            self._tell(protocol.Supersede(number, batch))

    def watch(self) -> Feed:
        """Follow which objects of these groups enter and leave RAM and the disk, whoever stores them."""
        return Feed(self._attachment, self._names)

    def close(self) -> None:
        """Detach. All futures are done afterwards."""
        self._closed = True
        self._attachment.close()
        self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _tell(self, request: protocol.Message) -> None:
        self._after_stores(partial(self._attachment.tell, request))

    def _after_stores(self, action: Callable[[], object]) -> None:
        action()

    def _notified(self, connection: Connection, notice: protocol.Forget) -> None:
        confirm = partial(connection.send, protocol.Forgotten(notice.notice))
        try:
            self._on_forget(Forgetting(notice.scope, partial(self._after_stores, confirm)))
        except Exception:
            _log.exception("the engine could not forget, so `kvd evict` will fail")

    def _batches(self, keys: Mapping[str, bytes]) -> Iterator[tuple[int, bytes]]:
        self._check_open()
        step = protocol.MAX_BATCH_OBJECTS * KEY_BYTES
        for group, column in enumerate(self._by_group(keys)):
            for start in range(0, len(column), step):
                yield group, column[start : start + step]

    def _by_group(self, keys: Mapping[str, bytes]) -> list[bytes]:
        columns = [b""] * len(self._names)
        for name, column in keys.items():
            count_keys(column)
            columns[self._number(name)] = bytes(column)
        return columns

    def _number(self, name: str) -> int:
        if name not in self._names:
            raise ValueError(f"there is no cache group {name!r}; this client has {self._names}")
        return self._names.index(name)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the client is closed")
