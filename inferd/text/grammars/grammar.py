"""What the text process tells the engine about the tokens that a reply may have."""

import msgspec

SPECIAL_NAMES = (*(f"<marker{slot}>" for slot in range(8)), "<end>")
"""The only tokens that are special to llguidance."""
# With forcing, a mask would allow only one of the ways to split a fixed text into tokens.
PREAMBLE = '%llguidance {"no_forcing": true}\n'


class Grammar(msgspec.Struct, frozen=True):
    lark: str | None = None
    """In llguidance's dialect. None leaves the reply free."""
    markers: tuple[int, ...] = ()
    """The tokens that `lark` calls `<marker0>`, `<marker1>` and so on. Such a token is a marker wherever the grammar
    has a place for it. Everywhere else it is the text that it spells, like any other token."""
    banned: tuple[int, ...] = ()
    budget: tuple[int, int] | None = None
    """A number of tokens, and a marker that is forced as soon as it fits once the reply has that many."""
    binding: bool = True
    """Otherwise a reply that turns out too costly to follow goes on without masks, and does not fail."""

    @property
    def size_bytes(self) -> int:
        return len(self.lark or "")
