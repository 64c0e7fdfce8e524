"""Follows which objects of a client's groups lie in RAM and on disk."""

from concurrent.futures import Future
from typing import NamedTuple

from kvd import protocol
from kvd.client.link.attachment import Attachment, Session


class Change(NamedTuple):
    group: str
    tier: str
    present: bool
    keys: bytes
    """Concatenated."""


class Update(NamedTuple):
    changes: list[Change]
    """In the order of time. One may repeat what is already so."""
    is_reset: bool
    """All that was known is void. This update and the next ones list what kvd has."""
    is_current: bool
    """Nothing more waits to be read. It is never so without a daemon."""
    has_daemon: bool = True


class Feed:
    def __init__(self, attachment: Attachment, names: list[str]) -> None:
        self._attachment = attachment
        self.groups = names
        self._session: Session | None = None
        self._request = protocol.Watch()

    def read(self) -> Future[Update]:
        """What has happened since the last update, whose future must be done."""
        future: Future[Update] = Future()
        future.set_running_or_notify_cancel()
        session = self._attachment.session

        def resolve(_: int, reply: protocol.Reply | None) -> None:
            if not isinstance(reply, protocol.Changed):
                had_daemon, self._session = self._session is not None, None
                future.set_result(Update([], is_reset=had_daemon, is_current=False, has_daemon=False))
                return
            self._session, self._request = session, protocol.Watch(reply.since, reply.listing)
            changes = [
                Change(self.groups[each.group], protocol.TIER_NAMES[each.tier], each.present, each.keys)
                for each in reply.changes
            ]
            future.set_result(Update(changes, reply.is_reset, reply.is_current))

        if session is None:
            resolve(0, None)
        else:
            session.connection.send(self._request if session is self._session else protocol.Watch(), resolve)
        return future
