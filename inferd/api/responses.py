"""JSON replies, server-sent events and OpenAI's error format."""

from typing import Any

import msgspec
from aiohttp import web

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Any refusal but a 400, which is an `InputError`."""

    def __init__(self, status: int, message: str, code: str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field

    def body(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        # A message may quote a header or a path, which can hold bytes that are not text.
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.field, "code": self.code}}

    def response(self) -> web.Response:
        response = json_response(self.body(), self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
