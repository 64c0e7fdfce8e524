"""What the text process knows about the model."""

from dataclasses import dataclass
from typing import Any, Self

from inferd.api.decoding import check_token_ids
from inferd.api.defaults import Defaults
from inferd.images.processing import Processing
from inferd.text.checkpoint import read_generation
from inferd.text.errors import InputError
from inferd.text.markup import Markup
from inferd.text.prompts.template import ChatTemplate
from inferd.text.tokenizer import Tokenizer, TokenLimit


@dataclass(frozen=True)
class TextModel:
    defaults: Defaults
    eos_ids: frozenset[int]
    markup: Markup
    tokenizer: Tokenizer | None = None
    template: ChatTemplate | None = None
    processing: Processing | None = None
    """Of images."""

    @classmethod
    def load(
        cls,
        model: str,
        tokenizer: Tokenizer | None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        hf_overrides: dict[str, Any] | None = None,
        processing: Processing | None = None,
    ) -> Self:
        added_ids = tokenizer.added_ids if tokenizer else {}
        generation, eos_ids = read_generation(model, added_ids, hf_overrides)
        if tokenizer and tokenizer.eos_id is not None:
            eos_ids.add(tokenizer.eos_id)
        source = tokenizer.chat_template if tokenizer else None
        markup = Markup.choose(source or "", added_ids, tool_call_parser, reasoning_parser)
        images = (processing.token_ids, processing.template_writes_frame) if processing else ((), True)
        template = ChatTemplate(tokenizer, source, markup, *images) if tokenizer and source else None
        return cls(Defaults(generation), frozenset(eos_ids), markup, tokenizer, template, processing)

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
        tokenizer, limit = self.need_tokenizer(field), TokenLimit.of_counting(field)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, cache_salt=cache_salt, limit=limit)
