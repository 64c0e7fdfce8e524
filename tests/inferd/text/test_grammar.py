import json
import random
import re

import numpy as np
import pytest

from inferd.text.grammar import GrammarCompiler, GrammarError
from inferd.text.grammars.constraints import Constraints, reply_grammar
from inferd.text.grammars.schemas import Schema
from inferd.text.markup import Markup
from inferd.text.parser import ReplyParser
from inferd.text.tokenizer import Tokenizer
from tests.support.vocabularies import VOCAB_SIZE, pretrained

NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
PROPERTIES = {
    "text": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 4},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "unit": {"type": "string", "enum": ["c", "celsius", "7"]},
    "level": {"type": "integer", "minimum": 3, "maximum": 9},
    "flag": {"type": ["boolean", "null"]},
    "list": {"type": "array", "items": {"enum": ["x", 1]}, "minItems": 1, "maxItems": 3},
    "node": {"$ref": "#/$defs/node"},
    "odd: key": {"const": [1]},
}
ROOT = {"type": "object", "properties": PROPERTIES, "required": ["unit", "level"], "additionalProperties": False}
TOOLS = {
    "f": Schema(ROOT | {"$defs": {"node": NODE | {"additionalProperties": False}}}),
    "bare": Schema({"type": "object", "properties": {}, "additionalProperties": False}),
}
CHECKS = {
    "text": lambda v: isinstance(v, str),
    "short": lambda v: isinstance(v, str) and 2 <= len(v) <= 4,
    "code": lambda v: re.fullmatch("[0-9]{3}", v),
    "unit": lambda v: v in ("c", "celsius", "7"),
    "level": lambda v: type(v) is int and 3 <= v <= 9,
    "flag": lambda v: v is None or type(v) is bool,
    "list": lambda v: isinstance(v, list) and 1 <= len(v) <= 3 and set(v) <= {"x", 1},
    "node": lambda v: set(v) <= {"next"} and (v.get("next") is None or CHECKS["node"](v["next"])),
    "odd: key": lambda v: v == [1],
}
CASES = [(f, s) for f in ("qwen", "plain") for s in ("hermes", "qwen3_coder")] + [
    ("gemma", "gemma4"),
    ("plain", "gemma4"),
]


class Model:
    """A tokenizer and its markup, with a sampler that knows nothing but the masks."""

    def __init__(self, folder, family, syntax):
        pretrained(family).save_pretrained(folder)
        self.tokenizer = Tokenizer(pretrained(family))
        self.compiler = GrammarCompiler(str(folder), VOCAB_SIZE)
        self.markup = Markup.choose("", self.tokenizer.added_ids, syntax, "gemma4" if syntax == "gemma4" else "qwen3")
        self.eos = self.tokenizer.eos_id

    def matcher(self, thinking="over", **wanted):
        return self.compiler.matcher(reply_grammar(self.markup, thinking, Constraints(**wanted)), [self.eos])

    def allows(self, text, thinking="over", **wanted):
        """Whether the text is a whole reply. Forced text is masked to its usual tokens, so ask for the tokens alone."""
        matcher = self.matcher(thinking, **wanted)
        try:
            for token in self.tokenizer.encode(text):
                matcher.accept(token)
        except GrammarError:
            return False
        return self.eos in allowed(matcher.masks([])[0])

    def babble(self, matcher, rng):
        """Draws allowed tokens, and now and then tries to end whatever free text it is in."""
        markup, tokens, plan = self.markup, [], []
        ends = [markup.reasoning.close, markup.calls.open, '<|"|>', "\n</parameter>\n", '"']
        while True:
            choices = allowed(matcher.masks([])[0])
            if not plan and len(choices) > 100 and rng.random() < 0.5:
                plan = self.tokenizer.encode(rng.choice(ends))
            if plan and plan[0] not in choices:
                plan = []
            token = plan.pop(0) if plan else rng.choice(choices)
            if token == self.eos:
                return self.tokenizer.decode(tokens)
            matcher.accept(token)
            tokens.append(token)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.fixture(params=CASES, ids="-".join, scope="module")
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("tokenizer"), *request.param)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("tokenizer"), "qwen", "qwen3_coder")


def test_whatever_the_masks_allow_is_a_valid_call(model):
    rng, seen = random.Random(0), set()
    for _ in range(25):
        thinking, parallel = rng.choice(["open", "possible", "over"]), rng.random() < 0.5
        text = model.babble(model.matcher(thinking, tools=TOOLS, must_call=True, parallel_calls=parallel), rng)
        parts = ReplyParser(model.markup, thinking, TOOLS).feed(text, last=True)
        assert parts.calls and not parts.content and (parallel or len(parts.calls) == 1), text
        for call in parts.calls:
            arguments = json.loads(call.arguments)
            assert arguments.keys() >= {"unit", "level"} if call.name == "f" else (call.name, arguments) == ("bare", {})
            assert all(CHECKS[key](value) for key, value in arguments.items()), text
            seen |= arguments.keys()
    assert seen == PROPERTIES.keys()


def native_call(model, name="f", level=4):
    if model.markup.calls.open == "<|tool_call>":
        return f'<|tool_call>call:{name}{{flag:true,level:{level},text:<|"|>a "b"\n<|"|>,unit:<|"|>c<|"|>}}<tool_call|>'
    if "hermes" in model.markup.calls.parse.__module__:
        return f'<tool_call>\n{{"name": "{name}", "arguments": {{"unit": "c", "level": {level}}}}}\n</tool_call>'
    values = {"flag": "True", "level": level, "text": 'a "b"\n', "unit": "c"}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def test_each_tool_choice_allows_what_it_says(model):
    call = native_call(model)
    two = call + model.markup.calls.separator + call
    replies = [
        "Hello <b>",
        call,
        f"Sure.\n\n{call}",
        two,
        native_call(model, "g"),
        native_call(model, level=1),
        call[:-20],
        "7",
    ]

    def verdicts(**wanted):
        return [int(model.allows(reply, **wanted)) for reply in replies]

    assert verdicts(tools=TOOLS) == [1, 1, 1, 1, 0, 0, 0, 1]
    assert verdicts(tools=TOOLS, parallel_calls=False) == [1, 1, 1, 0, 0, 0, 0, 1]
    assert verdicts(tools=TOOLS, must_call=True) == [0, 1, 0, 1, 0, 0, 0, 0]
    assert verdicts(must_not_call=True) == [1, 0, 0, 0, 0, 0, 0, 1]
    assert verdicts(tools=TOOLS, answer="/[0-9]/") == [0, 1, 0, 1, 0, 0, 0, 1]


def test_reasoning_is_free_and_the_answer_is_not(model):
    schema, syntax = Schema({"type": "object"}), model.markup.reasoning
    wanted = {"answer": schema.json_rule(schema.root)}
    rest = f'not {{ JSON\n{syntax.close}\n\n{{"a": [1, 2]}}'
    assert model.allows(rest, "open", **wanted)
    assert model.allows(syntax.open + syntax.label + rest, "possible", **wanted)
    assert model.allows("{}", "possible", **wanted)
    assert not model.allows("{}", "open", **wanted)
    assert not model.allows(rest[:-1], "open", **wanted)
    assert not model.allows(rest, "over", **wanted)


def test_free_form_arguments_keep_their_native_syntax(model):
    tools = {"f": Schema({"type": "object"})}
    assert model.allows(native_call(model), tools=tools, must_call=True)


def test_masks_over_drafts_are_those_of_plain_steps_and_leave_no_trace(qwen):
    tokens = [*qwen.tokenizer.encode(f"hm</think>{native_call(qwen)}"), qwen.eos]
    plain, drafted = (qwen.matcher("open", tools=TOOLS, must_call=True, parallel_calls=False) for _ in range(2))
    expected = []
    for token in tokens:
        expected.append(plain.masks([])[0])
        plain.accept(token)
    for at, token in enumerate(tokens[:-1]):
        drafts = tokens[at : min(at + 3, len(tokens) - 1)]
        assert np.array_equal(drafted.masks(drafts), expected[at : at + len(drafts) + 1])
        assert np.array_equal(drafted.masks([token, VOCAB_SIZE - 1, qwen.eos])[:2], expected[at : at + 2])
        drafted.accept(token)
    assert drafted.finished
    assert allowed(drafted.masks([qwen.eos])[0]) == [qwen.eos]


def test_masks_have_the_models_width_and_nothing_beyond_it(qwen):
    mask = qwen.matcher(must_not_call=True).masks([])
    assert (mask.dtype, mask.shape) == (np.int32, (1, 13))
    assert max(allowed(mask[0])) == VOCAB_SIZE - 1


def test_failures_are_grammar_errors(qwen, tmp_path):
    with pytest.raises(GrammarError, match="cannot be followed"):
        qwen.compiler.matcher("start: nonsense", [])
    with pytest.raises(GrammarError, match="does not allow"):
        qwen.compiler.matcher('start: "a"', []).accept(qwen.tokenizer.encode("b")[0])
    with pytest.raises(GrammarError, match=r"no tokenizer\.json"):
        GrammarCompiler(str(tmp_path), 10).matcher('start: "a"', [])
