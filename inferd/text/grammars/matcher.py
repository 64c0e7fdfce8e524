"""Token masks from llguidance, for the engine's process."""

import functools
from types import SimpleNamespace

import llguidance
import llguidance.numpy
import numpy as np

from inferd.errors import StartupError
from inferd.text.grammars.grammar import PREAMBLE, SPECIAL_NAMES, Grammar
from inferd.text.tokenizer import Tokenizer

# Terse errors, since the verbose ones quote the user's text.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_CACHED_GRAMMARS = 64


class GrammarError(Exception):
    """A grammar cannot be compiled or followed. Only its own request fails."""


class GrammarCompiler:
    """llguidance would take every added token as special, and so never let `</think>` stand in a string. Here it sees
    all of the model's tokens as text, and after them special tokens of its own: one for each marker, and an end."""

    def __init__(self, tokenizer: str, vocab_size: int) -> None:
        """Never raises: a tokenizer that cannot be read fails only the requests that have a grammar."""
        self._vocab_size = vocab_size
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_anew)
        self._problem = ""
        try:
            self._load(Tokenizer.load(tokenizer))
        except (StartupError, ValueError) as error:
            self._problem = str(error).partition("\n")[0]

    def matcher(self, grammar: Grammar, stop_token_ids: list[int]) -> "Matcher":
        if self._problem:
            raise GrammarError(f"grammars cannot be used with this tokenizer: {self._problem}")
        # A stop token that is ordinary text stays allowed where the grammar asks for that text.
        never = [*grammar.banned, *self._added_ids.intersection(stop_token_ids)]
        place = self._compile(grammar.lark) if grammar.lark else None
        if place is not None and grammar.binding:
            _check(place)
        place = None if place is None or place.is_error() else place.deep_copy()
        return Matcher(grammar, place, self._vocab_size, stop_token_ids, never)

    def _load(self, tokenizer: Tokenizer) -> None:
        first_slot = 32 * _words(self._vocab_size)
        texts = tokenizer.vocabulary_bytes()[: self._vocab_size]
        tokens = [*texts, *[b""] * (first_slot - len(texts)), *(b"\xff" + name.encode() for name in SPECIAL_NAMES)]
        self._added_ids = frozenset(tokenizer.added_ids.values())
        self._vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokens)))

    def _compile_anew(self, lark: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._vocabulary, PREAMBLE + lark, log_level=0, limits=_LIMITS)


class _Vocabulary(SimpleNamespace):
    """What llguidance asks of a tokenizer. It encodes only to force tokens, which no grammar here lets it do."""

    def __init__(self, tokens: list[bytes]) -> None:
        super().__init__(tokens=tokens, eos_token_id=len(tokens) - 1, bos_token_id=None)

    def __call__(self, text: bytes) -> list[int]:
        return []


class Matcher:
    """One reply's place in its grammar. Stop tokens are allowed exactly where the reply may end."""

    def __init__(
        self,
        grammar: Grammar,
        place: llguidance.LLMatcher | None,
        vocab_size: int,
        stop_ids: list[int],
        never_ids: list[int],
    ) -> None:
        self._grammar = grammar
        self._place = place
        self._stop_ids = frozenset(stop_ids)
        self._stopped = False
        self._count = 0
        self._words = _words(vocab_size)
        self._slots = {token: slot for slot, token in enumerate(grammar.markers)}
        self._stop_bits = _bits(stop_ids, self._words)
        self._allowed_bits = ~_bits([*never_ids, *range(vocab_size, 32 * self._words)], self._words)

    @property
    def finished(self) -> bool:
        return self._stopped or (self._place is not None and self._place.is_stopped())

    def masks(self, drafts: list[int]) -> np.ndarray:
        """The tokens allowed before each draft and after the last, as bits. Raises `GrammarError`."""
        if self._place is not None:
            try:
                return self._follow(self._place, drafts)
            except GrammarError:
                self._give_up()
        return np.tile(self._allowed_bits | self._stop_bits, (len(drafts) + 1, 1))

    def accept(self, token: int) -> None:
        self._count += 1
        if token in self._stop_ids:
            self._stopped = True
        elif self._place is not None and not self._consume(self._place, token):
            self._give_up()

    def _follow(self, place: llguidance.LLMatcher, drafts: list[int]) -> np.ndarray:
        masks = np.zeros((len(drafts) + 1, self._words + 1), np.int32)  # The last word has the markers' slots.
        self._fill(place, masks, 0)
        taken = 0
        for draft in drafts:
            if draft in self._stop_ids or not masks[taken, draft // 32] >> (draft % 32) & 1:
                break
            self._consume(place, draft)
            taken += 1
            self._fill(place, masks, taken)
        masks[taken + 1 :] = -1
        if taken:
            place.rollback(taken)
        return np.ascontiguousarray(masks[:, : self._words])

    def _fill(self, place: llguidance.LLMatcher, masks: np.ndarray, row: int) -> None:
        if not place.is_stopped():
            llguidance.numpy.fill_next_token_bitmask(place, masks, row)
        _check(place)
        mask, slots = masks[row, : self._words], int(masks[row, self._words])
        fitting = [token for token, slot in self._slots.items() if slots >> slot & 1]
        budget = self._grammar.budget
        if budget and self._count + row >= budget[0] and budget[1] in fitting:
            mask[:] = _bits([budget[1]], self._words)
            return
        mask &= self._allowed_bits
        for token in fitting:
            mask.view(np.uint32)[token // 32] |= 1 << token % 32
        if place.is_stopped() or place.is_accepting():
            mask |= self._stop_bits

    def _consume(self, place: llguidance.LLMatcher, token: int) -> bool:
        if token in self._slots and place.validate_tokens([marker := 32 * self._words + self._slots[token]]):
            token = marker
        return place.consume_token(token)

    def _give_up(self) -> None:
        if self._grammar.binding and self._place is not None:
            raise _failure(self._place)
        self._place = None


def _words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def _bits(ids: list[int], words: int) -> np.ndarray:
    bits = np.zeros(words, np.uint32)
    for id in ids:
        if id < 32 * words:
            bits[id // 32] |= 1 << id % 32
    return bits.view(np.int32)


def _check(place: llguidance.LLMatcher) -> None:
    if place.is_error():
        raise _failure(place)


def _failure(place: llguidance.LLMatcher) -> GrammarError:
    cause = place.get_error().partition("\n")[0][:300]
    return GrammarError(f"the grammar cannot be followed: {cause}")
