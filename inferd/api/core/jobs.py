"""Checks a request's generation settings, and turns them into the engine's requests."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from inferd.api.core.request import AnswerFormat, Options
from inferd.api.decoding import check_token_ids
from inferd.api.model import TextModel
from inferd.engine.client import PixelSource
from inferd.engine.messages import MAX_STOP_TOKENS, EngineInfo, Request, Sampling, packed
from inferd.text.errors import InputError, too_long
from inferd.text.grammars.constraints import answer_rule
from inferd.text.parser import ReplyParser

_GREEDY_BELOW = 1e-5
_request_ids = itertools.count(1)


@dataclass(frozen=True)
class Job:
    """Everything that one HTTP request generates."""

    requests: list[Request]
    """The choices in order: `copies` for the first prompt, then as many for the next."""
    copies: int
    stop_strings: list[str]
    include_stop: bool
    hidden_ids: frozenset[int]
    """Tokens that add nothing to the text."""
    new_parser: Callable[[], ReplyParser] | None
    """Without one, a reply is all text."""
    hides_reasoning: bool
    prompt_only: bool
    """Computing a prompt takes one step, whose token is then left out."""
    messages_in_block: Callable[[int], list[str]] | None = None
    """For a chat: the places in the request of the messages that reach into the block at this token position."""
    pixels: PixelSource | None = None
    """For a chat with images."""
    scores_text: bool = False
    """For a chat with logprobs: its `Text` events are `ScoredText`."""


def make_job(
    options: Options,
    model: TextModel,
    engine: EngineInfo,
    prompts: Sequence[Sequence[int]],
    prompt_field: str,
    *,
    copies: int,
    default_max_tokens: int | None,
    new_parser: Callable[[], ReplyParser] | None = None,
    prompt_only: bool = False,
    **common: Any,
) -> Job:
    """`common` holds further fields of each `Request`."""
    stop_strings = [stop for stop in ([options.stop] if isinstance(options.stop, str) else options.stop or ()) if stop]
    if stop_strings:
        model.need_tokenizer("stop")
    # A grammar's reply could not end without them.
    eos_ids = () if options.ignore_eos and not common.get("grammar") else model.eos_ids
    check_token_ids(options.stop_token_ids or (), engine.vocab_size, "stop_token_ids")
    stop_ids = sorted({*(options.stop_token_ids or ()), *(id for id in eos_ids if 0 <= id < engine.vocab_size)})
    if len(stop_ids) > MAX_STOP_TOKENS:
        raise InputError("stop_token_ids", f"at most {MAX_STOP_TOKENS} are allowed, the model's own included")
    check_token_ids(options.logit_bias or (), engine.vocab_size, "logit_bias")

    if prompt_only:
        options = msgspec.structs.replace(options, max_tokens=1, min_tokens=0)
    if cap := model.defaults.max_reply_tokens:
        default_max_tokens = min(cap, default_max_tokens or cap)
        options = msgspec.structs.replace(options, max_tokens=options.max_tokens and min(cap, options.max_tokens))
    requests = []
    for prompt in map(packed, prompts):
        max_tokens = _max_tokens(options, len(prompt), prompt_field, engine.max_model_len, default_max_tokens)
        requests += [
            Request(
                id=next(_request_ids),
                prompt=prompt,
                max_tokens=max_tokens,
                min_tokens=options.min_tokens or 0,
                sampling=_sampling(options, model, engine.vocab_size, copy),
                stop_token_ids=stop_ids,
                cache_salt=options.cache_salt or "",
                priority=options.priority or 0,
                **common,
            )
            for copy in range(copies)
        ]
    hidden: frozenset[int] = frozenset()
    if model.tokenizer and _chosen(options, model, "skip_special_tokens"):
        # A parser must see its markers.
        hidden = model.tokenizer.special_ids.difference(model.markup.marker_ids.values() if new_parser else ())
        if (grammar := common.get("grammar")) and grammar.binding:
            hidden &= model.eos_ids  # The grammar has counted every other token as text.
    include_stop, hides_reasoning = bool(options.include_stop_str_in_output), options.include_reasoning is False
    return Job(requests, copies, stop_strings, include_stop, hidden, new_parser, hides_reasoning, prompt_only)


def answer_expression(wanted: AnswerFormat | None, model: TextModel) -> str | None:
    """The Lark expression that the answer must match."""
    if wanted is None:
        return None
    model.need_tokenizer(wanted.field)
    return answer_rule(wanted.schema, wanted.strict, wanted.field)


def _max_tokens(options: Options, prompt_tokens: int, prompt_field: str, limit: int, default: int | None) -> int:
    if prompt_tokens == 0:
        raise InputError(prompt_field, "the prompt is empty")
    if prompt_tokens >= limit:
        raise too_long(
            prompt_field, f"{prompt_tokens} for the prompt and at least 1 for the reply", limit, prompt_tokens
        )
    room = limit - prompt_tokens
    max_tokens = min(room, default or room) if options.max_tokens is None else options.max_tokens
    if max_tokens == 0:
        raise InputError("max_tokens", "must be at least 1")
    if max_tokens > room:
        raise too_long("max_tokens", f"{prompt_tokens} for the prompt and {max_tokens} for the reply", limit)
    if (options.min_tokens or 0) > max_tokens:
        raise InputError("min_tokens", f"must not exceed the {max_tokens} tokens that the reply may have")
    return max_tokens


def _chosen(options: Options, model: TextModel, name: str) -> Any:
    return getattr(model.defaults.generation if getattr(options, name) is None else options, name)


def _sampling(options: Options, model: TextModel, vocab_size: int, copy: int) -> Sampling:
    chosen = functools.partial(_chosen, options, model)
    seed = options.seed
    if seed is None and model.defaults.seeds:
        seed = model.defaults.seeds.getrandbits(63)
    temperature, top_p = chosen("temperature"), chosen("top_p")
    return Sampling(
        temperature=0.0 if temperature < _GREEDY_BELOW or top_p == 0 else temperature,
        top_k=chosen("top_k") if 0 < chosen("top_k") < vocab_size else 0,
        top_p=top_p or 1.0,
        min_p=chosen("min_p"),
        # Each choice has a seed of its own, which wraps around within 64 bits.
        seed=None if seed is None else (seed + copy + (1 << 63)) % (1 << 64) - (1 << 63),
        presence_penalty=chosen("presence_penalty"),
        frequency_penalty=chosen("frequency_penalty"),
        repetition_penalty=chosen("repetition_penalty"),
        logit_bias={id: max(-100.0, min(100.0, bias)) for id, bias in (options.logit_bias or {}).items()},
    )
