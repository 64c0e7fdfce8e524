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

    def body(self) -> Json:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        # A message may quote a header or a path, which can hold bytes that are not text.
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.field, "code": self.code}}

    def response(self) -> web.Response:
        response = json_response(self.body(), self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response
