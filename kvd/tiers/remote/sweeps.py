"""Passes over all of kvd's keys on the server, to delete a scope or to make an age limit hold for what is there.

Only heads say whose an object is. An index beside them would not do, as the server may evict it before the objects.
"""

import logging
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from kvd.core.tier import Erased
from kvd.scope import Scope
from kvd.tenants import UNLABELLED
from kvd.tiers.remote import values
from kvd.tiers.remote.servers import Command, Servers, Unavailable
from kvd.tiers.remote.values import Lifetime
from kvd.tiers.workers import Abandoned, Job, Lane, Steps, Workers
from shm.headers import Header

log = logging.getLogger(__name__)

_RETRY_S = 60.0


class Sweeps:
    """`writing` is a live view of the objects that this daemon is sending."""

    def __init__(
        self,
        servers: Servers,
        workers: Workers,
        lifetime: Lifetime,
        writing: Collection[Header],
        ended: Callable[[Erased], None],
    ) -> None:
        self._servers, self._workers, self._lifetime = servers, workers, lifetime
        self._writing, self._ended = writing, ended
        self._waiting: dict[int, Scope] = {}
        self._now_s = 0.0
        self._ages_due_s = math.inf if lifetime.max_age_s is None else -math.inf

    def erase(self, ticket: int, scope: Scope) -> None:
        self._waiting[ticket] = scope

    def poll(self, now_s: float) -> None:
        self._now_s = now_s
        for ticket, scope in list(self._waiting.items()):
            if not any(map(scope.covers, self._writing)):
                del self._waiting[ticket]
                self._start(partial(_none_left_if_in, scope), partial(self._erased, ticket))
        if now_s >= self._ages_due_s and self._servers.healthy:
            self._ages_due_s = math.inf
            self._start(self._lifetime.left_s, self._aged)
        self._workers.poll(now_s)

    def close(self) -> None:
        self._workers.close(0.5)

    def _start(self, left_s: Callable[[Header], int | None], done: Callable[[Any], None]) -> None:
        self._workers.submit(Lane.QUICK, Job(self._sweep(left_s), done))

    def _sweep(self, left_s: Callable[[Header], int | None]) -> Steps[tuple[int, int]]:
        """Gives each object the life that `left_s` says, if it says one. Counts those deleted, and the unlabelled.

        Values without a readable head are deleted too, since they may be anybody's.
        """
        deleted = unlabelled = 0
        for names in self._servers.scan(values.PATTERN):
            unfinished = {(header.key, header.generation) for header in list(self._writing)}
            found = {name: part for name in names if (part := values.parse_name(name)) and part not in unfinished}
            keys = list({key for key, _ in found.values()})
            headers = dict(zip(keys, (yield from values.headers(self._servers, keys)), strict=True))
            commands: list[Command] = []
            for name, (key, generation) in found.items():
                if isinstance(header := headers[key], Exception):
                    raise header
                if header is None or generation not in (None, header.generation):
                    commands.append(("UNLINK", name))
                elif (life_s := left_s(header)) is not None:
                    commands.append(("EXPIRE", name, life_s) if life_s > 0 else ("UNLINK", name))
                    if life_s <= 0 and generation is None:
                        deleted += 1
                        unlabelled += header.tenant == UNLABELLED
            for reply in (yield from self._servers.run(commands)):
                if isinstance(reply, Exception):
                    raise reply
            yield
        return deleted, unlabelled

    def _erased(self, ticket: int, result: Any) -> None:
        failed = isinstance(result, Exception)
        self._ended(Erased(ticket, 0, 0, self._describe(result)) if failed else Erased(ticket, *result))

    def _aged(self, result: Any) -> None:
        if isinstance(result, Exception):
            log.warning("max-age does not hold yet for older objects, since %s", self._describe(result))
            self._ages_due_s = self._now_s + _RETRY_S

    def _describe(self, error: Exception) -> str:
        address = self._servers.address
        if isinstance(error, Unavailable | Abandoned):
            return f"the remote tier {address} does not answer"
        return f"the remote tier {address} failed: {address.redact(str(error))}"


def _none_left_if_in(scope: Scope, header: Header) -> int | None:
    return 0 if scope.covers(header) else None
