"""The body of a completion, and the job for it. It has no chat, so its prompts go to the engine as they are."""

import re
from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from inferd.api.core.jobs import Job, answer_expression, make_job
from inferd.api.core.request import Count
from inferd.api.decoding import count_values, decode, outside_strings
from inferd.api.dialects.choices import Alternatives, ChoicesBody
from inferd.api.model import TextModel
from inferd.engine.messages import EngineInfo, packed
from inferd.text.errors import InputError, too_long
from inferd.text.grammars.lark import Lark
from inferd.text.tokenizer import TokenLimit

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


def decode_prompts(data: msgspec.Raw, engine: EngineInfo) -> Prompts:
    """Counts before it decodes, and decodes prompt by prompt, since the body's limit on values leaves these out."""
    shape = re.match(rb"(\[?)\s*(.?)", data)
    assert shape is not None
    if not shape[1]:
        return [decode(data, str, "prompt")]
    text = bytes(data)
    if shape[2] not in (b'"', b"["):
        return [_decode_ids(text, "prompt", engine)]
    if _count_items(text) > MAX_SEQUENCES:
        raise InputError("prompt", f"a request may have at most {MAX_SEQUENCES} prompts")
    if shape[2] == b'"':
        return decode(text, list[str], "prompt")
    lists = decode(text, list[msgspec.Raw], "prompt")
    return [_decode_ids(bytes(ids), f"prompt[{index}]", engine) for index, ids in enumerate(lists)]


def prepare_completion(body: CompletionBody, prompts: Prompts, model: TextModel, engine: EngineInfo) -> Job:
    if body.best_of not in (None, 1, body.n):
        raise InputError("best_of", "inferd does not support this field")
    if body.thinking_token_budget not in (None, -1):
        raise InputError("thinking_token_budget", "inferd supports this field in chats, but not in raw completions")
    if len(prompts) * (body.n or 1) > MAX_SEQUENCES:
        raise InputError("prompt", f"prompts times n must not exceed {MAX_SEQUENCES}")
    answer = answer_expression(body.answer_format(), model)
    job = make_job(
        body,
        model,
        engine,
        [_encode(prompt, body, model, engine) if isinstance(prompt, str) else prompt for prompt in prompts],
        "prompt",
        copies=body.n or 1,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        prompt_only=bool(body.echo) and body.max_tokens == 0,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        grammar=Lark({}).grammar(answer) if answer else None,
    )
    if body.echo or body.return_token_ids:
        values_each = 1 + (body.logprobs or 0) * bool(body.echo)
        if values_each * sum(len(request.prompt) for request in job.requests) > MAX_ECHOED_VALUES:
            raise InputError("prompt", f"a reply may repeat at most {MAX_ECHOED_VALUES} prompt tokens and logprobs")
    return job


def _count_items(data: bytes) -> int:
    """Those of a valid JSON list, without what lies deeper."""
    commas, depth = 0, 0
    for part in outside_strings(data):
        chars = np.frombuffer(part, np.uint8)
        if len(chars):
            depths = depth + np.cumsum(np.isin(chars, list(b"[{")).astype(np.int32) - np.isin(chars, list(b"]}")))
            commas, depth = commas + int(((chars == ord(",")) & (depths == 1)).sum()), int(depths[-1])
    return commas + 1


def _decode_ids(data: bytes, field: str, engine: EngineInfo) -> array:
    if len(data) > 2 * engine.max_model_len and (count := count_values(data)) > engine.max_model_len:
        raise too_long(field, f"{count} for the prompt", engine.max_model_len)
    ids: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=engine.vocab_size)]]
    return _plain_ids(data, engine.vocab_size) or packed(decode(data, ids, field))


def _plain_ids(data: bytes, vocab_size: int) -> array | None:
    """Reads valid JSON that is one list of ids in range, without making an object for each. Otherwise gives None."""
    if data.translate(None, b"0123456789, \t\r\n") != b"[]" or b"," not in data:
        return None
    ids = np.fromstring(data[1:-1], np.int64, sep=",")  # A number that is too long becomes the largest.
    return packed(ids.astype(np.uint32).tobytes()) if ids.max() < vocab_size else None


def _encode(text: str, body: CompletionBody, model: TextModel, engine: EngineInfo) -> list[int]:
    tokenizer = model.need_tokenizer("prompt")
    special, limit = body.add_special_tokens is not False, TokenLimit.of_context(engine.max_model_len, "prompt")
    ids = tokenizer.encode(text, add_special_tokens=special, cache_salt=body.cache_salt or "", limit=limit)
    model.check_encoded(ids, engine.vocab_size, "prompt")
    return ids
