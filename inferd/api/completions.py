"""`/v1/completions`."""

import functools

import msgspec

from inferd.api.generation import Piece, Usage
from inferd.api.model import TextModel
from inferd.api.replies import Json, Reply, finite
from inferd.api.requests.decoding import decode_prompts
from inferd.api.requests.jobs import answer_rule, make_job
from inferd.api.requests.schema import CompletionBody
from inferd.engine.messages import EngineInfo, Logprobs
from inferd.text.errors import InputError
from inferd.text.grammars.lark import Lark

MAX_SEQUENCES = 2048
MAX_ECHOED_VALUES = 1 << 22
_DEFAULT_MAX_TOKENS = 16


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, model: TextModel, engine: EngineInfo) -> None:
        if body.best_of not in (None, 1, body.n):
            raise InputError("best_of", "inferd does not support this field")
        self._tokenizer = model.tokenizer
        self._prompts = decode_prompts(body.prompt, engine.vocab_size)
        if len(self._prompts) * (body.n or 1) > MAX_SEQUENCES:
            raise InputError("prompt", f"prompts times n must not exceed {MAX_SEQUENCES}")
        # Scoring a prompt takes one step, whose token is then left out.
        self._prompt_only = bool(body.echo) and body.max_tokens == 0
        self.body = msgspec.structs.replace(body, max_tokens=1) if self._prompt_only else body
        answer = answer_rule(body, model)
        self.job = make_job(
            self.body,
            model,
            engine,
            [self._encode(prompt, model, engine) if isinstance(prompt, str) else prompt for prompt in self._prompts],
            "prompt",
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            grammar=answer and Lark({}).grammar(answer),
        )
        if body.echo or body.return_token_ids:
            values_each = 1 + (body.logprobs or 0) * bool(body.echo)
            if values_each * sum(len(request.prompt) for request in self.job.requests) > MAX_ECHOED_VALUES:
                raise InputError("prompt", f"a reply may repeat at most {MAX_ECHOED_VALUES} prompt tokens and logprobs")
        self._offsets = [0] * len(self.job.requests)
        self._token_text = functools.cache(self._read_token)

    def choice(self, piece: Piece) -> Json:
        if self._prompt_only:
            piece = Piece(piece.index, piece.first, prompt_logprobs=piece.prompt_logprobs, finish="length")
        prompt = self.job.requests[piece.index].prompt
        text, tokens = piece.text, piece.tokens
        scores: list[Logprobs | None] = [*piece.logprobs]
        if self.body.echo and piece.first:
            given = self._prompts[piece.index // self.job.copies]
            text = (
                given if isinstance(given, str) else self._tokenizer.decode(list(given)) if self._tokenizer else ""
            ) + text
            tokens, scores = [*prompt, *tokens], [None, *(piece.prompt_logprobs or ()), *scores]
        choice: Json = {
            "index": piece.index,
            "text": text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(piece.index, tokens, scores),
            "finish_reason": piece.finish,
            "stop_reason": piece.stop_reason,
        }
        # Without a tokenizer the ids are all there is to return.
        if self.body.return_token_ids or not self._tokenizer:
            choice["token_ids"] = piece.tokens
        if self.body.return_token_ids and piece.first:
            choice["prompt_token_ids"] = prompt.tolist()
        return choice

    def settle_usage(self, usage: Usage) -> Json:
        if self._prompt_only:
            usage.completion_tokens = 0
        return usage.body()

    def _encode(self, text: str, model: TextModel, engine: EngineInfo) -> list[int]:
        tokenizer = model.need_tokenizer("prompt")
        tokenizer.refuse_overlong(text, engine.max_model_len, "prompt")
        special, salt = self.body.add_special_tokens is not False, self.body.cache_salt or ""
        ids = tokenizer.encode(text, add_special_tokens=special, cache_salt=salt)
        model.check_encoded(ids, engine.vocab_size, "prompt")
        return ids

    def _logprobs(self, index: int, tokens: list[int], scores: list[Logprobs | None]) -> Json:
        texts = [self._token_text(token) for token in tokens]
        offsets = []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "text_offset": offsets,
            "token_logprobs": [score and finite(score.chosen) for score in scores],
            "top_logprobs": [score and self._top(text, score) for text, score in zip(texts, scores, strict=True)],
        }

    def _top(self, chosen_text: str, score: Logprobs) -> dict[str, float]:
        # Parts of characters all read alike. The likeliest keeps the key, since clients take the maximum.
        top: dict[str, float] = {}
        for token, value in zip(score.top_tokens, score.top_values, strict=True):
            top.setdefault(self._token_text(token), finite(value))
        top.setdefault(chosen_text, finite(score.chosen))
        return top

    def _read_token(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace") if self._tokenizer else f"token_id:{token}"
