"""The HTTP application: its routes, and what every request passes first."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from inferd.api.metrics import Metrics
from inferd.api.responses import ApiError
from inferd.api.routes import MAX_BODY_BYTES, Routes
from inferd.engine.client import EngineDeadError
from inferd.text.errors import InputError

log = logging.getLogger(__name__)

_ROUTES = [
    ("POST", "/v1/chat/completions", Routes.chat),
    ("POST", "/v1/completions", Routes.completions),
    ("GET", "/v1/models", Routes.models),
    ("GET", "/v1/models/{name:.+}", Routes.model),
    ("POST", "/tokenize", Routes.tokenize),
    ("POST", "/detokenize", Routes.detokenize),
    ("GET", "/health", Routes.health),
    ("GET", "/metrics", Routes.metrics),
    ("POST", "/reset_prefix_cache", Routes.reset_prefix_cache),
]


class App:
    """Answers 503 until `open` is called, and again after `close`."""

    def __init__(self, api_keys: Sequence[str] = ()) -> None:
        self.metrics = Metrics()
        self.idle = asyncio.Event()
        self.idle.set()
        self.web = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        for method, path, action in _ROUTES:
            self.web.router.add_route(method, path, self._handler(action))
        self._keys = [_as_bytes(key) for key in api_keys]
        self._routes: Routes | None = None
        self._why_closed = "the model is still loading"
        self._in_flight = 0

    def open(self, routes: Routes) -> None:
        self._routes = routes

    def close(self) -> None:
        self._routes, self._why_closed = None, "the server is shutting down"

    def _handler(self, action: Callable[[Routes, web.Request], Awaitable[web.StreamResponse]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if self._routes is None:
                raise ApiError(503, self._why_closed, "unavailable")
            self._in_flight += 1
            self.idle.clear()
            try:
                return await action(self._routes, request)
            finally:
                self._in_flight -= 1
                if not self._in_flight:
                    self.idle.set()

        return handle

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._keys and request.path != "/health":
                self._check_key(request.headers.get("Authorization", ""))
            return await handler(request)
        except ApiError as error:
            refusal = error
        except InputError as error:
            refusal = ApiError(400, str(error), error.code, error.field)
        except web.HTTPException as error:
            refusal = ApiError(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
        except EngineDeadError as error:
            refusal = ApiError(500, str(error), "engine_error")
        except ConnectionError:
            refusal = ApiError(400, "the connection was lost")
        except Exception:
            log.exception("a request failed")
            refusal = ApiError(500, "internal error; the server's log has the cause")
        self.metrics.refused.labels(refusal.status).inc()
        return refusal.response()

    def _check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        if scheme.lower() != "bearer" or not any(hmac.compare_digest(_as_bytes(given), key) for key in self._keys):
            raise ApiError(401, "the API key is missing or wrong; send 'Authorization: Bearer KEY'", "invalid_api_key")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
