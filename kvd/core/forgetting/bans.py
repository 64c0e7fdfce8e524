"""What may not enter RAM for now, and the notices that tell clients to drop their own copies of it."""

import itertools
from collections.abc import Iterable, Mapping

from kvd.core.requests.sessions import Call, Session
from kvd.protocol import Forget
from kvd.scope import EVERYTHING, Scope

_MAX_NOTICES = 64  # for each client; more become one for everything
_REPEAT_S = 1.0  # the socket drops messages for a client that does not read


class Bans:
    """A scope is banned for all while it is being erased, and for a client until that has confirmed its notice."""

    def __init__(self) -> None:
        self.erasing: list[Scope] = []
        self.too_old: Scope | None = None
        self._numbers = itertools.count(1)
        self._notices: dict[int, dict[Scope, int]] = {}  # by client, oldest first
        self._sent: dict[int, tuple[int, float]] = {}  # by client: the last notice's number, and when

    def applies(self, namespace: str, label: int, stored_at_s: int, client: int | None = None) -> bool:
        scopes = [*self.erasing, *([self.too_old] if self.too_old else []), *self._notices.get(client or -1, ())]
        return any(scope.has_namespace(namespace) and scope.has(label, stored_at_s) for scope in scopes)

    def notify(self, scope: Scope, clients: Iterable[int]) -> None:
        number = next(self._numbers)
        for client in clients:
            notices = self._notices.get(client, {})
            kept = {older: its_number for older, its_number in notices.items() if not _replaces(scope, older)}
            self._notices[client] = kept | {scope: number} if len(kept) < _MAX_NOTICES else {EVERYTHING: number}

    def unconfirmed(self, scope: Scope) -> list[int]:
        """The clients that may still have something of a scope that they were notified of."""
        return [client for client, notices in self._notices.items() if scope in notices or EVERYTHING in notices]

    def confirm(self, client: int, number: int) -> None:
        notices = self._notices.get(client, {})
        self._keep(client, [scope for scope, its_number in notices.items() if its_number != number])

    def greeted(self, session: Session) -> None:
        """A client of an earlier daemon is notified before anything is known of it."""
        notices = self._notices.get(session.client, {})
        self._keep(session.client, [scope for scope in notices if concerns(scope, session) and session.hello.notices])

    def client_gone(self, client: int) -> None:
        self._keep(client, [])

    def due(self, sessions: Mapping[int, Session], now_s: float) -> list[tuple[Call, Forget]]:
        """The notices to send. A client gets one at a time, so their numbers rise."""
        messages = []
        for client, notices in self._notices.items():
            scope, number = next(iter(notices.items()))
            sent_number, sent_s = self._sent.get(client, (0, 0.0))
            if client in sessions and (number != sent_number or now_s - sent_s > _REPEAT_S):
                self._sent[client] = number, now_s
                messages.append((Call(sessions[client].route, client, 0, "Forget", now_s), Forget(number, scope)))
        return messages

    def _keep(self, client: int, scopes: list[Scope]) -> None:
        self._sent.pop(client, None)
        if scopes:
            self._notices[client] = {scope: self._notices[client][scope] for scope in scopes}
        else:
            self._notices.pop(client, None)


def concerns(scope: Scope, session: Session) -> bool:
    return scope.has_namespace(session.hello.namespace)


def _replaces(scope: Scope, older: Scope) -> bool:
    return scope == older or None not in (scope.stored_before_s, older.stored_before_s)
