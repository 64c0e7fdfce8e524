import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inferd.errors import StartupError
from inferd.text.chat import Chat, ChatTemplate
from inferd.text.errors import InputError
from inferd.text.jinja import compile_template
from inferd.text.markup import CALL_SYNTAXES, Markup
from inferd.text.tokenizer import Tokenizer
from tests.support.vocabularies import PLAIN_TEMPLATE, PUBLISHED, pretrained, published_template

PARAMETERS = {"type": "object", "properties": {"items": {"type": "array", "items": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Ünï <b>", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "why"}]


def template(source, family="qwen"):
    return ChatTemplate(Tokenizer(pretrained(family), source), source)


def long_chat():
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in range(3):
        messages.append({"role": "user", "content": f" question {turn}\n"})
        for round in range(turn):
            arguments = {"items": ["é", None], "n": round, "ok": True}
            calls = [{"id": id, "function": {"name": f"look_{id}", "arguments": arguments}} for id in "ab"]
            messages.append({"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in "ba"]
        messages.append({"role": "assistant", "content": f"answer {turn}", "reasoning_content": "so"})
    return messages


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_give_the_tokens_that_transformers_gives(name):
    family, syntax = PUBLISHED[name]
    source, messages = published_template(name), long_chat()
    ours = template(source, family)
    assert Markup.choose(source, {}).calls is CALL_SYNTAXES[syntax]
    for count in range(2, len(messages) + 1):
        for tools, variables in [(None, {}), (TOOLS, {"enable_thinking": True}), (TOOLS, {"enable_thinking": False})]:
            expected = pretrained(family).apply_chat_template(
                messages[:count],
                tools,
                chat_template=source,
                add_generation_prompt=True,
                return_dict=False,
                **variables,
            )
            assert ours.prompt(Chat(messages[:count], tools, variables), 10_000).tokens == expected


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", PUBLISHED)
def test_resume_points_enclose_the_place_where_the_next_question_leaves_a_tool_loop(name, thinking):
    def prompt(renderer, messages):
        return renderer.prompt(Chat(messages, TOOLS, {"enable_thinking": thinking}), 10_000)

    warm, restarted = (template(published_template(name), PUBLISHED[name][0]) for _ in range(2))
    messages = long_chat()
    last_question = max(index for index, message in enumerate(messages) if message["role"] == "user")
    first_round, last_round = prompt(warm, messages[: last_question + 1]), prompt(warm, messages[:-1])
    following = prompt(warm, messages + QUESTION).tokens
    fork = next(at for at, (a, b) in enumerate(zip(last_round.tokens, following, strict=False)) if a != b)
    start, end = first_round.resume_points
    assert start <= fork <= end == len(first_round.tokens) < start + 32
    assert last_round.resume_points == [start, end, len(last_round.tokens) - (end - start), len(last_round.tokens)]
    assert prompt(restarted, messages[:-1]) == last_round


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

    compiled.render(messages=QUESTION * 200, range=counted_range)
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
        template(source).render(Chat(QUESTION))


def test_template_errors_name_their_cause():
    with pytest.raises(StartupError, match="does not compile"):
        template("{% if %}")
    with pytest.raises(InputError, match=r"messages: .*roles must alternate"):
        template("{{ raise_exception('roles must alternate') }}").render(Chat(QUESTION))


def test_a_final_message_can_be_continued():
    chat = Chat([*QUESTION, {"role": "assistant", "content": "Because"}], None, {}, False, True)
    assert template(PLAIN_TEMPLATE).render(chat).endswith("<|im_start|>assistant\nBecause")


def test_the_generation_tag_is_transparent():
    assert compile_template("a{% generation %}b{% endgeneration %}c").render() == "abc"
