"""What OpenAI's chats and completions share: some fields, and replies that are lists of choices."""

import time
from abc import abstractmethod
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.core.request import AnswerFormat, Options
from inferd.api.core.sending import Reply
from inferd.api.errors import ApiError
from inferd.api.wire import Json, data_event, new_id
from inferd.engine.messages import MAX_LOGPROBS
from inferd.text.errors import InputError

MAX_CHOICES = 128

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChoicesBody(Options, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    def answer_format(self) -> AnswerFormat | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return AnswerFormat({"type": "object"}, True, "response_format")
        if wanted.json_schema is None:
            raise InputError("response_format.json_schema", "this field is required")
        given = wanted.json_schema
        return AnswerFormat(given.schema, bool(given.strict), "response_format.json_schema.schema")


class ChoicesReply(Reply):
    """`choice` writes both the chunks and the whole reply, so they cannot differ."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, job: Job) -> None:
        super().__init__(job, bool(body.stream))
        self._stream_options = body.stream_options or StreamOptions()
        self._envelope = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model,
        }
        self._opened = False

    @abstractmethod
    def choice(self, piece: Piece) -> Json:
        """The entry of `choices` for a choice's next piece."""

    def opening(self) -> Json:
        """Further fields of a whole reply, or of a stream's first chunk."""
        return {}

    def whole(self, choices: list[Piece]) -> Json:
        return self._envelope | self.opening() | {"choices": list(map(self.choice, choices)), "usage": self._usage()}

    def stream(self, piece: Piece) -> bytes:
        chunk = self._envelope | {"choices": [self.choice(piece)]} | ({} if self._opened else self.opening())
        self._opened = True
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return data_event(chunk)

    def end_stream(self, error: ApiError | None) -> bytes:
        last = b""
        if error:
            last = data_event(error.body())
        elif self._stream_options.include_usage:
            last = data_event(self._envelope | {"choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached.total(), **usage.hit_details()},
        }


def finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI writes this in its place."""
    return max(-9999.0, logprob)
