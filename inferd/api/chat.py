"""`/v1/chat/completions`."""

import uuid

import msgspec

from inferd.api.generation import Piece
from inferd.api.model import TextModel
from inferd.api.replies import Json, Reply, finite
from inferd.api.requests.jobs import answer_rule, make_job
from inferd.api.requests.messages import reply_constraints, template_input
from inferd.api.requests.schema import TEXT_ONLY, ChatBody
from inferd.engine.messages import EngineInfo, Logprobs
from inferd.text.errors import InputError
from inferd.text.grammars.constraints import reply_grammar
from inferd.text.parser import ReplyParser, ToolCall


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, model: TextModel, engine: EngineInfo) -> None:
        if set(body.modalities or ()) - {"text"}:
            raise InputError("modalities", TEXT_ONLY)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs", "logprobs must be true with it")
        if body.max_completion_tokens is not None:
            body = msgspec.structs.replace(body, max_tokens=body.max_completion_tokens)
        self.body = body
        chat = template_input(body, model)
        self._tokenizer = model.need_tokenizer("messages")
        wanted = reply_constraints(body, model, answer_rule(body, model))
        prompt = model.need_template().prompt(
            chat, engine.max_model_len, body.cache_salt or "", bool(body.add_special_tokens)
        )
        model.check_encoded(prompt.tokens, engine.vocab_size, "messages")
        thinking = "over" if chat.continue_final_message else model.markup.thinking_after(prompt.text)
        self.job = make_job(
            body,
            model,
            engine,
            [prompt.tokens],
            "messages",
            default_max_tokens=model.defaults.max_new_tokens,
            shown_ids=frozenset(model.markup.marker_ids.values()),
            resume_points=prompt.resume_points,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            grammar=reply_grammar(model.markup, thinking, wanted),
        )
        self._parsers = [
            ReplyParser(model.markup, thinking, wanted.tools, not wanted.answer) for _ in self.job.requests
        ]
        self._call_counts = [0] * len(self._parsers)

    def opening(self) -> Json:
        return {"prompt_token_ids": self.job.requests[0].prompt.tolist()} if self.body.return_token_ids else {}

    def choice(self, piece: Piece) -> Json:
        parser = self._parsers[piece.index]
        parts = parser.feed(piece.text, last=piece.finish is not None)
        message: Json = {"role": "assistant", "content": ""} if piece.first else {}
        if parts.content:
            message["content"] = parts.content
        elif not self.body.stream and (parts.calls or parts.reasoning):
            message["content"] = None
        if parts.reasoning:
            # Clients know it by one name or the other.
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(piece.index, call) for call in parts.calls]
        called = piece.finish == "stop" and self._call_counts[piece.index] and not parser.within_call
        choice: Json = {
            "index": piece.index,
            "delta" if self.body.stream else "message": message,
            "logprobs": None,
            "finish_reason": "tool_calls" if called else piece.finish,
            "stop_reason": piece.stop_reason,
        }
        if self.body.logprobs:
            choice["logprobs"] = {"content": list(map(self._logprobs, piece.tokens, piece.logprobs))}
        if self.body.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _call(self, choice_index: int, call: ToolCall) -> Json:
        place = {"index": self._call_counts[choice_index]} if self.body.stream else {}
        self._call_counts[choice_index] += 1
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}

    def _logprobs(self, token: int, score: Logprobs) -> Json:
        top = list(map(self._scored, score.top_tokens, score.top_values))
        return self._scored(token, score.chosen) | {"top_logprobs": top}

    def _scored(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(data)}
