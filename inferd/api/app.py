"""The HTTP application: its routes, and what every request passes first."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from inferd.api.dialects.messages import errors as anthropic_errors
from inferd.api.errors import ApiError
from inferd.api.gate import cors
from inferd.api.gate.access import Keys, Need
from inferd.api.gate.exchange import Commons, Exchange
from inferd.api.model import TextModel
from inferd.api.monitoring import request_log
from inferd.api.monitoring.metrics import Metrics
from inferd.api.monitoring.probes import Probes, check_progress
from inferd.api.routes import Routes
from inferd.api.settings import ServerSettings
from inferd.engine.client import EngineClient, EngineDeadError
from inferd.text.errors import InputError

log = logging.getLogger(__name__)

_ROUTES = [
    ("POST", "/v1/chat/completions", Routes.chat),
    ("POST", "/v1/completions", Routes.completions),
    ("POST", "/v1/responses", Routes.responses),
    ("POST", "/v1/responses/input_tokens", Routes.count_response_tokens),
    ("GET", "/v1/responses/{id}", Routes.stored_response),
    ("DELETE", "/v1/responses/{id}", Routes.delete_response),
    ("POST", "/v1/messages", Routes.messages),
    ("POST", "/v1/messages/count_tokens", Routes.count_message_tokens),
    ("POST", "/v1/chat/completions/render", Routes.render_chat),
    ("POST", "/v1/completions/render", Routes.render_completions),
    ("GET", "/v1/models", Routes.models),
    ("GET", "/v1/models/{name:.+}", Routes.model),
    ("POST", "/tokenize", Routes.tokenize),
    ("POST", "/detokenize", Routes.detokenize),
    ("POST", "/reset_prefix_cache", Routes.reset_prefix_cache),
]
_PROBES = [
    ("GET", "/health", Probes.health, Need.NOTHING),
    ("GET", "/ping", Probes.health, Need.NOTHING),
    ("POST", "/ping", Probes.health, Need.NOTHING),
    ("GET", "/metrics", Probes.metrics, Need.METRICS_KEY),
    ("GET", "/load", Probes.load, Need.METRICS_KEY),
    ("GET", "/version", Probes.version, Need.METRICS_KEY),
]
_NEEDS = {path: need for _, path, _, need in _PROBES}


@dataclass(frozen=True)
class _Loaded:
    engine: EngineClient
    metrics: Metrics
    routes: Routes
    probes: Probes


class App:
    """Answers 503 until `open` is called, and again after `close`."""

    def __init__(self, settings: ServerSettings, max_connections: int) -> None:
        self.settings = settings
        self.commons = Commons(max_connections)
        self.idle = asyncio.Event()
        self.idle.set()
        self.web = web.Application(middlewares=[self._guard])
        self.web.on_response_prepare.append(self._add_headers)
        for method, path, action in _ROUTES:
            self.web.router.add_route(method, path, self._route(action))
        for method, path, probe, _ in _PROBES:
            self.web.router.add_route(method, path, self._probe(probe))
        self._keys = Keys(settings)
        self._loaded: _Loaded | None = None
        self._why_closed = "the model is still loading"
        self._in_flight = 0

    def open(self, engine: EngineClient, model: TextModel) -> None:
        metrics = Metrics(self.settings.model_names[0], engine.info)
        routes = Routes(engine, model, metrics, self.settings)
        probes = Probes(engine, metrics, lambda: routes.generator.requests_running)
        self._loaded = _Loaded(engine, metrics, routes, probes)

    def close(self) -> None:
        self._loaded, self._why_closed = None, "the server is shutting down"

    def _need_loaded(self) -> _Loaded:
        if self._loaded is None:
            raise ApiError(503, self._why_closed, "unavailable")
        return self._loaded

    def _probe(self, action: Callable[[Probes, web.Request], Awaitable[web.StreamResponse]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            return await action(self._need_loaded().probes, request)

        return handle

    def _route(self, action: Callable[[Routes, web.Request], Awaitable[web.StreamResponse]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            loaded, connections = self._need_loaded(), self.commons.connections
            check_progress(loaded.engine)
            if connections.are_taken:
                message = f"the server has {connections.limit} connections, and nearly all are being served"
                raise ApiError(429, message, "server_busy")
            self._in_flight += 1
            self.idle.clear()
            try:
                return await Exchange.current().deliver(await action(loaded.routes, request))
            finally:
                self._in_flight -= 1
                if not self._in_flight:
                    self.idle.set()

        return handle

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        exchange = Exchange(request, self.commons)
        try:
            async with exchange.running():
                if cors.is_preflight(self.settings.cors, request):
                    response: web.StreamResponse = cors.preflight(self.settings.cors, request)
                else:
                    exchange.caller = self._keys.admit(request.headers, _NEEDS.get(request.path, Need.API_KEY))
                    response = await handler(request)
            exchange.status = response.status
        except Exception as error:
            response = self._refuse(exchange, request, _as_refusal(error, request))
        finally:
            self._log(exchange, request)
        response.headers["X-Request-Id"] = exchange.id
        return response

    def _refuse(self, exchange: Exchange, request: web.Request, refusal: ApiError) -> web.StreamResponse:
        exchange.error_code = refusal.code
        if self._loaded:
            self._loaded.metrics.request_refused(refusal.status)
        if exchange.status:  # The reply has begun, so only its abrupt end can say that it is not whole.
            exchange.abort()
        exchange.status = exchange.status or refusal.status
        is_anthropics = request.path.startswith("/v1/messages")
        return refusal.response(anthropic_errors.error_body(refusal) if is_anthropics else refusal.body())

    def _log(self, exchange: Exchange, request: web.Request) -> None:
        """Probes are left out, since routers send many each second."""
        if self.settings.log_requests and request.path not in (*_NEEDS, *self.settings.unlogged_paths):
            resource = request.match_info.route.resource
            request_log.write_line(exchange, resource.canonical if resource else None)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        cors.add_headers(self.settings.cors, request, response)
        if exchange := Exchange.find():  # The handler sends this head itself, before `_guard` sees the response.
            exchange.status = response.status
            response.headers["X-Request-Id"] = exchange.id


def _as_refusal(error: Exception, request: web.Request) -> ApiError:
    match error:
        case ApiError():
            return error
        case InputError():
            return ApiError(400, str(error), error.code, error.field)
        case web.HTTPException():
            return ApiError(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
        case EngineDeadError():
            return ApiError(500, str(error), "engine_error")
        case ConnectionError():
            return ApiError(request_log.CLIENT_LEFT, "the connection was lost")
    log.error("a request failed", exc_info=error)
    return ApiError(500, "internal error; the server's log has the cause")
