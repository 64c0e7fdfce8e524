"""Token masks from llguidance, for the engine's process."""

import functools
from typing import Any

import llguidance
import llguidance.numpy
import msgspec
import numpy as np

from inferd.errors import StartupError
from inferd.weights.files import ModelFiles, read_text

# Terse errors, since the verbose ones quote the user's text.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_CACHED_GRAMMARS = 64


class GrammarError(Exception):
    """A grammar cannot be compiled or followed. Only its own request fails."""


class GrammarCompiler:
    def __init__(self, tokenizer: str, vocab_size: int) -> None:
        """Never raises: a tokenizer that llguidance cannot read fails only the requests that have a grammar."""
        self._vocab_size = vocab_size
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_anew)
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._problem = f"{tokenizer} has no tokenizer.json"
        try:
            if (path := ModelFiles(tokenizer).with_tokenizer() / "tokenizer.json").is_file():
                self._tokenizer = _with_spare_end(msgspec.json.decode(read_text(path)), vocab_size)
        except (StartupError, OSError, ValueError, LookupError, TypeError) as error:
            self._problem = str(error)

    def matcher(self, grammar: str, stop_token_ids: list[int]) -> "Matcher":
        if self._tokenizer is None:
            raise GrammarError(f"grammars cannot be used with this tokenizer: {self._problem}")
        return Matcher(
            self._compile(self._tokenizer, grammar).deep_copy(), self._tokenizer, self._vocab_size, stop_token_ids
        )

    @staticmethod
    def _compile_anew(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        _check(matcher)
        return matcher


class Matcher:
    """One reply's place in its grammar. Stop tokens are allowed exactly where the reply may end."""

    def __init__(
        self, matcher: llguidance.LLMatcher, tokenizer: llguidance.LLTokenizer, vocab_size: int, stop_ids: list[int]
    ) -> None:
        self._matcher = matcher
        self._stop_ids = frozenset(stop_ids)
        self._stopped = False
        self._words = -(-vocab_size // 32)
        words = -(-tokenizer.vocab_size // 32)
        self._stop_bits = _bits(stop_ids, words)
        # A stop token that is ordinary text stays allowed where the grammar asks for that text.
        never = [id for id in stop_ids if tokenizer.is_special_token(id)]
        self._allowed_bits = ~_bits([*never, tokenizer.eos_token, *range(vocab_size, 32 * self._words)], words)

    @property
    def finished(self) -> bool:
        return self._stopped or self._matcher.is_stopped()

    def masks(self, drafts: list[int]) -> np.ndarray:
        """The tokens allowed before each draft and after the last, as bits. Raises `GrammarError`."""
        masks = np.zeros((len(drafts) + 1, len(self._stop_bits)), np.int32)
        self._fill(masks, 0)
        taken = 0
        for draft in drafts:
            if draft in self._stop_ids or not masks[taken, draft // 32] >> (draft % 32) & 1:
                break
            self._matcher.consume_token(draft)
            taken += 1
            self._fill(masks, taken)
        masks[taken + 1 :] = -1
        if taken:
            self._matcher.rollback(taken)
        return np.ascontiguousarray(masks[:, : self._words])

    def accept(self, token: int) -> None:
        if token in self._stop_ids:
            self._stopped = True
        elif not self._matcher.consume_token(token):
            raise GrammarError(f"the grammar does not allow token {token}: {_first_line(self._matcher)}")

    def _fill(self, masks: np.ndarray, row: int) -> None:
        if not self.finished:
            llguidance.numpy.fill_next_token_bitmask(self._matcher, masks, row)
            masks[row] &= self._allowed_bits
        _check(self._matcher)
        if self.finished or self._matcher.is_accepting():
            masks[row] |= self._stop_bits


def _with_spare_end(description: dict[str, Any], vocab_size: int) -> llguidance.LLTokenizer:
    """llguidance fixes the end token for all requests, so it gets one of its own that no mask shows."""
    added = description.setdefault("added_tokens", [])
    end = len({*range(len(description["model"]["vocab"])), *(token["id"] for token in added)})
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added.append({"id": end, "content": "<|end of grammar|>", "special": True, **flags})
    return llguidance.LLTokenizer(msgspec.json.encode(description).decode(), max(vocab_size, end + 1), end)


def _bits(ids: list[int], words: int) -> np.ndarray:
    bits = np.zeros(words, np.uint32)
    for id in ids:
        bits[id // 32] |= 1 << id % 32
    return bits.view(np.int32)


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(f"the grammar cannot be followed: {_first_line(matcher)}")


def _first_line(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]
