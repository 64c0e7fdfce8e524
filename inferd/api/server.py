"""The server's life: bind, load, serve, drain."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from aiohttp import http, web

from inferd.api.app import App
from inferd.api.model import TextModel
from inferd.api.routes import Routes
from inferd.api.settings import ServerSettings
from inferd.config import EngineConfig
from inferd.engine.client import EngineClient, EngineDeadError
from inferd.errors import StartupError
from inferd.text.tokenizer import Tokenizer
from kvd.notify import notify, watchdog_interval_s

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S = 60.0
_BACKLOG = 2048
_ENGINE_VERDICT_S = 15.0
_LAST_WRITES_S = 2.0


async def serve(config: EngineConfig, settings: ServerSettings) -> None:
    """Returns after a signal. Raises `StartupError`, or `EngineDeadError` if the engine fails later."""
    started_s = time.monotonic()
    listener = _listen(settings.host, settings.port)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    app = App(settings.api_keys)
    logging.getLogger("aiohttp.server").addFilter(_is_not_the_clients_fault)
    runner = web.AppRunner(app.web, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WRITES_S)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    try:
        loading = asyncio.create_task(_load(config, settings))
        await _first_of(loading, signals.get())
        if loading.cancelled():
            return
        engine, model = loading.result()
        try:
            app.open(Routes(engine, model, app.metrics, settings.model_names, settings.max_queued))
            gc.freeze()  # Otherwise each full collection walks all that was loaded, and every stream stalls.
            host, port = listener.getsockname()[:2]
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            log.info("serving %r at %s, ready in %.1f s", settings.model_names[0], url, time.monotonic() - started_s)
            notify("READY=1")
            await _first_of(signals.get(), _feed_watchdog(engine))
            notify("STOPPING=1")
            app.close()
            if not app.idle.is_set() and not engine.failure.done():
                log.info(
                    "finishing the requests in flight, for up to %.0f s; signal again to end them", DRAIN_TIMEOUT_S
                )
                await _first_of(app.idle.wait(), signals.get(), asyncio.sleep(DRAIN_TIMEOUT_S), _feed_watchdog(engine))
            if engine.failure.done():
                raise EngineDeadError(engine.failure.result())
        finally:
            await engine.close()
    finally:
        await runner.cleanup()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise StartupError(f"cannot listen on {host!r}, port {port}: {cause}") from error


async def _load(config: EngineConfig, settings: ServerSettings) -> tuple[EngineClient, TextModel]:
    """The engine's process loads the weights while a thread loads the tokenizer."""

    def load_text() -> TextModel:
        tokenizer = Tokenizer.load(config.tokenizer, settings.chat_template) if config.tokenizer else None
        return TextModel.load(config.model, tokenizer, settings.tool_call_parser, settings.reasoning_parser)

    starting = asyncio.create_task(EngineClient.start(config))
    try:
        await asyncio.sleep(0)
        try:
            model = await asyncio.to_thread(load_text)
        except StartupError:
            # When the model itself is wrong, the engine's account of that is the better one.
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(starting), _ENGINE_VERDICT_S)
            raise
        return await starting, model
    except BaseException:
        starting.cancel()
        with suppress(asyncio.CancelledError, StartupError):
            await (await starting).close()
        raise


async def _first_of(*awaitables: Any) -> None:
    """Waits for one of them, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _feed_watchdog(engine: EngineClient) -> None:
    """Only while the engine answers, so that systemd restarts a hung one. Ends when the engine does."""
    while (interval_s := watchdog_interval_s()) is not None:
        await engine.stats()
        notify("WATCHDOG=1")
        await asyncio.wait([engine.failure], timeout=interval_s)
    await asyncio.shield(engine.failure)


def _is_not_the_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers broken HTTP with a 400, but also logs a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], http.HttpProcessingError | web.RequestPayloadError))
