"""A tokenizer that remembers the pieces of recent prompts, so that a growing chat is tokenised only once."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any, Self

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from inferd.text.control import ControlTokens
from inferd.text.effort import current_effort
from inferd.text.errors import InputError, too_long
from inferd.text.tokenizer_files import TokenizerFiles, read_tokenizer
from inferd.text.windows import WINDOW_CHARS, encode_in_windows

CACHE_BYTES = 256 << 20
MAX_COUNTED_TOKENS = 2 << 20
_ENTRY_BYTES = 256  # What an entry costs beside its text and ids.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies spell printable bytes as themselves, and the others as U+0100 and up.
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class TokenLimit:
    """Tokenising stops soon after this many tokens, with the error for the count so far."""

    tokens: int
    error: Callable[[int], InputError]

    @classmethod
    def of_context(cls, context_tokens: int, field: str) -> Self:
        """A text that is only somewhat too long is counted to its end, so that the caller can say by how much."""
        return cls(2 * context_tokens, lambda count: too_long(field, f"{count} or more", context_tokens, count))

    @classmethod
    def of_counting(cls, field: str) -> Self:
        """For a text that the model need not be able to hold."""
        return cls(MAX_COUNTED_TOKENS, lambda _: InputError(field, f"at most {MAX_COUNTED_TOKENS} tokens are counted"))

    def check(self, count: int) -> None:
        if count > self.tokens:
            raise self.error(count)


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    edges: list[int]
    """The offsets in the text at which it was cut into pieces, from its start to its end."""
    positions: list[int]
    """How many tokens come before each edge."""


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: TokenizerFiles, chat_template: str | None = None) -> None:
        """`chat_template` replaces that of the files."""
        self._backend = files.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self.size: int = self._backend.get_vocab_size()
        self.named_tokens = files.special_tokens_map
        self.eos_id: int | None = self._backend.token_to_id(self.named_tokens.get("eos_token", ""))
        added = self._backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.chat_template = chat_template or files.chat_template

        written = f"{self.chat_template} {self.named_tokens}"
        self.control = ControlTokens(added.values(), written)
        self._control_ids = frozenset(self.added_ids[text] for text in self.control.texts)
        self._speller = _without_tokens(self._backend, added, self._control_ids)
        cuts = _safe_cuts(list(added.values()), written)
        self._cut = re.compile("|".join(map(re.escape, cuts)) or "(?!)")
        probe = self._backend.encode("a")
        frame = probe.special_tokens_mask
        first, last = (frame.index(0), len(frame) - frame[::-1].index(0)) if 0 in frame else (len(frame), len(frame))
        self._before, self._after = probe.ids[:first], probe.ids[last:]
        self._pieces: OrderedDict[tuple[str, str], array[int]] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()
        self._token_bytes: dict[int, bytes] = {}

    @classmethod
    def load(cls, source: str, chat_template: str | None = None) -> Self:
        return cls(read_tokenizer(source), chat_template)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, cache_salt: str = "", limit: TokenLimit | None = None
    ) -> list[int]:
        return self.encode_pieces(text, add_special_tokens, cache_salt, limit).ids

    def forget(self) -> None:
        """Drops the remembered pieces, which are users' text."""
        with self._lock:
            self._pieces.clear()
            self._cached_bytes = 0

    def encode_pieces(self, text: str, add_special_tokens: bool, cache_salt: str, limit: TokenLimit | None) -> Encoded:
        """What `control` has escaped stays ordinary text. Pieces are remembered for each `cache_salt`, so timing tells
        nobody what others have sent."""
        limit = limit or TokenLimit.of_counting("prompt")
        edges = [0, *(match.start() for match in islice(self._cut.finditer(text, 1), limit.tokens + 1)), len(text)]
        limit.check(len(edges) - 2)
        keys = [(cache_salt, text[start:end]) for start, end in pairwise(edges)]
        known = {}
        with self._lock:
            for key in keys:
                if (piece := self._pieces.get(key)) is not None:
                    self._pieces.move_to_end(key)
                    known[key] = piece
        fresh = {key: array("I") for key in keys if key not in known}
        effort, count = current_effort(), 0
        for piece_text, more in self._encode_each([piece_text for _, piece_text in fresh]):
            effort.check()
            limit.check(count := count + len(more))
            fresh[cache_salt, piece_text].extend(more)
        self._remember(fresh)
        known |= fresh
        pieces, ids = [known[key] for key in keys], array("I", self._before if add_special_tokens else ())
        positions = list(accumulate(map(len, pieces), initial=len(ids)))
        limit.check(positions[-1])
        for piece in pieces:
            ids += piece
        ids.extend(self._after if add_special_tokens else ())
        return Encoded(ids.tolist(), edges, positions)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are kept. Ids past the vocabulary, which padded models can draw, have no text."""
        return self._backend.decode(ids, skip_special_tokens=False)

    def spelling(self, id: int) -> str:
        """The token as the vocabulary lists it."""
        return self._backend.id_to_token(id) or ""

    def token_bytes(self, id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if (known := self._token_bytes.get(id)) is None:
            known = self._token_bytes[id] = self._find_bytes(id)
        return known

    def vocabulary_bytes(self) -> list[bytes]:
        return list(map(self._find_bytes, range(self.size)))

    def _find_bytes(self, id: int) -> bytes:
        alone = self.decode([id])
        if "\ufffd" not in alone:
            # Some decoders drop the space that begins a text, so take the second of two.
            return self.decode([id, id])[len(alone) :].encode()
        spelling = self.spelling(id)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if all(char in _BYTE_OF_CHAR for char in spelling):
            return bytes(_BYTE_OF_CHAR[char] for char in spelling)
        return alone.encode()

    def _encode_each(self, texts: list[str]) -> Iterator[tuple[str, list[int]]]:
        """Each text with its ids, which may come in several parts. Little is tokenised at a time."""
        batch: dict[str, str] = {}
        batch_chars = 0
        for text in texts:
            plain = self.control.unescape(text)
            if plain != text and len(self.control.pattern.findall(plain)) != len(self.control.pattern.findall(text)):
                yield from ((text, ids) for ids in self._spell(text))
            elif len(text) > WINDOW_CHARS:
                yield from ((text, ids) for ids in encode_in_windows(self._backend, plain))
            else:
                batch[text] = plain
                batch_chars += len(text)
            if batch_chars > WINDOW_CHARS or text is texts[-1]:
                # The batch call releases the GIL, and skips the offsets.
                encodings = self._backend.encode_batch_fast(list(batch.values()), add_special_tokens=False)
                yield from zip(batch, (each.ids for each in encodings), strict=True)
                batch, batch_chars = {}, 0

    def _spell(self, text: str) -> Iterator[list[int]]:
        """The ids of a text in which a user has spelled a control token."""
        for index, part in enumerate(self.control.pattern.split(text)):
            if index % 2:
                yield [self.added_ids[part]]
                continue
            for ids in encode_in_windows(self._speller, self.control.unescape(part)):
                # A vocabulary that lists a control token may also reach it by merging.
                yield ids if self._control_ids.isdisjoint(ids) else [each for id in ids for each in self._apart(id)]

    def _apart(self, id: int) -> list[int]:
        if id not in self._control_ids:
            return [id]
        return [each for char in self.spelling(id) for each in self._speller.encode(char, add_special_tokens=False).ids]

    def _remember(self, pieces: dict[tuple[str, str], "array[int]"]) -> None:
        with self._lock:
            for key, ids in pieces.items():
                if key not in self._pieces:
                    self._pieces[key] = ids
                    self._cached_bytes += _cost_bytes(key, ids)
            while self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= _cost_bytes(*self._pieces.popitem(last=False))


def _cost_bytes(key: tuple[str, str], ids: "array[int]") -> int:
    return len(key[0]) + len(key[1]) * (1 if key[1].isascii() else 4) + ids.itemsize * len(ids) + _ENTRY_BYTES


def _without_tokens(backend: Backend, added: dict[int, AddedToken], left_out: frozenset[int]) -> Backend:
    """A tokenizer that shares the vocabulary. It keeps the other added tokens whose ids the vocabulary fixes."""
    other = Backend(backend.model)
    other.normalizer, other.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    other.add_tokens([token for id, token in added.items() if id not in left_out and other.id_to_token(id)])
    return other


def _safe_cuts(added: Sequence[Any], template: str) -> list[str]:
    """The template's added tokens before which a text can be cut without changing its ids.

    A tokenizer first splits its input at the added tokens, and treats each stretch between them on its own. So a cut
    is safe where such a split is certain, and where nothing on one side looks at the other.
    """
    raw = [token for token in added if not token.normalized]
    if any(token.single_word for token in raw):
        return []
    return [
        cut.content
        for cut in raw
        if cut.content in template
        and not cut.content[0].isspace()
        and not any(token.lstrip and token.content.startswith(cut.content) for token in raw)
        and not _may_straddle((token.content for token in raw), cut.content)
    ]


def _may_straddle(tokens: Iterable[str], cut: str) -> bool:
    """Whether one of the tokens could begin before `cut` and reach into it."""
    tails = (token[k:] for token in tokens if cut[0] in token[1:] for k in range(1, len(token)))
    return any(cut.startswith(tail) or tail.startswith(cut) for tail in tails)
