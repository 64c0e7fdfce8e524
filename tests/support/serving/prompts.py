"""Prompts from chat templates, for the small tokenizers."""

import functools

from inferd.text.conversation import Conversation
from inferd.text.markup import Markup
from inferd.text.prompts.template import ChatTemplate
from inferd.text.tokenizer import Tokenizer, TokenLimit
from tests.support.serving.vocabularies import EVERY_PUBLISHED, pretrained, published_template


class Prompter:
    def __init__(self, source, family="qwen"):
        self.source, self.family = source, family
        self.tokenizer = Tokenizer(pretrained(family), source)
        self.markup = Markup.choose(source, self.tokenizer.added_ids)
        self.template = ChatTemplate(self.tokenizer, source, self.markup)

    def prompt(self, messages, tools=(), variables=None, **options):
        conversation = Conversation(list(messages), list(tools), variables or {}, **options)
        return self.template.prompt(conversation, TokenLimit.of_counting("messages"))

    def text(self, *arguments, **options):
        return self.tokenizer.decode(self.prompt(*arguments, **options).tokens)


@functools.cache
def published(name):
    return Prompter(published_template(name), EVERY_PUBLISHED[name][0])
