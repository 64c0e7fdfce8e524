import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.text.events import Arguments, CallEnded
from inferd.text.grammars.schemas import Schema
from inferd.text.markup import Markup
from inferd.text.parser import ReplyParser
from tests.support.serving.replies import Speaker, summed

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
    "llama3_json": Markup.choose("", {}, "llama3_json", "qwen3"),
}
CALLS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"text": "12\\n", "count": 12}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=text>\n12\n\n</parameter>\n"
    "<parameter=count>\n12\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:f{text:<|"|>12\n<|"|>,count:12}<tool_call|>',
    "llama3_json": '<|python_tag|>{"name": "f", "parameters": {"text": "12\\n", "count": 12}}',
}
CALL = ("f", {"text": "12\n", "count": 12})


def parse(syntax, chunks, thinking="possible", tools=TOOLS, **options):
    parser = ReplyParser(MARKUPS[syntax], thinking, tools, **options)
    return summed([event for chunk in chunks for event in parser.feed(chunk, None)] + parser.feed("", None, last=True))


def thought(syntax, text):
    return f"<|channel>thought\n{text}\n<channel|>" if syntax == "gemma4" else f"<think>\n{text}\n</think>\n\n"


@pytest.mark.parametrize("syntax", MARKUPS)
def test_a_reply_parses_the_same_wherever_it_is_cut(syntax):
    text = thought(syntax, "a <b\n\nc") + f"  Sure <tool.\n\n{CALLS[syntax]}\n{CALLS[syntax]}\n"
    for chunks in [[text], list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(syntax, chunks) == ("a <b\n\nc", "  Sure <tool.", [CALL, CALL])


@pytest.mark.parametrize("syntax", MARKUPS)
def test_a_cut_off_call_never_ends_and_gives_a_beginning_of_its_arguments(syntax):
    for cut in range(len(CALLS[syntax])):
        _, content, calls = parse(syntax, [CALLS[syntax][:cut]])
        assert content == ("" if calls else CALLS[syntax][:cut])
        assert all('{"text": "12\\n", "count": 12}'.startswith(arguments) for _, arguments in calls)
    assert calls


@pytest.mark.parametrize("syntax", MARKUPS)
def test_a_string_is_passed_on_as_it_is_written(syntax):
    before, _, after = CALLS[syntax].partition("12")
    parser = ReplyParser(MARKUPS[syntax], "over", TOOLS)
    parser.feed(before + "a", None)
    assert [parser.feed(word, None) for word in (" bed", " and é")] == [[Arguments(" bed")], [Arguments(" and é")]]
    assert parser.feed(after, None)[-1] == CallEnded()


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("maybe", text, text) for text in ("nullable", "No", "", "12", "[1]")),
        *(("text", text, text) for text in ("null", '"a"', "a\n</parameter>\n</parameters>", "a</parameter>\n")),
        ("maybe", "None", None),
        ("count", "20.0", 20),
        ("unlisted", '{"a": [1]}', {"a": [1]}),
        ("unlisted", "{a", "{a"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(key, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert parse("qwen3_coder", call) == ("", "", [("f", {key: value})])


def test_text_that_spells_a_marker_is_not_that_marker():
    qwen, gemma = Speaker("qwen", "qwen3_coder"), Speaker("gemma", "gemma4")
    assert qwen.parse(["a </thi", "nk> b</think>c"], TOOLS, "open") == ("a </think> b", "c", [])
    assert qwen.parse([CALLS["qwen3_coder"][:5], CALLS["qwen3_coder"][5:]], TOOLS) == ("", CALLS["qwen3_coder"], [])
    example = "\n</parameter>\n</function>\n</tool"
    for speaker, inner in ((qwen, [example, "_call>"]), (gemma, ['<|"', "|>,count:1}"])):
        before, _, after = CALLS[speaker.syntax].partition("12")
        reply = [before, *inner, after]
        assert speaker.allows(reply, tools=TOOLS)
        assert speaker.parse(reply, TOOLS)[2] == [("f", {"text": "".join(inner) + "\n", "count": 12})]


@pytest.mark.parametrize("syntax", MARKUPS)
def test_a_call_ends_reasoning(syntax):
    for closing in ("", "\n" + MARKUPS[syntax].reasoning.close):
        assert parse(syntax, [f"hm\n{CALLS[syntax]}{closing}"], "open") == ("hm", "", [CALL])


@pytest.mark.parametrize("syntax", MARKUPS)
def test_markers_are_text_where_they_cannot_apply(syntax):
    call = CALLS[syntax]
    assert parse(syntax, [call], tools={}) == ("", call, [])
    assert parse(syntax, [thought(syntax, "a")], "over") == ("", thought(syntax, "a"), [])
    assert parse(syntax, [f'"{call}"'], calls_after_content=False) == ("", f'"{call}"', [])


@pytest.mark.parametrize("syntax", MARKUPS)
def test_fuzzed_replies_never_fail_and_never_depend_on_chunking(syntax):
    markup, call = MARKUPS[syntax], CALLS[syntax]
    markers = [markup.calls.open, *markup.calls.other_markers, markup.reasoning.open, markup.reasoning.close, "thought"]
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
        for chunks in (pieces, [*text[:400], text[400:]], [text[at : at + size] for at in range(0, len(text), size)]):
            assert parse(syntax, chunks, thinking, calls_after_content=after_content) == whole

    check()
