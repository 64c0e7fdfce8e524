"""One HTTP request from its arrival to its last byte: who sent it, what it holds, and what is logged of it."""

import asyncio
import contextlib
import re
import threading
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

from aiohttp import web

from inferd.api.decoding import count_value_starts
from inferd.api.errors import ApiError
from inferd.api.gate import connections
from inferd.api.gate.access import Caller
from inferd.api.gate.budget import Budget, Share
from inferd.api.gate.workers import IMAGE_LANES, Workers, lane_of
from inferd.api.monitoring.timeline import Timeline
from inferd.images.sent import MAX_IMAGES_BYTES
from inferd.text.effort import effort
from inferd.text.errors import InputError
from kvd.tenants import tenant_label

MAX_BODY_BYTES = 16 << 20
"""Beside its images."""
UPLOADS_BYTES = 256 << 20
HELD_BYTES = 1 << 30
_VALUE_BYTES = 32
"""What a JSON value weighs beside its text, once it is an object."""
_SLICE_BYTES = 256 << 10
_GIVEN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)

T = TypeVar("T")
_current: ContextVar["Exchange"] = ContextVar("exchange")


class _HeavierError(Exception):
    """The work belongs in a slower lane."""


@dataclass(frozen=True)
class Pending(Generic[T]):
    """From work that has to wait, and must not keep its thread meanwhile. `wait` gives the rest of the work."""

    wait: Callable[[], Awaitable[Callable[[], T]]]


class Commons:
    """What all requests draw on."""

    def __init__(self, max_connections: int) -> None:
        self.connections = connections.Connections(max_connections)
        self.uploads = Budget(UPLOADS_BYTES, "uploads")
        self.held = Budget(HELD_BYTES, "requests and their unsent replies")
        self.workers = Workers()
        self.image_workers = Workers(IMAGE_LANES)

    def close(self) -> None:
        self.workers.close()
        self.image_workers.close()


class Exchange:
    def __init__(self, request: web.Request, commons: Commons) -> None:
        given_id = request.headers.get("X-Request-Id", "")
        self.id = given_id if _GIVEN_ID.fullmatch(given_id) else uuid.uuid4().hex
        self.arrival_s = time.perf_counter()
        self.caller = Caller()
        self.workers = commons.workers
        self.held = Share(commons.held, self.end)
        self.sequences: list[Timeline] = []
        self.status: int | None = None
        """Set once the client is given one."""
        self.error_code: str | None = None
        self._request = request
        self._commons = commons
        self._connection = commons.connections.of(request)
        self._scope = asyncio.timeout(None)
        self._ending: ApiError | None = None
        self._over = threading.Event()
        self._body_bytes = self._image_bytes = self._weight_bytes = 0

    @staticmethod
    def current() -> "Exchange":
        """That of the request whose handler calls this, on the loop or in a worker's thread."""
        return _current.get()

    @staticmethod
    def find() -> "Exchange | None":
        return _current.get(None)

    @property
    def tenant(self) -> str:
        """Empty where all callers share one cache."""
        return self.caller.tenant

    def salt(self, cache_salt: str | None) -> str:
        """Only requests for which this is equal may share anything that is cached."""
        return self.caller.secret + (cache_salt or "")

    def sent_salt(self, salt: str) -> str:
        """Undoes `salt`."""
        return salt.removeprefix(self.caller.secret)

    def tenant_label(self, salt: str) -> int:
        """For a result of `salt`. `kvd evict --tenant` then takes the key or the cache_salt as it was sent."""
        return tenant_label(self.tenant, self.sent_salt(salt))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Within it, `end` interrupts whatever is awaited and raises its error."""
        token = _current.set(self)
        self._connection.serve()
        try:
            async with self._scope:
                yield
        except TimeoutError:
            if self._ending is None:
                raise
            raise self._ending from None
        finally:
            self._over.set()
            _current.reset(token)
            self.held.close()
            self._connection.await_request(in_body=not self._request.content.is_eof())

    def abort(self) -> None:
        self._connection.abort()

    def end(self, error: ApiError) -> None:
        if self._ending is None and not self._over.is_set():
            self._ending = error
            self._scope.reschedule(0)

    async def prepare(self, work: Callable[[bytes], T | Pending[T]], takes_images: bool = False) -> T:
        """Reads the body, and has a thread do `work` on it. What comes of it counts as held until the request ends.

        With `takes_images` the body may be larger, and `work` must call `set_images_aside`.
        """
        chunks: list[bytes] = []
        with contextlib.closing(Share(self._commons.uploads, self.end)) as upload, contextlib.ExitStack() as leaving:
            leaving.callback(chunks.clear)  # A refusal's traceback would keep them until the next full collection.
            most_bytes = MAX_IMAGES_BYTES if takes_images else MAX_BODY_BYTES
            self._weight_bytes = await self._read_body(upload, chunks, most_bytes)
            self._body_bytes = upload.held_bytes
            with effort(self._over):
                while True:
                    with contextlib.suppress(_HeavierError):
                        prepared = await self.workers.run(self._weight_bytes, lambda: work(b"".join(chunks)))
                        break
            weight_bytes = max(0, self._weight_bytes - self._image_bytes)
            # Bodies with more values than this are refused, or are token ids, which are kept packed.
            self.held.take(min(weight_bytes, 2 * MAX_BODY_BYTES) + self._image_bytes)
        if not isinstance(prepared, Pending):
            return prepared
        with effort(self._over):
            return await self.workers.run(weight_bytes, await prepared.wait())

    def set_images_aside(self, sent_bytes: int, stored_bytes: int = 0) -> None:
        """For `work`: so much of the body, and of what `weigh` was told of, is images. The rest has the usual limit."""
        _check_size(self._body_bytes - sent_bytes, MAX_BODY_BYTES, " beside its images")
        self._image_bytes = sent_bytes + stored_bytes

    async def work_on_image(self, weight_pixels: int, work: Callable[[], T]) -> T:
        """It may be called from any task, and the work is abandoned when the request ends."""
        with effort(self._over):
            return await self._commons.image_workers.run(weight_pixels, work)

    def weigh(self, parts: Iterable[bytes]) -> None:
        """For `work` that is about to decode stored JSON too. If that takes a slower lane, it starts again there."""
        lane, self._weight_bytes = lane_of(self._weight_bytes), max(self._weight_bytes, sum(map(_weight_of, parts)))
        if lane_of(self._weight_bytes) > lane:
            raise _HeavierError

    async def write(self, response: web.StreamResponse, data: bytes) -> None:
        """Much data goes out in slices, so that it is never copied whole, and counts as held until it has."""
        if len(data) <= _SLICE_BYTES:
            return await response.write(data)
        self.held.take(len(data))
        for start in range(0, len(data), _SLICE_BYTES):
            await response.write(data[start : start + _SLICE_BYTES])
            await asyncio.sleep(0)
        self.held.give_back(len(data))

    async def deliver(self, response: web.StreamResponse) -> web.StreamResponse:
        """Leaves a small body to aiohttp, and sends a large one through `write`."""
        body = response.body if isinstance(response, web.Response) else None
        if not isinstance(body, bytes) or len(body) <= _SLICE_BYTES:
            return response
        self.held.give_back(self.held.held_bytes)  # What the body was made from is gone.
        sliced = web.StreamResponse(status=response.status, headers=response.headers)
        sliced.content_length = len(body)
        await sliced.prepare(self._request)
        await self.write(sliced, body)
        return sliced

    async def _read_body(self, upload: Share, chunks: list[bytes], most_bytes: int) -> int:
        """Fills `chunks`, and gives their weight."""
        _check_size(self._request.content_length or 0, most_bytes)
        loop, weight_bytes, due_bytes = asyncio.get_running_loop(), 0, 0
        self._connection.await_upload()
        try:
            async with asyncio.timeout(None) as patience:
                while True:
                    if upload.held_bytes >= due_bytes:
                        due_bytes = upload.held_bytes + connections.MIN_PROGRESS_BYTES
                        patience.reschedule(loop.time() + connections.STALL_S)
                    if not (chunk := await self._request.content.readany()):
                        return weight_bytes
                    _check_size(upload.held_bytes + len(chunk), most_bytes)
                    upload.take(len(chunk))
                    chunks.append(chunk)
                    weight_bytes += _weight_of(chunk)
                    if not self._request.content.at_eof():
                        await asyncio.sleep(0)  # A compressed body has its next chunk ready at once.
        except TimeoutError:
            pace = f"{connections.MIN_PROGRESS_BYTES} bytes in {connections.STALL_S:g} s"
            raise ApiError(408, f"the body stopped arriving: less than {pace}", "upload_stalled") from None
        except web.RequestPayloadError:
            raise InputError(None, "the body's transfer or content encoding is broken") from None
        finally:
            self._connection.serve()


def _weight_of(data: bytes) -> int:
    """Counts what may begin a value within strings too, which errs on the safe side."""
    return len(data) + _VALUE_BYTES * count_value_starts(data)


def _check_size(size_bytes: int, most_bytes: int, remark: str = "") -> None:
    if size_bytes > most_bytes:
        raise ApiError(413, f"the body is larger than the limit of {most_bytes} bytes{remark}", "body_too_large")
