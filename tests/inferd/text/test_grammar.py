import random
import re

import jsonschema
import numpy as np
import pytest

from inferd.text.conversation import Tool
from inferd.text.errors import InputError
from inferd.text.grammars.constraints import Constraints, answer_rule, reply_grammar, tool_schema
from inferd.text.grammars.grammar import Grammar
from inferd.text.grammars.matcher import GrammarCompiler, GrammarError
from inferd.text.grammars.patterns import FORMATS
from inferd.text.grammars.schemas import Schema
from tests.support.serving.replies import Speaker, allowed, compiler, first_masked, summed
from tests.support.serving.vocabularies import VOCAB_SIZE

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
    "bare": tool_schema(Tool("bare"), "tools"),
}
CASES = [
    *((family, syntax) for family in ("qwen", "plain") for syntax in ("hermes", "qwen3_coder")),
    *(("gemma", "gemma4"), ("plain", "gemma4"), ("llama", "llama3_json")),
]


@pytest.fixture(params=CASES, ids="-".join, scope="module")
def model(request):
    return Speaker(*request.param)


@pytest.fixture(scope="module")
def qwen():
    return Speaker("qwen", "qwen3_coder")


def babble(model, matcher, rng):
    """Draws allowed tokens, and now and then tries to end whatever free text it is in."""
    tokens, plan = [], []
    ends = [model.markup.reasoning.close, '<|"|>', '"']
    ends += ["\n</parameter>\n<parameter=", "\n</parameter>\n</function>\n</tool_call>"]
    while True:
        choices = allowed(matcher.masks([])[0])
        if not plan and len(choices) > 100 and rng.random() < 0.5:
            plan = model.tokens(rng.choice(ends))
        if plan and plan[0] not in choices:
            plan = []
        token = plan.pop(0) if plan else rng.choice(choices)
        if token == model.eos:
            return tokens
        matcher.accept(token)
        tokens.append(token)


def test_whatever_the_masks_allow_is_a_valid_call(model):
    rng, seen = random.Random(0), set()
    for _ in range(25):
        thinking, parallel = rng.choice(["open", "possible", "over"]), rng.random() < 0.5
        tokens = babble(model, model.matcher(thinking, tools=TOOLS, must_call=True, parallel_calls=parallel), rng)
        _, content, calls = summed(model.events(tokens, TOOLS, thinking))
        assert calls and not content and (parallel or len(calls) == 1), model.tokenizer.decode(tokens)
        for name, arguments in calls:
            jsonschema.validate(arguments, TOOLS[name].root)
            seen |= arguments.keys()
    assert seen == PROPERTIES.keys()


def native_call(model, name="f", level=4):
    if model.markup.calls.open == "<|tool_call>":
        return f'<|tool_call>call:{name}{{flag:true,level:{level},text:<|"|>a "b"\n<|"|>,unit:<|"|>c<|"|>}}<tool_call|>'
    if model.syntax == "llama3_json":
        return f'<|python_tag|>{{"name": "{name}", "parameters": {{"unit": "c", "level": {level}}}}}'
    if model.syntax == "hermes":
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
    wanted, syntax = {"answer": answer_rule({"type": "object"}, True, "")}, model.markup.reasoning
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
        compiler("qwen").matcher(Grammar("start: nonsense"), [])
    with pytest.raises(GrammarError, match="cannot be followed"):
        compiler("qwen").matcher(Grammar('start: "a"'), []).accept(qwen.tokens("b")[0])
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(GrammarError, match="cannot load a tokenizer"):
        GrammarCompiler(str(tmp_path), 10).matcher(Grammar('start: "a"'), [])


def test_a_grammar_that_does_not_bind_gives_way_when_it_cannot_be_followed(qwen):
    matcher = compiler("qwen").matcher(Grammar('start: "a"', binding=False), [qwen.eos])
    matcher.accept(qwen.tokens("b")[0])
    assert [allowed(mask) for mask in matcher.masks([1])] == [list(range(VOCAB_SIZE))] * 2


@pytest.mark.parametrize("wanted", [{}, {"parallel_calls": False}, {"thinking_budget": 500}, {"must_call": True}])
def test_a_mention_of_the_tag_forces_no_call(model, wanted):
    if model.markup.calls.may_be_bare:
        tag, wanted = '{"name": "f", "age": 3}', wanted | {"must_call": False}
    else:
        tag = model.markup.calls.open
    if model.markup.reasoning.close not in model.markup.marker_ids:
        wanted = wanted | {"thinking_budget": None}
    thought, call = f"No {tag} here, nor {tag}", native_call(model)
    prose = "" if wanted.get("must_call") else f"It is `{tag}`, or {tag}\nalone."
    reply = f"{thought}{model.markup.reasoning.close}{prose}"
    assert model.allows(reply, "open", tools=TOOLS, **wanted) == bool(prose)
    assert model.allows(reply + call, "open", tools=TOOLS, **wanted)
    assert model.parse(reply, TOOLS, "open") == (thought, prose, [])
    assert [name for name, _ in model.parse(reply + call, TOOLS, "open")[2]] == ["f"]


def test_llamas_calls_need_no_tag_and_other_json_is_text():
    llama = Speaker("llama", "llama3_json")
    call, other = native_call(llama).removeprefix("<|python_tag|>"), '{"name": "f", "age": 3}'
    for wanted in ({}, {"answer": answer_rule({"type": "object"}, False, "")}):
        replies = [call, f"{call}; {call}", other, call.replace("4", "1")]
        assert [llama.allows(reply, tools=TOOLS, **wanted) for reply in replies[:3]] == [True] * 3
    assert not llama.allows(replies[3], tools=TOOLS)
    assert llama.parse(f"{call}; {call}", TOOLS) == ("", "", [("f", {"unit": "c", "level": 4})] * 2)
    assert llama.parse(other, TOOLS) == ("", other, [])


def test_a_model_that_ends_its_parameters_too_soon_or_too_late_is_stopped_at_the_tag(qwen):
    tools = {"f": Schema({"properties": {"a": {}, "b": {}}, "required": ["a", "b"], "additionalProperties": False})}
    start = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<"
    for allowed_text, masked in ((start, "/"), (f"{start}parameter=b>\ny\n</parameter>\n<", "p")):
        tokens = qwen.tokens([allowed_text, masked])
        assert first_masked(qwen.matcher(tools=tools), tokens) == len(tokens) - 1


@pytest.mark.parametrize("wanted", [{}, {"tools": TOOLS}, {"tools": TOOLS, "must_call": True}, {"must_not_call": True}])
@pytest.mark.parametrize(("family", "syntax"), [("qwen", "qwen3_coder"), ("gemma", "gemma4")])
def test_reasoning_is_ended_at_its_budget_and_the_answer_is_not(family, syntax, wanted):
    model = Speaker(family, syntax)
    thought = model.markup.reasoning
    (close,), letters = model.tokens(thought.close), model.tokens(["x"] * 12)
    answer = model.tokens(native_call(model) if wanted.get("tools") else "x" * 30)
    opening = model.tokens([thought.open, thought.label])
    for thinking, tokens in (("open", letters), ("possible", [*opening, *letters][:13])):
        matcher = model.matcher(thinking, thinking_budget=12, **wanted)
        assert first_masked(matcher, tokens[:-2]) is None
        assert allowed(matcher.masks(tokens[-2:])[2]) == [close]
        assert first_masked(matcher, [*tokens[-2:], close, *answer, model.eos]) is None


def test_a_budget_does_not_break_into_a_call_that_ended_the_reasoning(qwen):
    assert qwen.allows(f"hm\n{native_call(qwen)}", "open", tools=TOOLS, thinking_budget=20)


def test_a_budget_is_refused_where_it_cannot_be_kept():
    with pytest.raises(InputError, match="thinking_token_budget"):
        reply_grammar(Speaker("plain", "hermes").markup, "open", Constraints(thinking_budget=5))


def call_of(value):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("node", "valid", "invalid"),
    [
        ({"type": "STRING", "nullable": True, "maxLength": "4"}, {"10": "10", "null": None}, "longer"),
        ({"type": "INTEGER", "minimum": 1, "exclusiveMinimum": True}, {"2": 2, "20.0": 20}, "1"),
        ({"type": "INTEGER", "format": "enum", "enum": ["1", "2"]}, {"2": 2}, "x"),
        ({"type": "ARRAY", "items": {"type": "NUMBER"}, "min_items": "1"}, {"[1.5]": [1.5]}, "[]"),
        ({"any_of": [{"type": "BOOLEAN"}], "nullable": True}, {"true": True, "None": None}, "1"),
        ({"type": "string", "enum": ["x"], "nullable": True}, {"x": "x", "null": None}, "y"),
        ({"type": "array", "items": [{"type": "integer"}], "additionalItems": False}, {"[1]": [1]}, "[1, 2]"),
        ({"ref": "#/defs/n"}, {"7": 7}, "x"),
    ],
)
def test_openapis_and_geminis_schemas_mean_what_their_writers_mean(qwen, node, valid, invalid):
    root = {"type": "OBJECT", "properties": {"a": node}, "propertyOrdering": ["a"], "defs": {"n": {"type": "INTEGER"}}}
    tools = {"f": tool_schema(Tool("f", None, root), "tools")}
    for text, value in valid.items():
        assert qwen.allows(call_of(text), tools=tools)
        assert qwen.parse(call_of(text), tools)[2] == [("f", {"a": value})]
    assert not qwen.allows(call_of(invalid), tools=tools)


@pytest.mark.parametrize(
    "node",
    [
        *({key: junk} for key in ("type", "enum", "$ref", "anyOf", "allOf", "required") for junk in ([], 7, {"a": 1})),
        *({"$ref": reference} for reference in ("#/properties/a", "#/nowhere", "https://example.org/schema")),
        {"type": "string", "pattern": "(", "minLength": -1, "maxLength": "x", "format": 3},
        {"type": "string", "minLength": 10**30},
        {"allOf": [{"anyOf": [{"minLength": n}, {"maxItems": n}]} for n in range(40)]},
    ],
    ids=str,
)
def test_what_cannot_be_understood_is_passed_over_and_the_rest_still_holds(qwen, node):
    tools = {"f": tool_schema(Tool("f", None, {"properties": {"a": node, "b": {"type": "integer"}}}), "tools")}
    assert qwen.allows(call_of("some text"), tools=tools, must_call=True)
    assert not qwen.allows(call_of("some text").replace("=a", "=b"), tools=tools)


@pytest.mark.parametrize("strict", [False, True])
def test_more_members_than_a_rule_has_bits(model, strict):
    listed = {"unit": {}, "level": {"type": "integer", "minimum": 3}} | {f"p{n}": {"type": "null"} for n in range(70)}
    tools = {"f": tool_schema(Tool("f", None, {"properties": listed, "required": ["unit"]}, strict), "tools")}
    is_json = model.syntax in ("hermes", "llama3_json")
    assert model.allows(native_call(model), tools=tools) == (is_json or not strict)
    assert not model.allows(native_call(model, level=1), tools=tools)


def test_a_strict_schema_that_the_syntax_cannot_restrict_is_written_as_json(model):
    root = {"properties": {"k": {"enum": ["x"]}}, "additionalProperties": False, "minProperties": 1, "required": ["k"]}
    tools = {"f": tool_schema(Tool("f", None, root, True), "tools")}
    tokens = babble(model, model.matcher(tools=tools, must_call=True, parallel_calls=False), random.Random(0))
    assert summed(model.events(tokens, tools)) == ("", "", [("f", {"k": "x"})])


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", ["2024-02-29", "2023-12-31"], ["2024-04-31", "2024-02-30", "24-01-01"]),
        ("time", ["23:59:60.5+01:00"], ["24:00:00Z", "10:00:00"]),
        ("date-time", ["2024-01-31T10:00:00Z"], ["2024-01-31"]),
        ("duration", ["P1Y2DT3S", "PT1M", "P2W"], ["P", "1D"]),
        ("email", ["a.b+c@example.org"], ["a@", "a..b@c"]),
        ("hostname", ["a-b.example"], ["-a"]),
        ("ipv4", ["192.0.2.255"], ["192.0.2.256"]),
        ("ipv6", ["::", "1::", "::1", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1", "1:2::8"], ["1:2", "1::2::3"]),
        ("uuid", ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
        ("uri", ["https://example.org/a?b=%20#c"], ["example.org", "a:b c"]),
    ],
)
def test_a_strict_format_holds_for_a_bare_string(qwen, name, valid, invalid):
    tool = Tool("f", None, {"properties": {"a": {"type": "string", "format": name}}}, True)
    tools = {"f": tool_schema(tool, "tools")}
    for text in valid + invalid:
        assert qwen.allows(call_of(text), tools=tools) == bool(re.match(FORMATS[name], text)) == (text in valid), text
