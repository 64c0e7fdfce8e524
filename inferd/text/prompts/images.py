"""Carries a chat's images through its template, and makes room for them among the prompt's tokens.

An image is a sign within its message's text until the template is filled, so whatever moves or joins messages keeps
it in place. The template then gets the parts that transformers would give it, and writes one token for each image.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from inferd.text.conversation import IMAGE_SIGN, Message
from inferd.text.errors import InputError
from inferd.text.prompts.habits import Json, Render
from inferd.text.prompts.landmarks import put_in, take_out
from inferd.text.tokenizer import Tokenizer, TokenLimit


@dataclass(frozen=True)
class ImageMarkup:
    token_id: int
    framed: str
    """The image's token, between the two that open and close it."""
    written: str
    """As much of that as a template writes."""
    roles: frozenset[str]
    """Those whose images the template writes. In other messages they are written into the text."""

    @classmethod
    def of(cls, ids: Sequence[int], writes_frame: bool, tokenizer: Tokenizer, render: Render) -> Self | None:
        """None if the tokenizer does not have the three tokens, or a user could spell the image's."""
        texts = [tokenizer.spelling(id) if 0 <= id < tokenizer.size else "" for id in ids]
        if not all(text in tokenizer.added_ids for text in texts) or texts[1] not in tokenizer.control.texts:
            return None
        written = "".join(texts) if writes_frame else texts[1]
        parts = [{"type": "image"}, {"type": "text", "text": "@text"}]
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {}}}
        asking: list[Json] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        chats: dict[str, list[Json]] = {
            "user": [{"role": "user", "content": parts}],
            "tool": [*asking, {"role": "tool", "content": parts, "tool_call_id": "a"}],
        }
        prompts = {role: render(chat, None, {}) for role, chat in chats.items()}
        roles = frozenset(role for role, text in prompts.items() if text.count(written) == 1 and "@text" in text)
        return cls(ids[1], "".join(texts), written, roles)

    def content(self, role: str, text: str) -> str | list[Json]:
        """A message's content for a template, which may trim each part. So no landmark stays at a part's edge."""
        parts: list[Json] = []
        for index, stretch in enumerate(text.split(IMAGE_SIGN)[::2]):
            parts += [{"type": "image"}] if index else []
            plain, offsets = take_out(stretch)
            start, end = len(plain) - len(plain.lstrip()), len(plain.rstrip())
            kept = {name: min(at, end) for name, at in offsets.items() if end and (at > start or not index)}
            parts += [{"type": "text", "text": put_in(plain, kept)}] if plain else []
        return parts if role in self.roles else "".join(part.get("text", self.written) for part in parts)

    def placed(self, text: str, messages: Iterable[Message]) -> tuple[str, dict[str, int], list[int]]:
        """As `take_out`, for a prompt with images. Also gives their indices, in the messages' order.

        A landmark that follows an image in its message follows it in the prompt, wherever the template puts its text.
        """
        text, offsets = take_out(text.replace(self.written, self.framed))
        starts = [found.start() for found in re.finditer(re.escape(self.framed), text)]
        contents = [each.content.split(IMAGE_SIGN) for each in messages if IMAGE_SIGN in each.content]
        order = [int(index) for pieces in contents for index in pieces[1::2]]
        if len(starts) != len(order):
            raise InputError("messages", f"they have {len(order)} images, but the chat template writes {len(starts)}")
        images = iter(starts)
        for pieces in contents:
            own = [next(images) for _ in pieces[1::2]]
            for name in take_out(pieces[0])[1]:
                offsets.setdefault(name, own[0])
            for start, stretch in zip(own, pieces[2::2], strict=True):
                for name in take_out(stretch)[1]:
                    offsets[name] = max(offsets.get(name, 0), start + len(self.framed))
        return text, offsets, order


class Widened:
    """A prompt in which each image's one token has become as many as the image takes."""

    def __init__(self, ids: list[int], token_id: int, sizes: list[int], limit: TokenLimit) -> None:
        if (count := ids.count(token_id)) != len(sizes):
            raise InputError("messages", f"they have {len(sizes)} images, but the prompt has places for {count}")
        self._added = list(accumulate((size - 1 for size in sizes), initial=0))
        limit.check(len(ids) + self._added[-1])
        self._places: list[int] = []
        self.ids: list[int] = []
        done = 0
        for size in sizes:
            self._places.append(place := ids.index(token_id, done))
            self.ids += ids[done:place] + [token_id] * size
            done = place + 1
        self.ids += ids[done:]
        self.starts = self.moved(self._places)

    def moved(self, positions: Iterable[int]) -> list[int]:
        return [position + self._added[bisect_left(self._places, position)] for position in positions]
