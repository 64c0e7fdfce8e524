"""Refusals, and OpenAI's format for them."""

from aiohttp import web

from inferd.api.wire import Json, json_response

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Any refusal but a 400, which is an `InputError`."""

    def __init__(self, status: int, message: str, code: str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field

    @property
    def message(self) -> str:
        """It may quote a header or a path, which can hold bytes that are not text."""
        return str(self).encode(errors="replace").decode()

    def body(self) -> Json:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}

    def response(self, body: Json | None = None) -> web.Response:
        """`body` is this error in another dialect's format."""
        response = json_response(body or self.body(), self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response
