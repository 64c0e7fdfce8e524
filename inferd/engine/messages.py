"""What the text process and the engine process say to each other."""

from array import array
from collections.abc import Iterable
from typing import Literal

import msgspec

from inferd.text.grammars.grammar import Grammar
from kvd.scope import Scope

MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 300
MAX_STOP_TOKENS = 32


def packed(tokens: Iterable[int]) -> array:
    """Token ids without an object for each. Making those would take milliseconds at every stage of a long hit."""
    return array("I", tokens)


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}


class ImageSpan(msgspec.Struct, frozen=True):
    """An image's place in a prompt: a token for each square of a grid, row by row. It has no pixels."""

    start: int
    rows: int
    columns: int
    digest: bytes
    """A cryptographic hash of all that decides its `Pixels`: the file's bytes and how they are processed."""

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @property
    def lag(self) -> int:
        """On a grid of rope positions it takes up only those of its longer side, which are so many fewer."""
        return self.tokens - max(self.rows, self.columns)


class Pixels(msgspec.Struct, frozen=True):
    """A resized image. The tower is given `byte * scale + shift`, with a pair for each colour."""

    rgb: bytes
    """uint8 [rows * token_side_pixels, columns * token_side_pixels, 3]."""
    scale: tuple[float, float, float]
    shift: tuple[float, float, float]


class Request(msgspec.Struct, tag=True, kw_only=True):
    """One sequence to generate. The sender has checked it against `EngineInfo` and the limits above."""

    id: int
    prompt: array
    """From `packed`."""
    images: list[ImageSpan] = []
    """In the prompt's order, with a token between any two. The prompt has `ImageSupport.token_id` all over each."""
    max_tokens: int
    """At least 1, and prompt plus reply fit `max_model_len`."""
    min_tokens: int = 0
    sampling: Sampling = Sampling()
    stop_token_ids: list[int] = []
    """Includes the end-of-sequence ids, unless those are ignored."""
    cache_salt: str = ""
    sent_salt: str | None = None
    """The salt as the client sent it, and so as a router knows it. None if that is `cache_salt`."""
    tenant: int | None = None
    """A label from `kvd.tenants`, by which its blocks can be evicted. None makes the salt its tenant."""
    resume_points: list[int] | None = None
    """Prompt lengths that later prompts are likely to share, such as the start of the generation prompt.
    A snapshot is kept at the last block boundary at or before each. None means the prompt's end."""
    shared_points: list[int] = []
    """Prompt lengths that other chats are likely to share, such as the end of the system prompt with its tools."""
    priority: int = 0
    """Lower goes first, and is preempted last."""
    logprobs: int | None = None
    """How many alternatives to report beside each generated token."""
    prompt_logprobs: int | None = None
    """The same for the prompt, which is then computed whole."""
    grammar: Grammar | None = None


class WantPixels(msgspec.Struct, tag=True):
    """The engine asks only for images that no cache covers, and only for the next few of a prompt."""

    id: int
    image: int
    """Its index in `Request.images`."""


class GivePixels(msgspec.Struct, tag=True):
    id: int
    image: int
    pixels: Pixels


class Stop(msgspec.Struct, tag=True):
    """Ends a request from outside: a stop string matched, or the client left. Nothing more is sent for it."""

    id: int
    kept_tokens: int
    """How many generated tokens the client was given."""


class ResetPrefixCache(msgspec.Struct, tag=True):
    call: int


class Shutdown(msgspec.Struct, tag=True):
    """Finishes the stores under way, then exits."""


class Logprobs(msgspec.Struct, array_like=True, gc=False):
    """Of the model's own distribution, before temperature, penalties and masks.

    The server may hold a million, so it decodes the lists as tuples, which the garbage collector stops walking.
    """

    chosen: float
    top_tokens: tuple[int, ...]
    top_values: tuple[float, ...]


HitReason = Literal["complete", "new_text", "no_snapshot", "slow_tier", "failed_load", "kvd_absent", "prompt_logprobs"]


class HitEnd(msgspec.Struct, array_like=True):
    reason: HitReason
    """Why the hit is no longer than it is."""
    known_tokens: int
    """The longest known prefix, in whole blocks. The prompt leaves what is known within the block after it."""


class Output(msgspec.Struct, omit_defaults=True):
    id: int
    tokens: list[int]
    """New since the last output. A stop token comes last, and is included."""
    finish: Literal["stop", "length", "error"] | None = None
    error: str | None = None
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """In the first output: one for each prompt token but the first."""
    cached: dict[str, int] | None = None
    """In the first output: the prompt tokens that were not computed, by tier (gpu, ram, disk, remote)."""
    hit_end: HitEnd | None = None
    """In the first output."""
    prefill_s: float = 0.0
    """In the first output: the time since the sequence's first step was scheduled."""


class Outputs(msgspec.Struct, tag=True):
    outputs: list[Output]


class Stats(msgspec.Struct, tag=True, kw_only=True):
    """The engine sends these unasked, so that a scrape never waits for it."""

    running: int
    waiting: int
    transfers: int
    """Lookups, loads and stores under way."""
    kvd_attached: bool
    units_total: dict[str, int]
    """Pages or state slots, by cache group."""
    units_in_use: dict[str, int]
    """Those that a request or a transfer holds. All 0 when idle."""
    cache_blocks: int
    """The blocks of prompts and replies that the cache has room for."""
    cached_tokens: dict[str, int]
    """By tier, since the start, like all that follow."""
    lookup_stops: dict[str, int]
    """Why each lookup's hit ended where it did."""
    preemptions: int
    failed_loads: int
    drafted_tokens: int
    accepted_tokens: int
    steps: int
    step_tokens: int
    encoded_images: int = 0
    """Runs of the vision tower."""


class Answer(msgspec.Struct, tag=True):
    call: int


class Forgot(msgspec.Struct, tag=True):
    """kvd is erasing this scope, so what the server keeps of such requests should go too."""

    scope: Scope


class ImageSupport(msgspec.Struct, frozen=True, kw_only=True):
    token_id: int
    token_side_pixels: int
    """The side of the square that one token stands for."""
    max_tokens: int
    """Of one image."""


class EngineInfo(msgspec.Struct, tag=True, kw_only=True):
    """The engine's first message: it is ready."""

    max_model_len: int
    max_num_seqs: int
    vocab_size: int
    device: str
    images: ImageSupport | None = None
    why_no_images: str = "this model takes only text"
    """Without `images`: a clause for the log and for the client that sends one."""


ToEngine = Request | GivePixels | Stop | ResetPrefixCache | Shutdown
FromEngine = Forgot | Outputs | WantPixels | Stats | Answer | EngineInfo

encode_to_engine = msgspec.msgpack.Encoder(enc_hook=array.tobytes).encode
decode_to_engine = msgspec.msgpack.Decoder(ToEngine, dec_hook=lambda _, data: packed(data)).decode
