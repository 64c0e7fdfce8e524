"""The text process's handle on the engine's process."""

import asyncio
import contextlib
import itertools
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Self

import msgspec
import zmq
import zmq.asyncio

from inferd.config import EngineConfig
from inferd.engine.lifeline import BEAT, link_address
from inferd.engine.messages import (
    Answer,
    EngineInfo,
    Forgot,
    FromEngine,
    GivePixels,
    Output,
    Outputs,
    Pixels,
    Request,
    ResetPrefixCache,
    Shutdown,
    Stats,
    Stop,
    ToEngine,
    WantPixels,
    encode_to_engine,
)
from inferd.errors import StartupError
from kvd.scope import Scope

ENGINE_MODULE = "inferd.engine"
SHUTDOWN_TIMEOUT_S = 20.0
STALL_S = 25.0
"""An engine that has made no progress for so long is taken to hang."""

PixelSource = Callable[[int], Awaitable[Pixels]]
"""Makes the pixels of one of a request's images, by its index."""


class EngineDeadError(Exception):
    """The engine's process has ended."""


class _Unread:
    """One request's outputs. Those that pile up are joined, so that a loop that has fallen behind can catch up."""

    def __init__(self, pixels: PixelSource | None = None) -> None:
        self.pixels = pixels
        self._queue: asyncio.Queue[Output | Exception] = asyncio.Queue()
        self._last: Output | None = None

    def add(self, output: Output) -> None:
        if self._last is None or self._queue.empty() or self._last.finish or output.finish == "error":
            self._queue.put_nowait(output)
            self._last = output
            return
        self._last.tokens += output.tokens
        self._last.finish = output.finish
        if self._last.logprobs is not None:
            self._last.logprobs += output.logprobs or ()

    def fail(self, error: Exception) -> None:
        self._queue.put_nowait(error)

    async def take(self) -> Output:
        if isinstance(taken := await self._queue.get(), Exception):
            raise taken
        return taken


class EngineClient:
    """Make one with `start`. Once `failure` is done the engine is gone, and its result says why."""

    info: EngineInfo
    _stats: Stats

    def __init__(self, process: asyncio.subprocess.Process, link: zmq.asyncio.Socket, lifeline: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[str] = loop.create_future()
        self._ready: asyncio.Future[EngineInfo] = loop.create_future()
        self.on_forget: list[Callable[[Scope], None]] = []
        """Called on the loop when kvd erases a scope."""
        self._process = process
        self._link = link
        self._lifeline = lifeline
        self._streams: dict[int, _Unread] = {}
        self._calls: dict[int, asyncio.Future[None]] = {}
        self._progress_s = time.monotonic()
        self._last_words = b""
        self._call_ids = itertools.count()
        self._tasks = {loop.create_task(self._receive()), loop.create_task(self._watch())}
        loop.add_reader(lifeline.fileno(), self._read_lifeline)

    @classmethod
    async def start(cls, config: EngineConfig) -> Self:
        """Starts the engine and waits until it is ready. Raises `StartupError`."""
        # The folder keeps other users out. It is removed once the engine is ready, or by the engine if we die.
        folder = tempfile.mkdtemp(prefix="inferd-")
        link = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        link.hwm = link.linger = 0  # The server's admission limit bounds these queues.
        with link_address(folder) as address:
            link.bind(address)
        # The engine ends when its stdin closes. It writes there that it makes progress, and why it ends if it fails.
        lifeline, far_end = socket.socketpair()
        lifeline.setblocking(False)
        with far_end:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", ENGINE_MODULE, msgspec.json.encode(config).decode(), folder),
                stdin=far_end.fileno(),
                start_new_session=True,  # A terminal's Ctrl-C is for the server, which then drains.
            )
        self = cls(process, link, lifeline)
        try:
            either: list[asyncio.Future] = [self._ready, self.failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self.failure.done():
                raise StartupError(self.failure.result())
        except BaseException:
            await self.close()
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self.info = self._ready.result()
        return self

    async def generate(self, request: Request, pixels: PixelSource | None = None) -> AsyncGenerator[Output, None]:
        """Yields outputs up to the one with `finish`. Closing it earlier cancels the request.

        A request with images needs `pixels`. Whatever that raises cancels the request, and is raised here.
        """
        if self.failure.done():
            yield Output(request.id, [], "error", self.failure.result())
            return
        unread = self._streams[request.id] = _Unread(pixels)
        self._send(request)
        given = 0
        try:
            while True:
                output = await unread.take()
                given += len(output.tokens)
                if output.finish:
                    self._streams.pop(request.id, None)
                yield output
                if output.finish:
                    return
        finally:
            self.stop(request.id, given)

    def stop(self, request_id: int, kept_tokens: int) -> None:
        """Ends a request of which the client keeps so many tokens. Its generator must not be read further."""
        if self._streams.pop(request_id, None) is not None:
            self._send(Stop(request_id, kept_tokens))

    @property
    def stats(self) -> Stats:
        """As last reported. Requests that an engine in a long step has not yet seen count as waiting."""
        waiting = max(self._stats.waiting, len(self._streams) - self._stats.running)
        return msgspec.structs.replace(self._stats, waiting=waiting)

    @property
    def silent_s(self) -> float:
        """The time since the engine last made progress. An idle engine does so each second."""
        return time.monotonic() - self._progress_s

    @property
    def is_stalled(self) -> bool:
        return self.silent_s > STALL_S

    async def reset_prefix_cache(self) -> None:
        """Returns when the stores under way are in kvd and the engine's own cache is empty."""
        if self.failure.done():
            raise EngineDeadError(self.failure.result())
        call = next(self._call_ids)
        answer = self._calls[call] = asyncio.get_running_loop().create_future()
        self._send(ResetPrefixCache(call))
        try:
            await answer
        finally:
            del self._calls[call]

    async def close(self) -> None:
        if self._ready.done() and not self.failure.done():
            self._send(Shutdown())
        else:
            self._lifeline.shutdown(socket.SHUT_WR)
        try:
            await asyncio.wait_for(self._process.wait(), SHUTDOWN_TIMEOUT_S)
        except TimeoutError:
            self._process.kill()
            await self._process.wait()
        self._fail("the engine was shut down")
        for task in self._tasks:
            task.cancel()
        self._link.close()
        asyncio.get_running_loop().remove_reader(self._lifeline.fileno())
        self._lifeline.close()

    def _send(self, message: ToEngine) -> None:
        if not self.failure.done():
            self._link.send(encode_to_engine(message))

    async def _receive(self) -> None:
        decoder = msgspec.msgpack.Decoder(FromEngine)
        while True:
            match decoder.decode(await self._link.recv()):
                case Outputs(outputs):
                    for output in outputs:
                        if (unread := self._streams.get(output.id)) is not None:
                            unread.add(output)
                case WantPixels() as wanted:
                    self._tasks.add(task := asyncio.create_task(self._give_pixels(wanted)))
                    task.add_done_callback(self._tasks.discard)
                case Stats() as stats:
                    self._stats = stats
                case Forgot(scope):
                    for listener in self.on_forget:
                        listener(scope)
                case Answer(call):
                    if (answer := self._calls.get(call)) and not answer.done():
                        answer.set_result(None)
                case EngineInfo() as info:
                    self._progress_s = time.monotonic()
                    self._ready.set_result(info)

    async def _give_pixels(self, wanted: WantPixels) -> None:
        if (unread := self._streams.get(wanted.id)) is None:
            return
        try:
            assert unread.pixels is not None
            self._send(GivePixels(wanted.id, wanted.image, await unread.pixels(wanted.image)))
        except Exception as error:
            unread.fail(error)

    def _read_lifeline(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._lifeline.recv(1 << 16):
                self._progress_s = time.monotonic()
                self._last_words += data.replace(BEAT, b"")
            asyncio.get_running_loop().remove_reader(self._lifeline.fileno())

    async def _watch(self) -> None:
        status = await self._process.wait()
        self._read_lifeline()
        cause = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        self._fail(self._last_words.decode(errors="replace") or f"the engine's process {cause}")

    def _fail(self, message: str) -> None:
        if self.failure.done():
            return
        self.failure.set_result(message)
        for request_id, unread in self._streams.items():
            unread.add(Output(request_id, [], "error", message))
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(EngineDeadError(message))
