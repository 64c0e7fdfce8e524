"""A message, whole or as events."""

from collections.abc import Iterator

import msgspec

from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.dialects.blocks import Block, BlocksReply, Fragment
from inferd.api.dialects.messages.body import MessagesBody
from inferd.api.dialects.messages.errors import error_body
from inferd.api.dialects.transcript import pack_reasoning
from inferd.api.errors import ApiError
from inferd.api.wire import Json, new_call_id, new_id

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    def __init__(self, body: MessagesBody, job: Job) -> None:
        super().__init__(job, bool(body.stream))
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": body.model}
        self._content: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def result(self) -> Json:
        return self._envelope | {"content": self._content} | self._stop | {"usage": self._usage()}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.result()}

    def begin(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            self._content.append({"type": "tool_use", "id": new_call_id("toolu_"), "name": block.tool, "input": {}})
        elif block.kind == "reasoning":
            self._content.append({"type": "thinking", "thinking": "", "signature": ""})
        else:
            self._content.append({"type": "text", "text": ""})
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content[-1]}

    def grow(self, block: Block, fragment: Fragment) -> Iterator[Json]:
        if block.kind == "reasoning" and self._omits_thinking:
            yield {"type": "ping"}
        else:
            yield _delta(block, *_DELTAS[block.kind], fragment.text)

    def end(self, block: Block, cut_off: bool) -> Iterator[Json]:
        content = self._content[-1]
        if block.kind == "reasoning":
            # Thinking that is not shown still has to come back, or the next prompt would leave this one here.
            shown, hidden = ("", block.text) if self._omits_thinking else (block.text, "")
            content.update(thinking=shown, signature=pack_reasoning(hidden))
            yield _delta(block, "signature_delta", "signature", content["signature"])
        elif block.kind == "text":
            content["text"] = block.text
        elif not cut_off:
            content["input"] = msgspec.Raw(block.text.encode())
        yield {"type": "content_block_stop", "index": block.index}

    def finish(self, last: Piece) -> Iterator[Json]:
        if last.finish == "length":
            self._stop["stop_reason"] = "max_tokens"
        elif last.awaits_results:
            self._stop["stop_reason"] = "tool_use"
        elif isinstance(last.stop_reason, str):
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        else:
            self._stop["stop_reason"] = "end_turn"
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out the cached ones. Storing costs nothing more, so it is not counted apart."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached.total(),
            "cache_read_input_tokens": usage.cached.total(),
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
            **usage.hit_details(),
        }


def _delta(block: Block, kind: str, name: str, value: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: value}}
