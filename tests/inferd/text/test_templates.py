import threading

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from inferd.errors import StartupError
from inferd.text.conversation import Call, Message, Tool
from inferd.text.effort import Abandoned, effort
from inferd.text.errors import InputError
from inferd.text.markup import CALL_SYNTAXES
from inferd.text.prompts import template as module
from inferd.text.prompts.jinja import compile_template
from tests.support.serving.prompts import Prompter, published
from tests.support.serving.vocabularies import (
    EVERY_PUBLISHED,
    PLAIN_TEMPLATE,
    PUBLISHED,
    pretrained,
    published_template,
)

PARAMETERS = {"type": "object", "properties": {"items": {"type": "array", "items": {"type": "string"}}}}
FUNCTION = {"name": "look", "description": "Ünï <b>", "parameters": PARAMETERS}
TOOLS = [Tool(**FUNCTION)]
QUESTION = [Message("user", "why")]


def long_chat(ids="ab"):
    messages = [Message("system", "Be brief.")]
    for turn in range(3):
        messages.append(Message("user", f" question {turn} < <i>\n"))
        for round in range(turn):
            arguments = {"items": ["é <", None], "n": round, "ok": True}
            messages.append(Message("assistant", "", "hm", tuple(Call(f"look_{id}", arguments, id) for id in ids)))
            messages += [Message("tool", f"result {turn}{round}{id}", call_id=id) for id in reversed(ids)]
        messages.append(Message("assistant", f"answer {turn}", "so"))
    return messages


def for_transformers(message):
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in message.calls]
    more = {"reasoning_content": message.reasoning, "tool_calls": calls, "tool_call_id": message.call_id}
    return {"role": message.role, "content": message.content} | {key: value for key, value in more.items() if value}


def shared_length(one, other):
    return next(at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)


@pytest.mark.parametrize("name", EVERY_PUBLISHED)
def test_published_templates_give_the_tokens_that_transformers_gives(name):
    family, syntax = EVERY_PUBLISHED[name]
    ours, messages = published(name), long_chat("a" if family == "llama" else "ab")
    assert ours.markup.calls is CALL_SYNTAXES[syntax]
    for count in range(2, len(messages) + 1):
        for tools, variables in [([], {}), (TOOLS, {"enable_thinking": True}), (TOOLS, {"enable_thinking": False})]:
            expected = pretrained(family).apply_chat_template(
                list(map(for_transformers, messages[:count])),
                [{"type": "function", "function": FUNCTION}] if tools else None,
                chat_template=ours.source,
                add_generation_prompt=True,
                return_dict=False,
                **variables,
            )
            assert ours.prompt(messages[:count], tools, variables).tokens == expected


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", PUBLISHED)
def test_resume_points_enclose_the_place_where_the_next_question_leaves_a_tool_loop(name, thinking):
    def prompt(messages):
        return published(name).prompt(messages, TOOLS, {"enable_thinking": thinking})

    messages = long_chat()
    last_question = max(index for index, message in enumerate(messages) if message.role == "user")
    first_round, last_round = prompt(messages[: last_question + 1]), prompt(messages[:-1])
    fork = shared_length(last_round.tokens, prompt(messages + QUESTION).tokens)
    start, end = first_round.resume_points
    assert start <= fork <= end == len(first_round.tokens) < start + 32
    assert last_round.resume_points == [start, end, len(last_round.tokens) - (end - start), len(last_round.tokens)]


@pytest.mark.parametrize("name", EVERY_PUBLISHED)
def test_the_message_at_which_two_prompts_part_is_named(name):
    messages = long_chat("a" if "Llama" in name else "ab")
    prompt = published(name).prompt(messages, TOOLS)
    assert prompt.message_at(len(prompt.tokens) - 1) == len(messages)
    for index, message in enumerate(messages):
        if message.calls:
            changed = replace(message, calls=(*message.calls[:-1], replace(message.calls[-1], arguments={"z": 1})))
        else:
            changed = replace(message, content=f"Other {message.content}")
        other = published(name).prompt([*messages[:index], changed, *messages[index + 1 :]], TOOLS)
        assert prompt.message_at(shared_length(prompt.tokens, other.tokens)) == index


@pytest.mark.parametrize("system", [[], [Message("system", "Be brief. " * 9), Message("developer", "Use metres.")]])
@pytest.mark.parametrize("name", EVERY_PUBLISHED)
def test_the_shared_end_is_where_chats_with_the_same_system_prompt_and_tools_part(name, system):
    one, other = (published(name).prompt([*system, Message("user", text)], TOOLS) for text in ("X", "Y " * 999))
    fork = shared_length(one.tokens, other.tokens)
    assert fork - 2 <= one.shared_end <= fork and fork - 2 <= other.shared_end <= fork
    assert published(name).prompt(QUESTION).shared_end == 0


@pytest.mark.parametrize("name", EVERY_PUBLISHED)
def test_a_mark_lies_just_before_the_text_that_follows_it_and_changes_no_token(name):
    def prompt(date, question, marked=True):
        static, document = " Be brief.\n" * 9, "the weather is warm " * 50
        system = Message("system", static + date, marks=(len(static),) * marked)
        return published(name).prompt([system, Message("user", document + question, marks=(len(document),) * marked)])

    usual = prompt("Monday", "Why?")
    forks = [shared_length(usual.tokens, other.tokens) for other in (prompt("Friday", "Why?"), prompt("Monday", "So?"))]
    assert all(fork - 3 <= mark <= fork for mark, fork in zip(usual.marks, forks, strict=True))
    assert usual.tokens == prompt("Monday", "Why?", marked=False).tokens


@pytest.mark.parametrize(
    "loop",
    [
        "{% for x in xs %}{% if not ns.done %}{{ x }}{% set ns.done = x == 2 %}{% endif %}{% endfor %}",
        "{% for x in xs %}{% if ns.done %}{% elif x == 2 %}"
        "{% set ns.done = true %}{% else %}{{ x }}{% endif %}{% endfor %}",
        "{% for x in xs %}{% if ns.done %}{{ x }}{% else %}{% set ns.done = x == 2 %}{% endif %}{% endfor %}",
        "{% for x in xs %}{% if ns.done %}{{ x }}{% elif x == 2 %}{% set ns.done = true %}{% endif %}{% endfor %}",
        "{% for x in xs %}{% if x.real %}{{ x }}{% endif %}{% endfor %}",
        "{% for x in xs %}{% if loop.last %}{{ x }}{% endif %}{% endfor %}",
        "{% for x in xs %}{% if ns.done %}{{ x }}{% endif %}{% else %}none{% endfor %}",
    ],
)
def test_leaving_search_loops_early_changes_no_text(loop):
    source = "{% set ns = namespace(done=false) %}" + loop
    expected = ImmutableSandboxedEnvironment().from_string(source).render(xs=range(5))
    assert compile_template(source).render(xs=range(5)) == expected


def test_gemmas_template_reads_each_message_a_bounded_number_of_times():
    passes = []
    compiled = compile_template(published_template("gemma-4-31B-it"))

    def counted_range(*bounds):
        for index in range(*bounds):
            passes.append(index)
            yield index

    compiled.render(messages=[{"role": "user", "content": "why"}] * 200, range=counted_range)
    assert 200 <= len(passes) < 1000


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages[0].__class__.__mro__ }}",
        "{{ messages[0].clear() }}",
        "{{ messages.append(1) }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{{ namespace().__class__.__mro__ }}",
        "{{ raise_exception.__globals__['json'].dumps(1) }}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(InputError, match="unsafe"):
        Prompter(source).prompt(QUESTION)


def test_template_errors_name_their_cause():
    with pytest.raises(StartupError, match="does not compile"):
        Prompter("{% if %}")
    with pytest.raises(InputError, match=r"messages: .*roles must alternate"):
        Prompter("{{ raise_exception('roles must alternate') }}").prompt(QUESTION)


def test_rendering_is_bounded_and_stops_for_a_client_that_has_left(monkeypatch):
    prompter = Prompter("{% for a in xs %}{% for b in xs %}{{ b }}{% endfor %}{% endfor %}")
    (left := threading.Event()).set()
    with effort(left), pytest.raises(Abandoned):
        prompter.prompt(QUESTION, variables={"xs": [""] * 100_000})
    with pytest.raises(InputError, match="may take 3 s and write"):
        prompter.prompt(QUESTION, variables={"xs": ["x" * 10_000] * 10_000})
    monkeypatch.setattr(module, "RENDER_CPU_S", 0.02)
    with pytest.raises(InputError, match="may take"):
        prompter.prompt(QUESTION, variables={"xs": [""] * 100_000})


def test_a_final_message_can_be_continued():
    messages = [*QUESTION, Message("assistant", "Because ")]
    text = Prompter(PLAIN_TEMPLATE).text(messages, add_generation_prompt=False, continue_final_message=True)
    assert text.endswith("<|im_start|>assistant\nBecause ")


def test_the_generation_tag_is_transparent():
    assert compile_template("a{% generation %}b{% endgeneration %}c").render() == "abc"
