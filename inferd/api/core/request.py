"""What a client asks for, whichever dialect it speaks. Null means the default."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from inferd.engine.messages import MAX_LOGIT_BIAS, MAX_STOP_TOKENS
from inferd.images.sent import SentImage
from inferd.text.conversation import Message, Tool

TEXT_ONLY = "inferd's replies are text-only"

MAX_STOP_STRINGS = 64
MAX_MESSAGES = 16384
MAX_TOOLS = 512

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-1e308)]  # The bound keeps NaN out.
StopString = Annotated[str, Meta(max_length=1024)]
StopStrings = Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)]
ThinkingBudget = Annotated[int, Meta(ge=-1, lt=1 << 31)]
ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]


class Addressed(Struct, kw_only=True):
    """The base of every body. Fields that a body does not declare are ignored, unless it refuses them."""

    refused: ClassVar[tuple[str, ...]] = ()
    """Fields that ask for an answer that inferd cannot give."""

    model: str | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None


class Options(Addressed, kw_only=True):
    """How to generate. Every dialect's body extends this, and so takes these fields under vLLM's names."""

    refused: ClassVar[tuple[str, ...]] = (
        *("allowed_token_ids", "audio", "bad_words", "chat_template", "function_call", "functions", "guided_choice"),
        *("guided_grammar", "guided_json", "guided_regex", "logits_processors", "logprob_token_ids", "moderation"),
        *("prompt_embeds", "prompt_logprobs", "repetition_detection", "structured_outputs", "suffix"),
        *("truncate_prompt_tokens", "use_beam_search", "vllm_xargs", "watermarking", "web_search_options"),
    )

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    stream: bool | None = None
    priority: Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)] | None = None

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_LOGIT_BIAS)] | None = None

    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None

    # The rest concern chats alone.
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    verbosity: str | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: ThinkingBudget | None = None
    """-1 sets none."""
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    parallel_tool_calls: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class OfferedTool:
    tool: Tool
    field: str
    """Where its schema lies in the request."""
    listed: bool = True
    """Otherwise it is left out of the prompt's list of tools, and a message describes it."""


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None
    """The tools that may be called, if not all. The prompt lists the others too, so that its prefix still hits."""
    single: bool = False
    """At most one call, whatever `parallel_tool_calls` says."""


@dataclass(frozen=True)
class AnswerFormat:
    """The answer is JSON that this schema allows."""

    schema: dict[str, Any]
    strict: bool
    field: str
    """Where the schema lies in the request."""


@dataclass(frozen=True)
class ChatRequest:
    options: Options
    messages: list[Message]
    places: list[str]
    """Where each message begins in the request, such as `input[3]`."""
    images: Sequence[SentImage] = ()
    """The messages have a sign for each."""
    tools: Sequence[OfferedTool] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer_format: AnswerFormat | None = None
    choices: int = 1
    logprobs: int | None = None
    """How many alternatives to report beside each token."""
    scores_text: bool = False
    """The dialect gives logprobs with the answer's text, and not for the reply as a whole."""
    prompt_only: bool = False
    """The prompt is computed for the cache's sake, and the reply is empty."""
    max_tokens_is_a_bound: bool = False
    """It may then exceed what the context has room for."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """What the dialect calls the fields that the core's errors name."""
    stored_images: int = 0
    """So many of the first images come from the server's memory, and not from the body."""
