"""In every call syntax, the masks allow just those inputs of a custom tool that its grammar allows."""

import json
import random

import llguidance
import pytest

from inferd.text.conversation import TextGrammar, Tool
from inferd.text.grammars.constraints import tool_schema
from inferd.text.grammars.text_grammars import MAX_DEFINITION_CHARS, as_pattern
from tests.support.serving.replies import Speaker, first_masked

CASES = [
    *(("qwen", "qwen3_coder"), ("plain", "qwen3_coder"), ("gemma", "gemma4")),
    *(("qwen", "hermes"), ("llama", "llama3_json")),
]
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?   // Its last line break is also how Qwen ends a value.
edit: "New: " path LF ("+" rest)+ -> new
    # A comment between two choices.
    | "Change: " path LF (("+" | "-" | " ") rest)*
?path: /.+/
rest: /.*/ LF
%import common.LF
"""
QUERY = r"""
start: "select"i column ("," column)~0..2 ["limit" COUNT]
column.2: NAME | TEXT
NAME: "a".."c" ("_" | DIGIT){,2}
COUNT: DIGIT{2}
%import common (DIGIT, WS_INLINE)
%import common.ESCAPED_STRING -> TEXT
%ignore WS_INLINE
"""
EXAMPLES = {
    TextGrammar("lark", EDITS): (
        [
            "BEGIN\nNew: a b.py\n+\n+ say('é🙂\\', \"</think>\")\n+</parameter>\nEND",
            "BEGIN\nChange: x\n-\t1\nChange: y\nEND\n",
        ],
        ["", "BEGIN\nEND", "BEGIN\nNew: a\n-x\nEND", "BEGIN\nNew: a\n+x", "BEGIN\nChange: x\nEND\n\n"],
    ),
    TextGrammar("lark", QUERY): (
        ["select a", ' SELECT b_1 ,\t"x\\"", c limit 10 '],
        ["select d", "select a _", "select a___", "select a,b,c,a", "select a limit 1", "select a limit 1 0"],
    ),
    TextGrammar("regex", r"(?i)^(?P<day>mon|tue) \d{1,2}/[\w.]+$|\Anever\z"): (
        ["Mon 7/Zoë.b", "TUE 12/_", "never"],
        ["wed 7/a", "mon 123/a", "mon 7/a b", " never", "never\n"],
    ),
}


@pytest.fixture(params=CASES, ids="-".join, scope="module")
def model(request):
    return Speaker(*request.param)


def tools_with(grammar):
    parameters = {"properties": {"input": {"type": "string"}}, "required": ["input"], "additionalProperties": False}
    return {"f": tool_schema(Tool("f", None, parameters, grammars={"input": grammar}), "tools")}


def call(model, text):
    arguments = json.dumps({"input": text}, ensure_ascii=False)
    return {
        "qwen3_coder": f"<tool_call>\n<function=f>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>",
        "gemma4": f'<|tool_call>call:f{{input:<|"|>{text}<|"|>}}<tool_call|>',
        "hermes": f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>',
        "llama3_json": f'{{"name": "f", "parameters": {arguments}}}',
    }[model.syntax]


@pytest.mark.parametrize("grammar", EXAMPLES, ids=["edits", "query", "regex"])
def test_the_masks_allow_the_grammars_texts_and_no_others(model, grammar):
    tools, (valid, invalid) = tools_with(grammar), EXAMPLES[grammar]
    for text in valid:
        assert model.allows(call(model, text), tools=tools), text
        assert model.parse(call(model, text), tools)[2] == [("f", {"input": text})]
    assert not [text for text in invalid if model.allows(call(model, text), tools=tools)]


def test_an_input_cannot_end_early_by_spelling_its_end_where_the_grammar_takes_any_text(model):
    tools = tools_with(TextGrammar("lark", 'start: "(" /(.|\\n)*/ ")"'))
    assert model.allows(call(model, "(a\nb)"), tools=tools)
    assert first_masked(model.matcher(tools=tools), model.tokens(call(model, "(a"))) is not None


def matcher_of(lark):
    class Bytes:
        tokens, eos_token_id, bos_token_id = [*(bytes([byte]) for byte in range(128)), b"\xff<end>"], 128, None

        def __call__(self, text):
            return list(text)

    start = llguidance.LLMatcher(llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes())), lark, log_level=0)
    assert not start.is_error(), start.get_error()
    return lambda text: (place := start.deep_copy()).consume_tokens(list(text.encode())) and place.is_accepting()


def test_random_grammars_mean_what_they_mean_to_llguidance():
    """Within terminals, where its lexer's longest match plays no part."""

    def expression(depth, names):
        def item():
            atoms = ['"a"', '"b."', '"A"i', '"\\x2a"', '"a".."b"', "/[ab]\\*?/", "/a|b/", "/A/i", *names]
            atom = rng.choice([*atoms, *["(%s)", "[%s]"] * 3 * bool(depth)])
            atom = atom % expression(depth - 1, names) if "%s" in atom else atom
            return atom + rng.choice(["", "", "", "?", "*", "+", "~2", " ~ 1..2", "{2,}", "{,2}"])

        return " | ".join(" ".join(item() for _ in range(rng.randint(1, 2))) for _ in range(rng.randint(1, 2)))

    rng, verdicts = random.Random(0), []
    for _ in range(60):
        definition = f'start: TEXT\nTEXT: "#" ({expression(1, ["PART"])}) "//"\nPART: {expression(1, [])}'
        pattern = as_pattern(TextGrammar("lark", definition))
        ours, theirs = matcher_of(f"start: /{llguidance.regex_to_lark(pattern[1:-1])}/"), matcher_of(definition)
        for _ in range(40):
            text = f"#{''.join(rng.choices(['a', 'a', 'b', 'b.', 'A', '*'], k=rng.randrange(5)))}//"
            verdicts.append(theirs(text))
            assert ours(text) == verdicts[-1], (definition, text)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize(
    "definition",
    [
        'start: "(" start ")" | "x"',
        "start: unknown",
        'start: "x"\nstart: "y"',
        'start[lazy]: "x"',
        "start: <end>",
        "start: %json {}",
        'start: ("x"',
        'start: "x")',
        "start: /x",
        'start: "x"..',
        'start: "x" ->',
        'start: "x"~',
        'start: "\\ud800"',
        "start: /x y/x",
        "start: /(?=x)x/",
        "start: /[]|x]/",
        "%import python.NAME\nstart: NAME",
        "start: " + "(" * 5000,
        "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "x"',
        'start: "x"' + " " * MAX_DEFINITION_CHARS,
    ],
    ids=lambda definition: ascii(definition[:30]),
)
def test_a_grammar_that_cannot_be_enforced_leaves_the_input_free(definition):
    model = Speaker("qwen", "qwen3_coder")
    assert model.allows(call(model, "any text"), tools=tools_with(TextGrammar("lark", definition)))
