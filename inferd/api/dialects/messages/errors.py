"""Anthropic's format for errors."""

from inferd.api.errors import ApiError
from inferd.api.wire import Json
from inferd.text.errors import TooLongError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    body: Json = {"type": kind, "message": error.message}
    if error.field == "thread":
        # The SDK's tool runner asks the server to keep its history. Given this code, it sends the history itself.
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


def prompt_too_long(error: TooLongError) -> ApiError:
    """Claude Code compacts its history when it sees these words, and reads the numbers. The reply needs one token."""
    message = f"prompt is too long: {error.prompt_tokens} tokens > {error.limit - 1} maximum"
    return ApiError(400, message, error.code, error.field)
