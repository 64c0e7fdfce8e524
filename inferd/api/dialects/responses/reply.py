"""A response, whole or as events."""

import itertools
import time
from collections.abc import Iterator

import msgspec

from inferd.api.core.backlog import LOGPROB_BYTES
from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.core.text_scores import ScoredText
from inferd.api.dialects.blocks import Block, BlocksReply, Fragment
from inferd.api.dialects.responses.custom_input import CustomInput
from inferd.api.dialects.responses.logprobs import MessageLogprobs
from inferd.api.dialects.responses.request import ResponseRequest
from inferd.api.dialects.responses.store import ResponseStore, Stored, item_id
from inferd.api.dialects.responses.tools import Target
from inferd.api.dialects.transcript import pack_reasoning
from inferd.api.errors import ApiError
from inferd.api.wire import Json, new_call_id, new_id
from inferd.text.events import CallBegun
from inferd.text.tokenizer import Tokenizer

# For each type of item: its id's prefix, the name of the events that carry its text, and that text's field.
_ITEMS = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}


class ResponseReply(BlocksReply):
    def __init__(self, request: ResponseRequest, job: Job, store: ResponseStore, tokenizer: Tokenizer) -> None:
        super().__init__(job, bool(request.body.stream))
        self._request = request
        self._store = store
        self._tokenizer = tokenizer
        self._envelope = _envelope(request, job)
        self._output: list[Json] = []
        self._custom: CustomInput | None = None
        self._given: list[str] = []
        """The open item's text, as the client has it."""
        self._logprobs = MessageLogprobs(tokenizer)
        """Of the open item."""
        self._score_count = 0
        self._score_bytes = (1 + (request.chat.logprobs or 0)) * LOGPROB_BYTES
        self._sequence = itertools.count()

    def kept_bytes(self, piece: Piece) -> int:
        return self._score_bytes * sum(len(event.scores) for event in piece.events if isinstance(event, ScoredText))

    def repeated_bytes(self, piece: Piece) -> int:
        """The events that end a message or the response have all of its logprobs again."""
        ends = piece.finish or any(isinstance(event, CallBegun) for event in piece.events)
        return self._score_bytes * self._score_count if ends else 0

    def result(self) -> Json:
        return self._envelope | {"output": self._output}

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._sequence)})

    def start(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self.result()}
        yield {"type": "response.in_progress", "response": self.result()}

    def begin(self, block: Block) -> Iterator[Json]:
        item = self._empty_item(block)
        item |= {"id": item_id(_ITEMS[item["type"]][0], self._envelope["id"], block.index), "status": "in_progress"}
        self._output.append(item)
        self._custom, self._given = CustomInput() if item["type"] == "custom_tool_call" else None, []
        self._logprobs = MessageLogprobs(self._tokenizer)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event("response.content_part.added", block, part=self._part(block, ""))

    def grow(self, block: Block, fragment: Fragment) -> Iterator[Json]:
        if block.kind != "text":
            return self._delta(block, self._custom.feed(fragment.text) if self._custom else fragment.text)
        scores = fragment.scores if isinstance(fragment, ScoredText) else ()
        self._score_count += len(scores)
        return self._delta(block, fragment.text, logprobs=self._logprobs.add(scores, self.streamed))

    def end(self, block: Block, cut_off: bool) -> Iterator[Json]:
        if self._custom and not cut_off:
            yield from self._delta(block, self._custom.rest())
        item, text = self._output[-1], "".join(self._given)
        _, events, field = _ITEMS[item["type"]]
        if events and not (cut_off and block.kind == "call"):
            logprobs = {"logprobs": self._logprobs.for_event()} if block.kind == "text" else {}
            yield self._event(f"{events}.done", block, **{field: text}, **logprobs)
        if block.kind != "call":
            item["content"] = [self._part(block, text)]
            yield self._event("response.content_part.done", block, part=item["content"][0])
        elif events:
            item[field] = text
        elif not cut_off:
            item[field] = msgspec.Raw(text.encode())
        if block.kind == "reasoning" and "reasoning.encrypted_content" in (self._request.body.include or ()):
            item["encrypted_content"] = pack_reasoning(text)
        item["status"] = "incomplete" if cut_off else "completed"
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def finish(self, last: Piece) -> Iterator[Json]:
        if last.finish == "length" and not self.job.prompt_only:
            self._envelope |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._envelope |= {"status": "completed", "completed_at": int(time.time())}
        self._envelope["usage"] = self._usage()
        # It is stored before the client hears of its end, and may then refer to it at once.
        if self._envelope["store"]:
            request, encode = self._request, msgspec.json.encode
            output = [encode(_without_logprobs(item)) for item in self._output]
            scored = list(map(encode, self._output)) if self._score_count else []
            previous_id = request.body.previous_response_id or None
            stored = Stored(previous_id, request.input, output, encode(self._envelope), scored)
            self._store.put(request.owner, self._envelope["id"], stored)
        yield {"type": f"response.{self._envelope['status']}", "response": self.result()}

    def fail(self, error: ApiError) -> Iterator[Json]:
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self._envelope |= {"status": "failed", "error": {"code": code, "message": error.message}}
        yield {"type": "response.failed", "response": self.result()}

    def _empty_item(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        target = self._request.tools.targets.get(block.tool) or Target("function", block.tool)
        item: Json = {"call_id": new_call_id("call_")}
        if target.kind == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": {}}
        kind = "custom_tool_call" if target.kind == "custom" else "function_call"
        item |= {"type": kind, "name": target.name, _ITEMS[kind][2]: ""}
        return item | ({"namespace": target.namespace} if target.namespace else {})

    def _part(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs.for_part()}

    def _delta(self, block: Block, text: str, **fields: object) -> Iterator[Json]:
        self._given.append(text)
        if text and (events := _ITEMS[self._output[-1]["type"]][1]):
            yield self._event(f"{events}.delta", block, delta=text, **fields)

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._output[-1]["id"], "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        return event

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached.total(), "cache_write_tokens": 0}
            | usage.hit_details(),
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _envelope(request: ResponseRequest, job: Job) -> Json:
    """A response as it begins. It repeats most of its request."""
    body, sampling = request.body, job.requests[0].sampling
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": body.model,
        "instructions": _encoded(body.instructions),
        "previous_response_id": body.previous_response_id,
        "store": body.store is not False,
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_logprobs": body.top_logprobs or 0,
        "tools": _encoded(request.tools.in_use),
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": body.text or {"format": {"type": "text"}},
        "reasoning": body.reasoning,
        "truncation": "disabled",
        "metadata": body.metadata or {},
        "usage": None,
    }


def _encoded(value: object) -> msgspec.Raw:
    """A stream repeats these large fields three times, on the loop that all requests share."""
    return msgspec.Raw(msgspec.json.encode(value))
