"""A chat completion, whole or in chunks."""

import msgspec

from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.dialects.chat.request import ChatBody
from inferd.api.dialects.choices import ChoicesReply, finite
from inferd.api.wire import Json, new_call_id
from inferd.engine.messages import Logprobs
from inferd.text.events import Arguments, CallBegun, Reasoning, Text
from inferd.text.tokenizer import Tokenizer


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, job: Job, tokenizer: Tokenizer) -> None:
        super().__init__(body, job)
        self._body = body
        self._tokenizer = tokenizer
        self._call_counts = [0] * len(job.requests)

    def opening(self) -> Json:
        return {"prompt_token_ids": self.job.requests[0].prompt.tolist()} if self._body.return_token_ids else {}

    def choice(self, piece: Piece) -> Json:
        choice: Json = {
            "index": piece.index,
            "delta" if self.streamed else "message": self._message(piece),
            "logprobs": None,
            "finish_reason": "tool_calls" if piece.awaits_results else piece.finish,
            "stop_reason": piece.stop_reason,
        }
        if self._body.logprobs:
            choice["logprobs"] = {"content": list(map(self._logprobs, piece.tokens, piece.logprobs))}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _message(self, piece: Piece) -> Json:
        content = reasoning = ""
        calls: list[Json] = []
        for event in piece.joined_events():
            match event:
                case Text(text):
                    content += text
                case Reasoning(text):
                    reasoning += text
                case CallBegun(name):
                    self._call_counts[piece.index] += 1
                    function = {"name": name, "arguments": ""}
                    calls.append(self._call(piece, id=new_call_id("call_"), type="function", function=function))
                case Arguments(text):
                    calls = calls or [self._call(piece, function={"arguments": ""})]
                    calls[-1]["function"]["arguments"] += text
        message: Json = {"role": "assistant", "content": ""} if piece.first else {}
        if content:
            message["content"] = content
        elif not self.streamed and (calls or reasoning):
            message["content"] = None
        if reasoning:
            # Clients know it by one name or the other.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _call(self, piece: Piece, **fields: object) -> Json:
        """An entry for the choice's latest call."""
        return ({"index": self._call_counts[piece.index] - 1} if self.streamed else {}) | fields

    def _logprobs(self, token: int, score: Logprobs) -> msgspec.Raw:
        """Encoded at once, since a long reply's logprobs are far larger as objects."""
        top = list(map(self._scored, score.top_tokens, score.top_values))
        return msgspec.Raw(msgspec.json.encode(self._scored(token, score.chosen) | {"top_logprobs": top}))

    def _scored(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        text = f"token_id:{token}" if self._body.return_tokens_as_token_ids else data.decode(errors="replace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}
