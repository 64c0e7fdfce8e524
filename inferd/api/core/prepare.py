"""From a chat request to its prompt, its grammar and the job that generates its reply."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from inferd.api.core.billing_line import without_billing_line
from inferd.api.core.images import PromptImage
from inferd.api.core.jobs import Job, answer_expression, make_job
from inferd.api.core.request import ChatRequest, Options
from inferd.api.model import TextModel
from inferd.engine.messages import EngineInfo, ImageSpan
from inferd.models.cache_groups import BLOCK_TOKENS
from inferd.text.conversation import Conversation, Message
from inferd.text.errors import InputError
from inferd.text.grammars.constraints import Constraints, reply_grammar, tool_schema
from inferd.text.nesting import check_depth
from inferd.text.parser import ReplyParser
from inferd.text.prompts.template import ChatPrompt
from inferd.text.tokenizer import TokenLimit

MAX_MARKS = 4


def prepare_chat(request: ChatRequest, model: TextModel, engine: EngineInfo, images: Sequence[PromptImage] = ()) -> Job:
    with _errors_in_its_dialect(request):
        return _job(without_billing_line(request), model, engine, images)


def chat_tokens(request: ChatRequest, model: TextModel, images: Sequence[PromptImage] = ()) -> list[int]:
    """The prompt alone, which may be longer than the model's context."""
    with _errors_in_its_dialect(request):
        conversation = _conversation(without_billing_line(request), model, images)
        return _prompt(conversation, request.options, model, TokenLimit.of_counting("messages")).tokens


@contextmanager
def _errors_in_its_dialect(request: ChatRequest) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.field = error.field and request.field_names.get(error.field, error.field)
        raise


def _job(request: ChatRequest, model: TextModel, engine: EngineInfo, images: Sequence[PromptImage]) -> Job:
    options, conversation = request.options, _conversation(request, model, images)
    wanted = _constraints(request, model)
    prompt = _prompt(conversation, options, model, TokenLimit.of_context(engine.max_model_len, "messages"))
    model.check_encoded(prompt.tokens, engine.vocab_size, "messages")
    thinking = prompt.thinking
    if request.max_tokens_is_a_bound and options.max_tokens:
        room = engine.max_model_len - len(prompt.tokens)
        options = msgspec.structs.replace(options, max_tokens=min(options.max_tokens, room))
    shared_marks = [mark for mark in prompt.marks if mark <= prompt.shared_end]
    placed = [(start, images[index]) for index, start in prompt.images]
    job = make_job(
        options,
        model,
        engine,
        [prompt.tokens],
        "messages",
        copies=request.choices,
        default_max_tokens=model.defaults.generation.max_new_tokens,
        new_parser=lambda: ReplyParser(model.markup, thinking, wanted.tools, not wanted.answer),
        prompt_only=request.prompt_only,
        resume_points=prompt.resume_points + prompt.marks[len(shared_marks) :],
        shared_points=[*shared_marks, prompt.shared_end],
        images=[ImageSpan(start, image.rows, image.columns, image.digest) for start, image in placed],
        logprobs=request.logprobs,
        grammar=reply_grammar(model.markup, thinking, wanted),
    )
    finder = _block_finder(prompt, request.places)
    return dataclasses.replace(
        job, messages_in_block=finder, pixels=lambda index: placed[index][1].pixels(), scores_text=request.scores_text
    )


def _block_finder(prompt: ChatPrompt, places: list[str]) -> Callable[[int], list[str]]:
    prompt = dataclasses.replace(prompt, tokens=[])  # The job has them packed, and outlives this list.

    def messages_in_block(start: int) -> list[str]:
        first, last = prompt.message_at(start), prompt.message_at(start + BLOCK_TOKENS - 1)
        return list(dict.fromkeys(places[first : last + 1]))

    return messages_in_block


def _conversation(request: ChatRequest, model: TextModel, images: Sequence[PromptImage]) -> Conversation:
    options, tools = request.options, [offered.tool for offered in request.tools if offered.listed]
    check_depth([offered.tool.as_sent or offered.tool.parameters for offered in request.tools], "tools")
    if options.continue_final_message and options.add_generation_prompt:
        raise InputError("continue_final_message", "add_generation_prompt must be false with it")
    return Conversation(
        _with_last_marks(request.messages),
        tools,
        {**model.defaults.template_variables, **_variables(options)},
        add_generation_prompt=options.add_generation_prompt is not False and not options.continue_final_message,
        continue_final_message=bool(options.continue_final_message),
        forces_call=request.tool_choice.mode == "required",
        image_tokens=[image.rows * image.columns for image in images],
    )


def _with_last_marks(messages: list[Message]) -> list[Message]:
    """Each mark costs a snapshot, so only the last few count."""
    messages, room = list(messages), MAX_MARKS
    for index in reversed(range(len(messages))):
        marks = messages[index].marks
        if len(marks) > room:
            messages[index] = msgspec.structs.replace(messages[index], marks=marks[len(marks) - room :])
        room = max(0, room - len(marks))
    return messages


def _prompt(conversation: Conversation, options: Options, model: TextModel, limit: TokenLimit) -> ChatPrompt:
    return model.need_template().prompt(conversation, limit, options.cache_salt or "", bool(options.add_special_tokens))


def _variables(options: Options) -> dict[str, Any]:
    check_depth(options.chat_template_kwargs, "chat_template_kwargs")
    check_depth(options.documents, "documents")
    effort, thinking = options.reasoning_effort or None, options.enable_thinking
    variables = {
        "documents": options.documents,
        "verbosity": options.verbosity,
        "reasoning_effort": effort,
        "enable_thinking": effort != "none" if effort and thinking is None else thinking,
    }
    given = {name: value for name, value in variables.items() if value is not None}
    return given | (options.chat_template_kwargs or {})


def _constraints(request: ChatRequest, model: TextModel) -> Constraints:
    answer, choice = answer_expression(request.answer_format, model), request.tool_choice
    names = {offered.tool.name for offered in request.tools}
    if len(names) < len(request.tools):
        raise InputError("tools", "two tools have the same name")
    if choice.names is not None:
        if unknown := [name for name in choice.names if name not in names]:
            raise InputError("tool_choice", f"there is no tool {unknown[0][:128]!r} in tools")
        names = set(choice.names)
    forced, knows_calls = choice.mode == "required", model.markup.knows_calls
    if forced and not names:
        raise InputError("tool_choice", "a call is required, but there are no tools")
    budget = request.options.thinking_token_budget
    budget = None if budget == -1 else budget
    if not forced and (choice.mode == "none" or not names or not knows_calls):
        return Constraints(answer, must_not_call=bool(request.tools) and knows_calls, thinking_budget=budget)
    tools = {o.tool.name: tool_schema(o.tool, o.field) for o in request.tools if o.tool.name in names}
    parallel = request.options.parallel_tool_calls is not False and not choice.single and knows_calls
    return Constraints(answer, tools, must_call=forced, parallel_calls=parallel, thinking_budget=budget)
