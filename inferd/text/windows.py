"""Tokenises a long text a window at a time, with the ids that it would get as a whole.

The tokenizers library takes over a hundred bytes for each byte of text, and a text need have no place where a cut is
certain to change nothing. So windows overlap, and are joined at a token on which they agree, far from both their edges.
"""

from bisect import bisect_left
from collections.abc import Iterator

from tokenizers import Encoding
from tokenizers import Tokenizer as Backend

from inferd.text.errors import InputError

WINDOW_CHARS = 1 << 16
_MARGIN_CHARS = 1 << 10
_WIDEST_WINDOWS = 8


def encode_in_windows(backend: Backend, text: str) -> Iterator[list[int]]:
    def encode(start: int, chars: int) -> Encoding:
        # The batch call releases the GIL.
        return backend.encode_batch([text[start : start + chars]], add_special_tokens=False)[0]

    start, chars, skipped_chars = 0, WINDOW_CHARS, 0
    window = encode(start, chars)
    while start + chars < len(text):
        # The next window begins with a token, so that it keeps step within a long run of one character.
        step = _offset(window, _first_from(window, chars - 2 * _MARGIN_CHARS))
        following, ids = encode(start + step, WINDOW_CHARS), window.ids
        end, begin = _first_from(window, step + _MARGIN_CHARS), _first_from(following, _MARGIN_CHARS)
        is_same_place = _offset(window, end) == step + _offset(following, begin)
        if step and is_same_place and end < len(ids) and ids[end : end + 1] == following.ids[begin : begin + 1]:
            yield ids[_first_from(window, skipped_chars) : end]
            start, chars, skipped_chars, window = start + step, WINDOW_CHARS, _MARGIN_CHARS, following
        elif chars < _WIDEST_WINDOWS * WINDOW_CHARS:
            window = encode(start, chars := 2 * chars)
        else:
            raise InputError(None, f"the text has a run of over {chars // 2} characters that cannot be split")
    yield window.ids[_first_from(window, skipped_chars) :]


def _first_from(window: Encoding, offset: int) -> int:
    """The index of the first token that starts at this character or later."""
    return bisect_left(range(len(window)), offset, key=lambda index: _offset(window, index))


def _offset(window: Encoding, index: int) -> int:
    return (window.token_to_chars(index) or (0, 0))[0]
