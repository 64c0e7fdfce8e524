"""Finds where messages lie in a prompt, without rendering it a second time.

A message's text carries landmarks through the template, and they are taken out before the prompt is tokenised. They
stand within the text's outer whitespace, so a template that trims the text or tests it for emptiness sees no change.
"""

from bisect import bisect_right
from collections.abc import Sequence

from msgspec.structs import replace

from inferd.text.conversation import Message
from inferd.text.tokenizer import Encoded, Tokenizer

_SIGN = "\udfff"  # A surrogate, which valid text never has.
SHARED_END, CONTINUE = "shared", "continue"


def landmark(name: str | int) -> str:
    return f"{_SIGN}{name}{_SIGN}"


def with_landmarks(messages: Sequence[Message], first: int) -> list[Message]:
    """Marks each text's end by its message's index, the client's marks, and the start of the message `first`."""
    marked = []
    for index, message in enumerate(messages):
        text = message.content
        if end := len(text.rstrip()):
            text = f"{text[:end]}{_SIGN}{index}{_SIGN}{text[end:]}"
        if end and (message.marks or index == first):
            start = len(text) - len(text.lstrip())
            places = {f"mark{index}.{offset}": min(max(offset, start), end) for offset in message.marks}
            text = put_in(text, places | {SHARED_END: start} if index == first else places)
        marked.append(replace(message, content=text))
    return marked


def put_in(text: str, offsets: dict[str, int]) -> str:
    for name, at in sorted(offsets.items(), key=lambda place: -place[1]):
        text = text[:at] + landmark(name) + text[at:]
    return text


def last_index_in(text: str) -> int | None:
    """The index of the last message whose text this one holds."""
    return next((int(name) for name in reversed(text.split(_SIGN)[1::2]) if name.isdigit()), None)


def take_out(text: str) -> tuple[str, dict[str, int]]:
    """The text without its landmarks, and the offset of each."""
    parts, offsets, offset = text.split(_SIGN), {}, 0
    for before, name in zip(parts[::2], parts[1::2], strict=False):
        offsets[name] = (offset := offset + len(before))
    return "".join(parts[::2]), offsets


class Places:
    """The token positions of a prompt's landmarks."""

    def __init__(self, text: str, offsets: dict[str, int], encoded: Encoded) -> None:
        self._text, self._offsets, self._encoded = text, offsets, encoded

    def message_ends(self, messages: Sequence[Message], turn_end: str, call_end: str) -> list[int]:
        """A message ends with the token that closes its turn or its last call. If there is none before the next
        message's text, it ends with its own text, and that position is an estimate."""
        own = [self._offsets.get(str(index)) for index in range(len(messages))]
        bounds = [len(self._text)]
        for offset in reversed(own[1:]):
            bounds.append(bounds[-1] if offset is None else offset)
        ends: list[int] = []
        at = 0
        for message, offset, bound in zip(messages, own, reversed(bounds), strict=False):
            at = max(at, offset or 0)
            closer = self._text.rfind(call_end, at, bound) if message.calls and call_end else -1
            if closer < 0 and turn_end:
                closer = self._text.find(turn_end, at, bound)
            ends.append(max(self._estimate(at) if closer < 0 else self._estimate(closer) + 1, ends[-1] if ends else 0))
            at = max(at, closer + 1)
        return ends

    def before(self, name: str, tokenizer: Tokenizer, cache_salt: str) -> int | None:
        """How many tokens do not depend on what follows a landmark. None if the template left it out."""
        if (offset := self._offsets.get(name)) is None:
            return None
        index, start, end = self._piece(offset)
        if offset - start <= end - offset:
            position = self._encoded.positions[index]
            position += len(tokenizer.encode(self._text[start:offset], cache_salt=cache_salt))
        else:
            position = self._encoded.positions[index + 1]
            position -= len(tokenizer.encode(self._text[offset:end], cache_salt=cache_salt))
        return max(0, position - 1)  # The last token may merge with what follows.

    def _estimate(self, offset: int) -> int:
        """Exact at the start of a piece, which is where control tokens stand."""
        index, start, end = self._piece(offset)
        first, last = self._encoded.positions[index : index + 2]
        return first + (last - first) * (offset - start) // max(1, end - start)

    def _piece(self, offset: int) -> tuple[int, int, int]:
        edges = self._encoded.edges
        index = min(bisect_right(edges, offset), len(edges) - 1) - 1
        return index, edges[index], edges[index + 1]
