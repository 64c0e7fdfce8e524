"""The routes that load balancers and scrapers call. None of them waits for the engine."""

import importlib.metadata
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from inferd.api.errors import ApiError
from inferd.api.monitoring.metrics import Metrics
from inferd.api.wire import json_response
from inferd.engine.client import EngineClient


def check_progress(engine: EngineClient) -> None:
    if engine.is_stalled:
        raise ApiError(503, f"the engine has made no progress for {engine.silent_s:.0f} s", "engine_stalled")


class Probes:
    def __init__(self, engine: EngineClient, metrics: Metrics, load: Callable[[], int]) -> None:
        self._engine = engine
        self._metrics = metrics
        self._load = load
        try:
            self._version = importlib.metadata.version("kvd-inferd")
        except importlib.metadata.PackageNotFoundError:
            self._version = "unknown"  # It runs from a checkout that was never installed.

    async def health(self, request: web.Request) -> web.Response:
        check_progress(self._engine)
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        text = self._metrics.render(self._engine.stats, self._engine.silent_s)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def load(self, request: web.Request) -> web.Response:
        return json_response({"server_load": self._load()})

    async def version(self, request: web.Request) -> web.Response:
        return json_response({"version": self._version})
