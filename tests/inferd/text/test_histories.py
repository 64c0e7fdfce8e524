"""Histories that agents send are served by every family's template, and nothing in them is lost."""

import random

import pytest

from inferd.text.conversation import Call, Message, Tool
from inferd.text.errors import InputError
from inferd.text.prompts.history import MAX_ARGUMENT_VALUES
from tests.support.serving.prompts import published
from tests.support.serving.replies import Speaker
from tests.support.serving.vocabularies import EVERY_PUBLISHED

every_template = pytest.mark.parametrize("name", EVERY_PUBLISHED)
TOOLS = [Tool("count", "Counts.", {"type": "object", "properties": {"shelf": {"type": "string"}}})]
QUESTION, RESULT = Message("user", "Tidy up."), Message("tool", "3 trays", call_id="c")
GEMMAS = [name for name, (family, _) in EVERY_PUBLISHED.items() if family == "gemma"]


def calling(arguments="{}", text="", reasoning=None):
    return Message("assistant", text, reasoning, (Call("count", arguments, "c"),))


@every_template
def test_messages_in_any_order_are_served_and_every_text_reaches_the_prompt(name):
    rng = random.Random(0)
    for _ in range(150):
        messages, texts = [], []
        for index in range(rng.randint(1, 7)):
            role = rng.choice(["system", "developer", "user", "assistant", "assistant", "tool", "tool"])
            text = rng.choice(["", f"text{index}.", f"text{index}."])
            count = rng.choice([0, 1, 2]) * (role == "assistant")
            calls = tuple(
                Call("count", {"shelf": f"shelf{index}{n}"}, rng.choice(["c", "d", None])) for n in range(count)
            )
            call_id = rng.choice(["c", "d", None]) if role == "tool" else None
            messages.append(Message(role, text, rng.choice([None, "hm"]), calls, call_id))
            texts += [text, *(call.arguments["shelf"] for call in calls)]
        prompter = published(name)
        prompt = prompter.prompt(messages, rng.choice([TOOLS, []]))
        text = prompter.tokenizer.decode(prompt.tokens)
        assert all(text.count(each) == 1 for each in texts if each), (messages, text)
        assert len(prompt.message_ends) == len(messages) and prompt.message_ends[-1] <= len(prompt.tokens)


@every_template
def test_a_late_system_message_changes_nothing_before_it(name):
    history = [Message("system", "Be brief."), QUESTION, calling(reasoning="hm"), RESULT]
    before = published(name).text(history, TOOLS, add_generation_prompt=False).partition("3 trays")[0]
    assert published(name).text([*history, Message("system", "Use metres.")], TOOLS).startswith(before)
    text = published(name).text([*history[:3], Message("developer", "Use metres."), RESULT], TOOLS)
    assert "Use metres." in text and "3 trays" in text


@every_template
@pytest.mark.parametrize(
    "arguments", ['{"shelf": "nor', "[1]", "7", '"north"', "[" * 2000, '{"a":' * 70 + "1" + "}" * 70]
)
def test_broken_past_arguments_stay_in_the_prompt_as_text(name, arguments):
    text = published(name).text([QUESTION, calling(arguments), RESULT], TOOLS)
    assert "invalid_arguments" in text and arguments.strip('"')[-3:] in text and "3 trays" in text


@every_template
def test_past_arguments_that_mean_an_object_are_that_object(name):
    def tokens(arguments):
        return published(name).prompt([QUESTION, calling(arguments), RESULT], TOOLS).tokens

    assert tokens("") == tokens(" ") == tokens("null") == tokens("{}") == tokens({})
    assert tokens('"{\\"shelf\\": 1}"') == tokens('{"shelf":1}') == tokens({"shelf": 1}) != tokens({})


def test_past_arguments_have_a_limit():
    with pytest.raises(InputError, match=f"{MAX_ARGUMENT_VALUES} commas"):
        published("qwen3").prompt([QUESTION, *[calling('{"a": [' + "[]," * 100_000 + "0]}")] * 3])


@every_template
@pytest.mark.parametrize("thinking", [True, False])
def test_text_beside_a_call_stands_before_it_and_the_model_may_go_on(name, thinking):
    def text(said):
        history = [QUESTION, calling({"shelf": "top"}, said), RESULT]
        return published(name).text(history * 2, TOOLS, {"enable_thinking": thinking})

    assert text("Counting now.").rindex("Counting now.") < text("Counting now.").rindex("top")
    assert text("Counting now.").rpartition("3 trays")[2] == text("").rpartition("3 trays")[2]
    if name in GEMMAS:
        assert text("Counting now.") == text("").replace("<|tool_call>", "Counting now.<|tool_call>")


@every_template
def test_what_a_schema_hides_behind_references_and_choices_is_shown(name):
    tree = {"type": "object", "properties": {"leaf_name": {"type": "string"}, "left": {"$ref": "#/$defs/Tree"}}}
    properties = {
        "tree": {"allOf": [{"$ref": "#/$defs/Tree"}], "description": "What grows."},
        "light": {"anyOf": [{"type": "string", "enum": ["shade"]}, {"type": "null"}]},
        "rows": {"type": ["array", "null"], "items": {"$ref": "#/$defs/Row"}},
        "tool": {"oneOf": [{"properties": {"blade_mm": {"const": 4711}}}, {"type": "integer"}]},
        "mode": {"const": "gentle"},
        "old": {"type": "object", "properties": {}, "required": True},
    }
    row = {"type": "object", "properties": {"row_number": {"type": "integer", "enum": [815]}}}
    either = [{"properties": {"by_hand": {"type": "boolean"}}}, {"properties": {"by_machine": {"type": "boolean"}}}]
    parameters = {"properties": properties, "anyOf": either, "$defs": {"Tree": tree, "Row": row}}
    text = published(name).text([QUESTION], [Tool("sow", "Sows.", parameters)])
    shown = ["leaf_name", "What grows.", "shade", "row_number", "815", "blade_mm", "4711", "gentle", "by_machine"]
    assert [each for each in shown if each not in text] == []


def test_references_that_multiply_are_written_out_only_so_far():
    pairs = {f"{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})} for n in range(60)}  # noqa: RUF024
    parameters = {"$ref": "#/$defs/0", "$defs": pairs}
    assert len(published(GEMMAS[0]).prompt([QUESTION], [Tool("f", "", parameters)]).tokens) < 500_000


@pytest.mark.parametrize("name", [name for name in EVERY_PUBLISHED if "Llama" not in name])
def test_a_message_is_continued_within_its_reasoning(name):
    prompter, options = published(name), {"add_generation_prompt": False, "continue_final_message": True}
    syntax = prompter.markup.reasoning
    opening = f"{syntax.open}{syntax.label}\n"
    asked = prompter.text([QUESTION], variables={"enable_thinking": True}).removesuffix(opening)
    for last in (Message("assistant", "", "First, "), Message("assistant", f"{opening}First, ")):
        assert prompter.text([QUESTION, last], **options) == f"{asked}{opening}First, "
        assert prompter.prompt([QUESTION, last], **options).thinking == "resumed"
    reply = Speaker(*EVERY_PUBLISHED[name]).parse(f"\nso.{syntax.close}Done.", {}, "resumed")
    assert reply == ("\nso.", "Done.", [])
    assert prompter.prompt([QUESTION, Message("assistant", "It is", "First.")], **options).thinking == "over"


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6"])
def test_reasoning_that_begins_a_text_is_reasoning_and_a_mention_is_not(name):
    def text(message):
        return published(name).text([QUESTION, message, RESULT], TOOLS)

    assert text(calling(text="<think>\nhm\n</think>\n\nSo.")) == text(calling(text="So.", reasoning="hm"))
    assert "Split at </think> here." in published(name).text(
        [Message("assistant", "Split at </think> here."), QUESTION]
    )


def test_an_effort_that_the_template_lacks_becomes_the_nearest_one():
    def text(effort):
        return published("community--Qwen3.8-27B-MLX/chat_template.jinja").text(
            [QUESTION], [], {"reasoning_effort": effort}
        )

    assert text("high") == text("max") == text("xhigh") != text("minimal") == text("low")
