"""A completion, whole or in chunks."""

import functools

from inferd.api.core.backlog import TOKEN_BYTES
from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.dialects.choices import ChoicesReply, finite
from inferd.api.dialects.completions.request import CompletionBody, Prompts
from inferd.api.wire import Json
from inferd.engine.messages import Logprobs
from inferd.text.events import Text
from inferd.text.tokenizer import Tokenizer


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, prompts: Prompts, job: Job, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, job)
        self._body = body
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._offsets = [0] * len(job.requests)
        self._token_text = functools.cache(self._read_token)

    def choice(self, piece: Piece) -> Json:
        prompt = self.job.requests[piece.index].prompt
        text, tokens = "".join(event.text for event in piece.events if isinstance(event, Text)), piece.tokens
        scores: list[Logprobs | None] = [*piece.logprobs]
        if self._body.echo and piece.first:
            given = self._prompts[piece.index // self.job.copies]
            text = (
                given if isinstance(given, str) else self._tokenizer.decode(list(given)) if self._tokenizer else ""
            ) + text
            tokens, scores = [*prompt, *tokens], [None, *(piece.prompt_logprobs or ()), *scores]
        choice: Json = {
            "index": piece.index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(piece.index, tokens, scores),
            "finish_reason": piece.finish,
            "stop_reason": piece.stop_reason,
        }
        # Without a tokenizer the ids are all there is to return.
        if self._body.return_token_ids or not self._tokenizer:
            choice["token_ids"] = piece.tokens
        if self._body.return_token_ids and piece.first:
            choice["prompt_token_ids"] = prompt.tolist()
        return choice

    def repeated_bytes(self, piece: Piece) -> int:
        repeats = piece.first and (self._body.echo or self._body.return_token_ids)
        return len(self.job.requests[piece.index].prompt) * TOKEN_BYTES if repeats else 0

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
        if self._tokenizer is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_bytes(token).decode(errors="replace")
