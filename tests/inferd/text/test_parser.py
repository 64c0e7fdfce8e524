import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.text.chat import Chat, ChatTemplate
from inferd.text.grammars.schemas import Schema
from inferd.text.markup import Markup
from inferd.text.parser import ReplyParser
from inferd.text.tokenizer import Tokenizer
from tests.support.vocabularies import PUBLISHED, pretrained, published_template

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tree": {"$ref": "#/$defs/tree"},
}
TOOLS = {"f": Schema({"type": "object", "properties": PROPERTIES, "$defs": {"tree": {"type": "object"}}})}
MARKUPS = {
    "hermes": Markup.choose("", {}, "hermes", "qwen3"),
    "qwen3_coder": Markup.choose("", {}, "qwen3_coder", "qwen3"),
    "gemma4": Markup.choose("", {}, "gemma4", "gemma4"),
}
CALLS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"text": "12\\n", "count": 12}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=text>\n12\n\n</parameter>\n"
    "<parameter=count>\n12\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:f{text:<|"|>12\n<|"|>,count:12}<tool_call|>',
}
CALL = ("f", {"text": "12\n", "count": 12})


def parse(syntax, chunks, thinking="possible", tools=TOOLS, **options):
    parser = ReplyParser(MARKUPS[syntax], thinking, tools, **options)
    parts = [parser.feed(chunk) for chunk in chunks] + [parser.feed("", last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def thought(syntax, text):
    return f"<|channel>thought\n{text}\n<channel|>" if syntax == "gemma4" else f"<think>\n{text}\n</think>\n\n"


@pytest.mark.parametrize("syntax", MARKUPS)
def test_a_reply_parses_the_same_wherever_it_is_cut(syntax):
    text = thought(syntax, "a <b\n\nc") + f"  Sure <tool.\n\n{CALLS[syntax]}\n{CALLS[syntax]}\n"
    for chunks in [[text], list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(syntax, chunks) == ("a <b\n\nc", "  Sure <tool.", [CALL, CALL])


@pytest.mark.parametrize("syntax", MARKUPS)
def test_a_cut_off_call_is_content(syntax):
    for cut in range(len(CALLS[syntax])):
        assert parse(syntax, [CALLS[syntax][:cut]]) == ("", CALLS[syntax][:cut], [])


@pytest.mark.parametrize("syntax", MARKUPS)
def test_a_call_ends_reasoning(syntax):
    assert parse(syntax, [f"hm\n{CALLS[syntax]}"], "open") == ("hm", "", [CALL])


@pytest.mark.parametrize("syntax", MARKUPS)
def test_markers_are_text_where_they_cannot_apply(syntax):
    call = CALLS[syntax]
    assert parse(syntax, [call], tools={}) == ("", call, [])
    assert parse(syntax, [thought(syntax, "a")], "over") == ("", thought(syntax, "a"), [])
    assert parse(syntax, [f'"{call}"'], calls_after_content=False) == ("", f'"{call}"', [])


@pytest.mark.parametrize("syntax", MARKUPS)
def test_fuzzed_replies_never_fail_and_never_depend_on_chunking(syntax):
    markup, call = MARKUPS[syntax], CALLS[syntax]
    markers = [markup.calls.open, markup.calls.close, markup.reasoning.open, markup.reasoning.close, "thought"]
    slices = st.tuples(st.integers(0, len(call)), st.integers(0, len(call))).map(
        lambda at: call[: at[0]] + call[at[1] :]
    )
    atoms = st.sampled_from([*markers, call, "\n", " ", "<", "{", "[" * 2000, '"', "1e999", "\\ud800"])

    @seeded
    @given(
        st.lists(atoms | slices | st.text(max_size=3), max_size=8),
        st.sampled_from(["open", "possible", "over"]),
        st.booleans(),
        st.integers(1, 9),
    )
    def check(pieces, thinking, after_content, size):
        text = "".join(pieces)
        whole = parse(syntax, [text], thinking, calls_after_content=after_content)
        for chunks in (pieces, [text[at : at + size] for at in range(0, len(text), size)]):
            assert parse(syntax, chunks, thinking, calls_after_content=after_content) == whole

    check()


words = st.lists(
    st.sampled_from(
        [
            "a",
            "é",
            "\n",
            " ",
            '"',
            "\\",
            "1",
            "true",
            "}",
            "</tool_call>",
            "<tool_call|>",
            "</parameter>x",
            "</function>",
        ]
    )
).map("".join)
leaves = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | words
)
keys = st.sampled_from(["a", "b c", "é-1"])
trees = st.dictionaries(
    keys, st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)
)
VALUES = {"text": words, "count": st.integers(-9, 9), "flag": st.booleans(), "maybe": st.none() | words, "tree": trees}


@pytest.mark.parametrize("name", PUBLISHED)
def test_calls_written_by_a_published_template_are_read_back(name):
    family, syntax = PUBLISHED[name]
    template = ChatTemplate(Tokenizer(pretrained(family)), published_template(name))
    markers = MARKUPS[syntax].calls

    @settings(seeded, max_examples=40)
    @given(st.fixed_dictionaries({}, optional=VALUES))
    def check(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        text = template.render(Chat([{"role": "user", "content": "go"}, call], add_generation_prompt=False))
        written = text[text.index(markers.open) : text.rindex(markers.close) + len(markers.close)]
        assert parse(syntax, [written]) == ("", "", [("f", arguments)])

    check()
