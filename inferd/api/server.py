"""The server's life: bind, load, serve, drain."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from aiohttp import http, web

from inferd.api.app import App
from inferd.api.gate.connections import most_connections
from inferd.api.gate.listener import Certificates, listen
from inferd.api.model import TextModel
from inferd.api.settings import ServerSettings
from inferd.config import EngineConfig
from inferd.engine.client import EngineClient, EngineDeadError
from inferd.engine.lifeline import set_log_level
from inferd.errors import StartupError
from inferd.images.processing import read_processing
from inferd.text.tokenizer import Tokenizer
from inferd.weights.files import ModelFiles
from kvd.host.notify import notify, watchdog_interval_s

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 4096
"""Beyond one for each sequence that may run or wait."""
_ENGINE_VERDICT_S = 15.0
_LAST_WRITES_S = 2.0
_WORKERS_TURN_S = 2e-4


async def serve(config: EngineConfig, settings: ServerSettings) -> None:
    """Returns after a signal. Raises `StartupError`, or `EngineDeadError` if the engine fails later."""
    started_s = time.monotonic()
    set_log_level(settings.log_level)
    listener = listen(settings.host, settings.port)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    sys.setswitchinterval(_WORKERS_TURN_S)  # After each system call the loop waits so long for a busy worker.
    app = App(settings, most_connections(settings.places(config.max_num_seqs) + SPARE_CONNECTIONS))
    async with answering(app, listener):
        loading = asyncio.create_task(_load(config, settings))
        await _first_of(loading, signals.get())
        if loading.cancelled():
            return
        engine, model = loading.result()
        try:
            app.open(engine, model)
            gc.freeze()  # Otherwise each full collection walks all that was loaded, and every stream stalls.
            host, port = listener.getsockname()[:2]
            url = f"{'https' if settings.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
            log.info("serving %r at %s, ready in %.1f s", settings.model_names[0], url, time.monotonic() - started_s)
            notify("READY=1")
            await _first_of(signals.get(), _watch(engine))
            notify("STOPPING=1")
            app.close()
            if not app.idle.is_set() and not engine.failure.done():
                log.info(
                    "finishing the requests in flight, for up to %.0f s; signal again to end them", settings.drain_s
                )
                await _first_of(app.idle.wait(), signals.get(), asyncio.sleep(settings.drain_s), _watch(engine))
            if engine.failure.done():
                raise EngineDeadError(engine.failure.result())
        finally:
            await engine.close()


@contextlib.asynccontextmanager
async def answering(app: App, listener: socket.socket) -> AsyncIterator[None]:
    """Serves the application on this socket, and closes both in the end."""
    with listener:
        tls = Certificates(app.settings.tls).context if app.settings.tls else None
        logging.getLogger("aiohttp.server").addFilter(_is_not_the_clients_fault)
        runner = web.AppRunner(app.web, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WRITES_S)
        await runner.setup()
        assert runner.server is not None
        accepting = asyncio.create_task(app.commons.connections.accept(listener, runner.server, tls))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            await runner.cleanup()
            app.commons.close()


async def _load(config: EngineConfig, settings: ServerSettings) -> tuple[EngineClient, TextModel]:
    """The engine's process loads the weights while a thread loads the tokenizer."""

    starting = asyncio.create_task(EngineClient.start(config))
    try:
        await asyncio.sleep(0)
        try:
            model = await asyncio.to_thread(_load_text, config, settings)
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


def _load_text(config: EngineConfig, settings: ServerSettings) -> TextModel:
    tokenizer = None
    if config.tokenizer:
        tokenizer = Tokenizer.load(str(ModelFiles.of_tokenizer(config).with_tokenizer()), settings.chat_template)
    folder = ModelFiles.of_model(config).with_settings()
    processing = read_processing(folder, config) if tokenizer else None
    if processing:
        processing = processing.changed(None, settings.media_io_kwargs)
        processing.resized(1, 1)  # Its first call is slow, and would pause every stream.
    parsers = (settings.tool_call_parser, settings.reasoning_parser)
    model = TextModel.load(str(folder), tokenizer, *parsers, config.hf_overrides, processing)
    defaults = model.defaults.changed(
        generation_config=settings.generation_config,
        overrides=settings.override_generation_config,
        template_variables=settings.default_chat_template_kwargs,
        seed=settings.seed,
    )
    return dataclasses.replace(model, defaults=defaults)


async def _first_of(*awaitables: Any) -> None:
    """Waits for one of them, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _watch(engine: EngineClient) -> None:
    """Feeds systemd's watchdog only while the engine makes progress. Ends when the engine does."""
    interval_s, was_stalled = watchdog_interval_s(), False
    while not engine.failure.done():
        if engine.is_stalled != was_stalled:
            was_stalled = not was_stalled
            log.warning("the engine makes no progress; answering 503" if was_stalled else "the engine goes on")
        if interval_s is not None and not was_stalled:
            notify("WATCHDOG=1")
        await asyncio.wait([engine.failure], timeout=min(interval_s or 1.0, 1.0))


def _is_not_the_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers broken HTTP with a 400, but also logs a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], http.HttpProcessingError | web.RequestPayloadError))
