"""A model's markup, with the masks and the parser that a reply passes through."""

import functools
import json
import tempfile

import numpy as np

from inferd.text.detokenizer import Detokenizer
from inferd.text.events import Arguments, CallBegun, CallEnded, Reasoning, Text
from inferd.text.grammars.constraints import Constraints, reply_grammar
from inferd.text.grammars.matcher import GrammarCompiler
from inferd.text.markup import Markup
from inferd.text.parser import ReplyParser
from inferd.text.tokenizer import Tokenizer
from tests.support.serving.vocabularies import VOCAB_SIZE, pretrained


@functools.cache
def compiler(family):
    with tempfile.TemporaryDirectory() as folder:
        pretrained(family).save_pretrained(folder)
        return GrammarCompiler(folder, VOCAB_SIZE)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def first_masked(matcher, tokens):
    """The index of the first token that its mask forbids, or None."""
    for index, token in enumerate(tokens):
        if not matcher.masks([])[0, token // 32] >> token % 32 & 1:
            return index
        matcher.accept(token)
    return None


def summed(events):
    """The reasoning, the content, and each call's name and arguments. Those of a call that never ends stay text."""
    calls = []
    for event in events:
        if isinstance(event, CallBegun):
            calls.append((event.name, ""))
        elif isinstance(event, Arguments | CallEnded):
            name, text = calls.pop()
            calls.append((name, text + event.text if isinstance(event, Arguments) else json.loads(text)))
    return *("".join(event.text for event in events if isinstance(event, kind)) for kind in (Reasoning, Text)), calls


class Speaker:
    def __init__(self, family, syntax):
        self.family, self.syntax = family, syntax
        self.tokenizer = Tokenizer(pretrained(family))
        self.markup = Markup.choose("", self.tokenizer.added_ids, syntax, "gemma4" if syntax == "gemma4" else "qwen3")
        self.eos = self.tokenizer.eos_id

    def tokens(self, reply):
        """A list of texts is tokenised piece by piece."""
        return [
            token for text in ([reply] if isinstance(reply, str) else reply) for token in self.tokenizer.encode(text)
        ]

    def matcher(self, thinking="over", **wanted):
        return compiler(self.family).matcher(reply_grammar(self.markup, thinking, Constraints(**wanted)), [self.eos])

    def allows(self, reply, thinking="over", **wanted):
        """Whether it is a whole reply, none of whose tokens is masked."""
        return first_masked(self.matcher(thinking, **wanted), [*self.tokens(reply), self.eos]) is None

    def events(self, tokens, tools, thinking="over", **options):
        parser = ReplyParser(self.markup, thinking, tools, **options)
        detokenizer = Detokenizer(self.tokenizer, [], self.tokenizer.special_ids - {*self.markup.marker_ids.values()})
        events = [event for token in tokens for event in parser.feed(detokenizer.add(token), token)]
        return events + parser.feed(detokenizer.rest(), None, last=True)

    def parse(self, reply, tools, thinking="over", **options):
        return summed(self.events(self.tokens(reply), tools, thinking, **options))
