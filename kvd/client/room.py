"""Room in the pool for the next store's first batch, so that its copy need not wait for the daemon."""

import logging
from concurrent.futures import Future
from typing import NamedTuple

from kvd import protocol
from kvd.client.attachment import Session
from kvd.client.copying.job import ExtentError, Placement, objects_per_job
from kvd.client.groups import Layout
from shm.headers import PAGE_BYTES

_FIRST_BATCH_BYTES = 128 << 20
"""Its copy lasts until the daemon has answered for the second."""
_log = logging.getLogger("kvd.client")


def first_batch_objects(layout: Layout) -> int:
    padded_bytes = -(-layout.spec.object_bytes // PAGE_BYTES) * PAGE_BYTES
    return max(1, min(objects_per_job(layout), _FIRST_BATCH_BYTES // padded_bytes))


class _Asked(NamedTuple):
    session: Session
    layout: Layout
    request: int
    placement: Future[Placement | None]


class PreparedRoom:
    """Used by one thread. Both methods take a store's first batch, and do nothing unless that is a full one."""

    def __init__(self) -> None:
        self._asked: _Asked | None = None

    def take(self, session: Session, layout: Layout, count: int) -> tuple[int, Placement] | None:
        """The id of the `Prepare`, which the caller must end, and the room."""
        if self._asked is None or count < first_batch_objects(layout):
            return None
        asked, self._asked = self._asked, None
        # The room of an earlier session was freed by this one's `Hello`.
        if asked.session is not session:
            return None
        if asked.layout is not layout:
            session.connection.release(asked.request)
            return None
        placement = asked.placement.result()
        return (asked.request, placement) if placement else None

    def ask(self, session: Session, layout: Layout, count: int) -> None:
        """For a later store like this one. The ranks of a team must write to the same room, so they get none."""
        if self._asked and self._asked.session is session:
            return
        whole = layout.local_parts == layout.spec.parts
        if not whole or count < first_batch_objects(layout) or count * layout.local_bytes > session.prepare_bytes:
            return
        placement: Future[Placement | None] = Future()

        def place(request: int, reply: protocol.Reply | None) -> None:
            found = None
            try:
                if isinstance(reply, protocol.Reserved) and len(reply.objects.indices) == 4 * count:
                    found = Placement(reply.objects, layout, session.pool, count)
            except (ExtentError, ValueError) as error:
                _log.error("kvd prepared room that cannot be used: %r", error)
            if not found:
                session.connection.release(request)
            placement.set_result(found)

        request = session.connection.send(protocol.Prepare(layout.index, count), place)
        self._asked = _Asked(session, layout, request, placement)
