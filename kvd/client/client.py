"""The engine's handle on kvd. It checks the caller's arguments and leaves the work to background threads."""

import hashlib
import itertools
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import MappingProxyType
from typing import Self

import msgspec
import numpy as np

from kvd import protocol
from kvd.client.attachment import Attachment
from kvd.client.copying.cpu import CpuCopier
from kvd.client.copying.job import Copier
from kvd.client.groups import Group, Layout, all_below
from kvd.client.loads import Loader, Transfer, Wanted
from kvd.client.match import Match
from kvd.client.stores import Batch, Item, Storer, split
from kvd.errors import KvdError
from kvd.protocol import KEY_BYTES

_MAX_SOCKET_PATH_BYTES = 107


def make_copier(layouts: list[Layout]) -> Copier:
    if not any(layout.on_gpu for layout in layouts):
        return CpuCopier()
    if not all(layout.on_gpu for layout in layouts):
        raise ValueError("the groups of one client must all lie on one GPU, or all in host memory")
    try:
        from kvd.client.copying.cuda import CudaCopier
    except ImportError as error:
        raise KvdError(f"copying to a GPU needs CuPy: install the extra cu13, or cu12 on CUDA 12 ({error})") from None
    return CudaCopier(layouts)


def _team_number(team: str | None) -> int:
    if team is None:
        return secrets.randbits(63)
    return int.from_bytes(hashlib.sha256(team.encode()).digest()[:8]) >> 1


class Client:
    """Looks up, loads and stores the objects of `groups` in the daemon at `directory`.

    Only the waits and `close` block, and no method raises for an absent, slow or restarted daemon: lookups then miss
    and stores are dropped. The ranks of one tensor-parallel engine share one random `team`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        namespace: str,
        groups: Sequence[Group],
        *,
        model: str = "",
        team: str | None = None,
    ) -> None:
        if len(os.fsencode(protocol.socket_path(directory))) > _MAX_SOCKET_PATH_BYTES:
            raise KvdError(f"{directory} is too long a path: a socket's may have {_MAX_SOCKET_PATH_BYTES} bytes")
        layouts = [Layout(index, group, namespace) for index, group in enumerate(groups)]
        self._layouts = {layout.spec.name: layout for layout in layouts}
        if len(self._layouts) < len(layouts):
            raise ValueError("two cache groups have the same name")
        specs = [layout.spec for layout in layouts]
        hello = protocol.Hello(namespace, specs, _team_number(team), model[:1024], pid=os.getpid())
        try:
            msgspec.convert(msgspec.to_builtins(hello), protocol.Hello)
        except msgspec.ValidationError as error:
            raise ValueError(f"kvd cannot take this namespace or these groups: {error}") from None
        copier = make_copier(layouts)
        hello.node = copier.node
        self._closed = False
        self._attachment = Attachment(Path(directory).absolute(), hello, copier)
        self._loader = Loader(self._attachment, copier, layouts[0])
        self._storer = Storer(self._attachment, copier)

    @property
    def attached(self) -> bool:
        return self._attachment.session is not None

    def wait_attached(self, timeout_s: float) -> bool:
        return self._attachment.wait(timeout_s) is not None

    def wait_pinned(self, timeout_s: float) -> bool:
        """Wait until all of the pool is ready for copies at full speed. Copies work before that, more slowly."""
        deadline_s = time.monotonic() + timeout_s
        session = self._attachment.wait(timeout_s)
        return session is not None and session.pool.pinned.wait(deadline_s - time.monotonic())

    def lookup(self, chain: bytes, held: Mapping[str, Sequence[range]] = MappingProxyType({})) -> Future[Match]:
        """Find where `chain` can resume. `held` names the blocks of each group that the engine has itself."""
        blocks, rest = divmod(len(chain), KEY_BYTES)
        if rest or blocks > protocol.MAX_CHAIN_BLOCKS:
            raise ValueError(f"a chain is at most {protocol.MAX_CHAIN_BLOCKS} keys of {KEY_BYTES} bytes")
        ranges: list[list[tuple[int, int]]] = [[] for _ in self._layouts]
        for name, spans in held.items():
            if any(span and (span.start < 0 or span.step != 1) for span in spans):
                raise ValueError("held blocks must be ranges from 0 or later, with a step of 1")
            clipped = [(span.start, min(span.stop, blocks)) for span in spans]
            ranges[self._layout(name).index] = [(start, stop) for start, stop in clipped if start < stop]
        chain = bytes(chain)
        future: Future[Match] = Future()
        future.set_running_or_notify_cancel()
        match = Match(chain, list(self._layouts))
        session = self._attachment.session

        def resolve(request: int, reply: protocol.Reply | None) -> None:
            if session and isinstance(reply, protocol.Found):
                match._fill(session, request, reply)
            future.set_result(match)

        if session and blocks:
            session.connection.send(protocol.Lookup(chain, ranges), resolve)
        else:
            future.set_result(match)
        return future

    def load(self, match: Match, slots: Mapping[str, Sequence[tuple[int, int]]], after: int | None = None) -> Transfer:
        """Copy and validate the (block, slot) pairs of each group, from any tier, then release the match.

        `after` is the handle of a recorded CUDA event that must pass before the slots are written.
        """
        self._check_open()
        wanted = []
        for name, pairs in slots.items():
            layout = self._layout(name)
            columns = np.fromiter(itertools.chain.from_iterable(pairs), np.int64).reshape(len(pairs), 2).T.copy()
            layout.check_slots(columns[1])
            if len(pairs):
                if not all_below(columns[0], len(match.tiers[name])):
                    raise ValueError(f"the match has {len(match.tiers[name])} blocks; {name!r} asks for others")
                wanted.append(Wanted(layout, columns[0], columns[1]))
        return self._loader.load(match, wanted, after)

    def store(self, items: Sequence[Item], after: int | None = None) -> Future[int]:
        """Store those of the items that kvd lacks. Once the future is done, the slots may be reused.

        Its result is the number of objects that this call made visible. `after` is the handle of a recorded CUDA event
        that must pass before the slots are read.
        """
        self._check_open()
        by_group = defaultdict(list)
        for item in items:
            by_group[item.group].append(item)
        batches: list[Batch] = []
        for name, group_items in by_group.items():
            layout = self._layout(name)
            if layout.group.writes:
                batches += split(layout, group_items, first=not batches)
        return self._storer.store(batches, after)

    def supersede(self, group: str, keys: Sequence[bytes]) -> None:
        """Say that a newer snapshot of the same chat exists, so that these are evicted early."""
        self._check_open()
        if any(len(key) != KEY_BYTES for key in keys):
            raise ValueError(f"a key has {KEY_BYTES} bytes")
        for start in range(0, len(keys), protocol.MAX_BATCH_OBJECTS):
            self._storer.supersede(self._layout(group), b"".join(keys[start : start + protocol.MAX_BATCH_OBJECTS]))

    def close(self) -> None:
        """Finish the stores that were asked for, cut loads short, and detach. All futures are done afterwards."""
        self._closed = True
        self._storer.close()
        self._attachment.close()
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _layout(self, name: str) -> Layout:
        if name not in self._layouts:
            raise ValueError(f"there is no cache group {name!r}; this client has {list(self._layouts)}")
        return self._layouts[name]

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the client is closed")
