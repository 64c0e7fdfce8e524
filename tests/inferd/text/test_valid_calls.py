"""Whatever a schema allows, written as the model's own template writes it and in any order, passes the masks and is
read back. The jsonschema library judges what is valid."""

import functools
import json
import os
import random

import jsonschema
import pytest

from inferd.text.conversation import Tool
from inferd.text.grammars.constraints import tool_schema
from inferd.text.prompts.jinja import compile_template
from tests.support.serving.replies import Speaker, first_masked
from tests.support.serving.vocabularies import EVERY_PUBLISHED, published_template

ROUNDS = int(os.environ.get("VALID_CALL_ROUNDS", "12"))
WORDS = [
    *("a", "Zoë", "日本🙂", " ", "\n", "\t", "\x7f", "\x01", '"', "\\", "\\n", "10115", "1.5", "true", "None", "null"),
    *("{", "}", "[", "]", ",", ":", '{"bags": 2}', "<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|im_start|>", "<|tool_call>", "<tool_call|>", "<channel|>", "<|turn>", "<|python_tag|>", "<parameter=a>"),
    *("</parameter>", "\n</parameter>\nx", "</function>", "<function=f>", "<tool_response>"),
]
NAMES = ["a", "ab", "b c", "é-1", "type", "name", "$top", "x:y", "odd: key", "a,b", "a>b", 'q"', "1", "pattern"]
OTHER_NAMES = ["z", "abc", "more ü", "http://z", "a.b"]
PATTERNS = {
    "^[0-9]{3}$": ["123"],
    r"^\d+(\.\d+)?$": ["1", "10.5"],
    "b+": ["abba", "b", '\n"b\\'],
    "^(?!_)[a-z_@.]+$": ["shed@example.org"],
    r"(^a|c$)|^\/x\/": ["ab", "bc", "/x/y"],
    r"^[^\s]+$": ["</think>", 'a"b'],
    r"\bword\b": ["a word"],
    "^.*[a-m].{60}x$": ["a" * 61 + "x"],
    "^$|^[[a]+?$": ["", "[a"],
}
FORMATS = {"uri": "https://example.org/a?b=%20", "date": "2024-02-29", "date-time": "2024-01-31T10:00:00Z"}
NUMBERS = [0, 1, -1, 7, 20, 20.0, -3.0, 0.5, -0.25, 12.75, 100, 1e-07, -2.5e-05, 1e22, 2**53 - 1, 10**20]


class Maker:
    """Makes a schema together with a function that draws values for it."""

    def __init__(self, rng, strict):
        self.rng, self.strict, self.definitions = rng, strict, {}

    def text(self):
        return "".join(self.rng.choices(WORDS, k=self.rng.randrange(4)))

    def anything(self, depth=2):
        pick = self.rng.choice
        nested = [
            lambda: [self.anything(depth - 1) for _ in range(pick([0, 1, 3]))],
            lambda: {name: self.anything(depth - 1) for name in self.rng.sample(OTHER_NAMES, pick([0, 1, 3]))},
        ]
        return pick([self.text, lambda: pick(NUMBERS), lambda: pick([True, False, None]), *nested * (depth > 0)])()

    def schema(self, depth):
        simple = [self.string, self.string, self.number, self.word, self.constants, lambda: ({}, self.anything)]
        nested = [self.array, self.object, self.choice, self.reference]
        maker = self.rng.choice(simple + nested * (depth > 0))
        return maker(depth - 1) if maker in nested else maker()

    def string(self):
        pick = self.rng.choice
        patterns = list(PATTERNS)[:3] if self.strict else list(PATTERNS)
        pattern, format = pick(patterns), pick(list(FORMATS))
        rules, draw = pick(
            [
                *[({}, self.text)] * 2,
                ({"minLength": 2, "maxLength": 30.0}, lambda: self.text().replace("\x7f", "") + "xy"),
                ({"pattern": pattern}, lambda: pick(PATTERNS[pattern])),
                ({"format": format}, lambda: FORMATS[format]),
            ]
        )
        return {"type": "string"} | rules, draw

    def number(self):
        pick = self.rng.choice
        rules = {pick(["minimum", "exclusiveMinimum"]): pick([-5, 0, 0.25, 1]), "maximum": pick([2.5, 20, 2**53 - 1])}
        rules |= {} if self.strict else {"multipleOf": pick([1, 0.25, 5])}
        kept = {key: rules[key] for key in self.rng.sample(list(rules), self.rng.randrange(3))}
        return {"type": pick(["integer", "number"])} | kept, lambda: pick(NUMBERS)

    def word(self):
        kinds = self.rng.choice(["boolean", "null", ["boolean", "null"], ["string", "null"], ["integer", "string"]])
        return {"type": kinds}, lambda: self.anything(0)

    def constants(self):
        values = [self.anything(0 if self.strict else 1) for _ in range(3)]
        values = [value for value in values if not self.strict or isinstance(value, str)] or ["x"]
        return self.rng.choice([{"enum": values}, {"const": values[0]}]), lambda: self.rng.choice(values)

    def array(self, depth):
        (item, draw), (first, draw_first) = self.schema(depth), self.schema(depth)
        rules = self.rng.choice([{}, {"minItems": 1}, {"maxItems": 2}, {"minItems": 2, "maxItems": 3.0}])
        rules |= {} if self.strict else {"uniqueItems": False}
        if self.rng.random() < 0.3:
            schema = {"type": "array", "prefixItems": [first], "items": item} | rules
            return schema, lambda: [draw_first(), draw(), draw()][: self.rng.randrange(4)]
        return {"type": "array", "items": item} | rules, lambda: [draw() for _ in range(self.rng.randrange(4))]

    def object(self, depth):
        rng = self.rng
        listed = {name: self.schema(depth) for name in rng.sample(NAMES, rng.randrange(5))}
        required = [name for name in listed if rng.random() < 0.4]
        schema = {
            "type": "object",
            "properties": {name: each[0] for name, each in listed.items()},
            "required": required,
        }
        others, draw_other = rng.choice([(None, self.anything), (False, None), self.schema(0)])
        if others is not None:
            schema["additionalProperties"] = others

        def draw():
            members = [(name, each[1]()) for name, each in listed.items() if name in required or rng.random() < 0.7]
            members += [(name, draw_other()) for name in rng.sample(OTHER_NAMES, rng.choice([0, 0, 2])) if draw_other]
            return dict(rng.sample(members, len(members)))

        return schema, draw

    def choice(self, depth):
        (first, draw), (second, draw_second) = self.schema(depth), self.schema(depth)
        if self.strict:
            return {"anyOf": [first, {"type": "null"}]}, lambda: self.rng.choice([draw(), None])
        keyword = self.rng.choice(["anyOf", "anyOf", "oneOf", "allOf"])
        return {keyword: [first, second]}, lambda: self.rng.choice([draw, draw_second])()

    def reference(self, depth):
        item, draw = self.schema(depth)
        name = f"d{len(self.definitions)}"
        reference = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = {"type": "object", "properties": {"item": item, "next": reference}}
        return reference, lambda: self.rng.choice([{}, {"next": {"item": draw()}, "item": draw()}])

    def parameters(self):
        schema, draw = self.object(2)
        if not self.strict and self.rng.random() < 0.15:
            second, draw_second = self.object(1)
            schema = {"type": "object", self.rng.choice(["anyOf", "allOf"]): [schema, second]}
            return schema | {"$defs": self.definitions}, lambda first=draw: self.rng.choice([first, draw_second])()
        return schema | {"$defs": self.definitions}, draw


@functools.cache
def template(name):
    """Gemma's templates sort the members, and a model need not."""
    return compile_template(published_template(name).replace("| dictsort", "| items"))


def written(name, speaker, arguments):
    """The call as the template writes it."""
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    text = template(name).render(messages=[{"role": "user", "content": "go"}, call])
    syntax = speaker.markup.calls
    if syntax.may_be_bare:
        return text[text.index('{"name": "f"') : text.rindex("<|eot_id|>")]
    close = syntax.other_markers[0]
    return text[text.index(syntax.open) : text.rindex(close) + len(close)]


def as_json(value):
    """Tells true from 1, but not 20.0 from 20."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float))


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", EVERY_PUBLISHED)
def test_a_valid_call_passes_the_masks_and_is_read_back(name, strict):
    speaker, checked = Speaker(*EVERY_PUBLISHED[name]), 0
    for seed in range(ROUNDS):
        rng = random.Random(f"{name} {strict} {seed}")
        parameters, draw = Maker(rng, strict).parameters()
        validator = jsonschema.Draft202012Validator(parameters)
        tools = {"f": tool_schema(Tool("f", None, parameters, strict), "tools")}
        wanted = {"tools": tools, "must_call": rng.random() < 0.5}
        for arguments in [each for each in (draw() for _ in range(12)) if validator.is_valid(each)][:4]:
            text = written(name, speaker, arguments)
            tokens = [*speaker.tokens(text), speaker.eos]
            masked = first_masked(speaker.matcher(**wanted), tokens)
            assert masked is None, (seed, parameters, text, speaker.tokenizer.decode(tokens[: masked + 1]))
            reasoning, content, [(called, found)] = speaker.parse(text, tools)
            assert (reasoning, content, called) == ("", "", "f")
            if as_json(found) != as_json(arguments):
                # Without quotes, "1" and 1 are written alike. Then either is right, if the schema allows both.
                assert speaker.syntax == "qwen3_coder" and validator.is_valid(found), (seed, parameters, text, found)
                assert all(is_written_alike(found[key], value) for key, value in arguments.items()), (seed, text, found)
            checked += 1
    assert checked > ROUNDS


def is_written_alike(found, value):
    forms = [{str(each), json.dumps(each, ensure_ascii=False)} for each in (found, value)]
    return as_json(found) == as_json(value) or (
        isinstance(found, str) != isinstance(value, str) and forms[0] & forms[1]
    )
