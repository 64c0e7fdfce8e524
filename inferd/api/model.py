"""What the text process knows about the model."""

from dataclasses import dataclass
from typing import Any, Self

from inferd.api.decoding import check_token_ids
from inferd.api.defaults import Defaults
from inferd.text.chat import ChatTemplate
from inferd.text.checkpoint import read_generation
from inferd.text.errors import InputError
from inferd.text.markup import Markup
from inferd.text.tokenizer import Tokenizer

MAX_TOKENIZE_CHARS = 4 << 20


@dataclass(frozen=True)
class TextModel:
    defaults: Defaults
    eos_ids: frozenset[int]
    markup: Markup
    tokenizer: Tokenizer | None = None
    template: ChatTemplate | None = None

    @classmethod
    def load(
        cls,
        model: str,
        tokenizer: Tokenizer | None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        hf_overrides: dict[str, Any] | None = None,
    ) -> Self:
        added_ids = tokenizer.added_ids if tokenizer else {}
        generation, eos_ids = read_generation(model, added_ids, hf_overrides)
        if tokenizer and tokenizer.eos_id is not None:
            eos_ids.add(tokenizer.eos_id)
        template = ChatTemplate(tokenizer, tokenizer.chat_template) if tokenizer and tokenizer.chat_template else None
        markup = Markup.choose(template.source if template else "", added_ids, tool_call_parser, reasoning_parser)
        return cls(Defaults(generation), frozenset(eos_ids), markup, tokenizer, template)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(field, "this needs a tokenizer, and the server was started with --skip-tokenizer-init")
        return self.tokenizer

    def need_template(self) -> ChatTemplate:
        self.need_tokenizer("messages")
        if self.template is None:
            raise InputError("messages", "this model has no chat template; start the server with --chat-template")
        return self.template

    def check_encoded(self, ids: list[int], vocab_size: int, field: str) -> None:
        """A tokenizer may know more tokens than the model does."""
        if self.need_tokenizer(field).size > vocab_size:
            check_token_ids(ids, vocab_size, field)

    def encode_for_counting(self, text: str, field: str, add_special_tokens: bool, cache_salt: str) -> list[int]:
        """For a text that the model need not be able to hold."""
        if len(text) > MAX_TOKENIZE_CHARS:
            raise InputError(field, f"the text has {len(text)} characters, and the limit is {MAX_TOKENIZE_CHARS}")
        return self.need_tokenizer(field).encode(text, add_special_tokens=add_special_tokens, cache_salt=cache_salt)
