"""A tokenizer that remembers the pieces of recent prompts, so that a growing chat is tokenised only once."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Self

from inferd.text.errors import too_long
from inferd.text.tokenizer_files import TokenizerFiles, read_tokenizer

CACHE_CHARS = 64 << 20
_ENTRY_CHARS = 256  # What an entry costs beside its text.
_CHARS_PER_TOKEN = 8  # Twice that of ordinary text.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies spell printable bytes as themselves, and the others as U+0100 and up.
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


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

        cuts = _safe_cuts(list(added.values()), f"{self.chat_template} {self.named_tokens}")
        self._cut = re.compile("|".join(map(re.escape, cuts)) or "(?!)")
        probe = self._backend.encode("a")
        frame = probe.special_tokens_mask
        first, last = (frame.index(0), len(frame) - frame[::-1].index(0)) if 0 in frame else (len(frame), len(frame))
        self._before, self._after = probe.ids[:first], probe.ids[last:]
        self._pieces: OrderedDict[tuple[str, str], array[int]] = OrderedDict()
        self._cached_chars = 0
        self._lock = threading.Lock()
        self._token_bytes: dict[int, bytes] = {}

    @classmethod
    def load(cls, source: str, chat_template: str | None = None) -> Self:
        return cls(read_tokenizer(source), chat_template)

    def encode(self, text: str, *, add_special_tokens: bool = False, cache_salt: str = "") -> list[int]:
        """Pieces are remembered for each `cache_salt`, so timing tells nobody what others have sent."""
        edges = [0, *(match.start() for match in self._cut.finditer(text, 1)), len(text)]
        keys = [(cache_salt, text[start:end]) for start, end in pairwise(edges)]
        known = {}
        with self._lock:
            for key in keys:
                if (piece := self._pieces.get(key)) is not None:
                    self._pieces.move_to_end(key)
                    known[key] = piece
        missing = [key for key in dict.fromkeys(keys) if key not in known]
        fresh = dict(zip(missing, self._encode_each([piece for _, piece in missing]), strict=True))
        self._remember(fresh)
        known |= fresh
        ids = array("I", self._before if add_special_tokens else ())
        for key in keys:
            ids += known[key]
        ids.extend(self._after if add_special_tokens else ())
        return ids.tolist()

    def refuse_overlong(self, text: str, limit: int, field: str) -> None:
        """Finds text far beyond `limit` tokens from its beginning alone. The caller checks the exact count."""
        chars = _CHARS_PER_TOKEN * limit
        while chars < len(text):
            # The margin is for the word that the cut may have split into more tokens.
            if (count := len(self._encode_each([text[:chars]])[0])) > limit + 64:
                raise too_long(field, f"more than {count - 64}", limit, count - 64)
            chars *= 2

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

    def _encode_each(self, texts: list[str]) -> list["array[int]"]:
        # The batch call releases the GIL, and skips the offsets.
        return [array("I", each.ids) for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _remember(self, pieces: dict[tuple[str, str], "array[int]"]) -> None:
        with self._lock:
            for key, ids in pieces.items():
                if key not in self._pieces:
                    self._pieces[key] = ids
                    self._cached_chars += _cost_chars(key)
            while self._cached_chars > CACHE_CHARS:
                self._cached_chars -= _cost_chars(self._pieces.popitem(last=False)[0])


def _cost_chars(key: tuple[str, str]) -> int:
    return len(key[0]) + len(key[1]) + _ENTRY_CHARS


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
