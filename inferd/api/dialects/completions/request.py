"""The body of a completion, and the job for it. It has no chat, so its prompts go to the engine as they are."""

import re
from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from inferd.api.core.jobs import Job, answer_expression, make_job
from inferd.api.core.request import Count
from inferd.api.decoding import decode
from inferd.api.dialects.choices import Alternatives, ChoicesBody
from inferd.api.model import TextModel
from inferd.engine.messages import EngineInfo, packed
from inferd.text.errors import InputError
from inferd.text.grammars.lark import Lark

MAX_SEQUENCES = 2048
MAX_ECHOED_VALUES = 1 << 22
_DEFAULT_MAX_TOKENS = 16

Prompts = Sequence[str | Sequence[int]]


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: msgspec.Raw
    """Text, token ids, or a list of either."""
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: Count | None = None

    @property
    def prompt_only(self) -> bool:
        """Scoring a prompt takes one step, whose token is then left out."""
        return bool(self.echo) and self.max_tokens == 0


def decode_prompts(data: msgspec.Raw, vocab_size: int) -> Prompts:
    if (plain := _plain_ids(bytes(data), vocab_size)) is not None:
        return [plain]
    shape = re.match(rb"(\[?)\s*(.?)", data)
    assert shape is not None
    ids: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]]
    if not shape[1]:
        return [decode(data, str, "prompt")]
    if shape[2] == b'"':
        return decode(data, list[str], "prompt")
    return decode(data, list[ids], "prompt") if shape[2] == b"[" else [decode(data, ids, "prompt")]


def prepare_completion(body: CompletionBody, prompts: Prompts, model: TextModel, engine: EngineInfo) -> Job:
    if body.best_of not in (None, 1, body.n):
        raise InputError("best_of", "inferd does not support this field")
    if len(prompts) * (body.n or 1) > MAX_SEQUENCES:
        raise InputError("prompt", f"prompts times n must not exceed {MAX_SEQUENCES}")
    answer = answer_expression(body.answer_format(), model)
    job = make_job(
        msgspec.structs.replace(body, max_tokens=1) if body.prompt_only else body,
        model,
        engine,
        [_encode(prompt, body, model, engine) if isinstance(prompt, str) else prompt for prompt in prompts],
        "prompt",
        copies=body.n or 1,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        grammar=answer and Lark({}).grammar(answer),
    )
    if body.echo or body.return_token_ids:
        values_each = 1 + (body.logprobs or 0) * bool(body.echo)
        if values_each * sum(len(request.prompt) for request in job.requests) > MAX_ECHOED_VALUES:
            raise InputError("prompt", f"a reply may repeat at most {MAX_ECHOED_VALUES} prompt tokens and logprobs")
    return job


def _plain_ids(data: bytes, vocab_size: int) -> array | None:
    """Reads valid JSON that is one list of ids in range, without making an object for each. Otherwise gives None."""
    if data.translate(None, b"0123456789, \t\r\n") != b"[]" or b"," not in data:
        return None
    ids = np.fromstring(data[1:-1], np.int64, sep=",")  # A number that is too long becomes the largest.
    return packed(ids.astype(np.uint32).tobytes()) if ids.max() < vocab_size else None


def _encode(text: str, body: CompletionBody, model: TextModel, engine: EngineInfo) -> list[int]:
    tokenizer = model.need_tokenizer("prompt")
    tokenizer.refuse_overlong(text, engine.max_model_len, "prompt")
    ids = tokenizer.encode(
        text, add_special_tokens=body.add_special_tokens is not False, cache_salt=body.cache_salt or ""
    )
    model.check_encoded(ids, engine.vocab_size, "prompt")
    return ids
