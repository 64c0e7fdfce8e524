"""Lets pages of the allowed origins call the server from a browser."""

from aiohttp import web

from inferd.api.errors import ApiError
from inferd.api.settings import Cors

_ALWAYS_ALLOWED_HEADERS = ("accept", "accept-language", "content-language", "content-type")
_REMEMBERED_S = 600


def is_preflight(cors: Cors, request: web.Request) -> bool:
    return bool(cors.origins) and request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def preflight(cors: Cors, request: web.Request) -> web.Response:
    method = request.headers["Access-Control-Request-Method"]
    names = request.headers.get("Access-Control-Request-Headers", "").lower().replace(",", " ").split()
    allowed_names = (*_ALWAYS_ALLOWED_HEADERS, *map(str.lower, cors.headers))
    for flag, allowed, asked in (
        ("--allowed-origins", cors.origins, [request.headers.get("Origin", "")]),
        ("--allowed-methods", cors.methods, [method]),
        ("--allowed-headers", allowed_names, names),
    ):
        if refused := [value for value in asked if not _allows(allowed, value)]:
            raise ApiError(400, f"{refused[0][:200]!r} is not in the server's {flag}")
    headers = {"Allow-Methods": method, "Allow-Headers": ", ".join(names), "Max-Age": str(_REMEMBERED_S)}
    return web.Response(headers={f"Access-Control-{name}": value for name, value in headers.items()})


def add_headers(cors: Cors, request: web.Request, response: web.StreamResponse) -> None:
    if not cors.origins:
        return
    response.headers.add("Vary", "Origin")
    if _allows(cors.origins, origin := request.headers.get("Origin", "")):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
        if cors.credentials:
            response.headers["Access-Control-Allow-Credentials"] = "true"


def _allows(allowed: tuple[str, ...], value: str) -> bool:
    """The value goes back in a header, so it must be one that can."""
    return bool(value) and value.isascii() and value.isprintable() and ("*" in allowed or value in allowed)
