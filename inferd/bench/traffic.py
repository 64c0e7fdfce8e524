"""Turns a trace, which only names its prompts' blocks, into requests whose tokens share the same prefixes."""

import hashlib
from dataclasses import dataclass

import numpy as np

from inferd.bench.errors import BenchError
from kvd.protocol import KEY_BYTES
from kvd.sizing.traces import Prompt, Trace

DEFAULT_REPLY_TOKENS = 32
"""For a trace without `output_length`, such as one from `kvd record`."""
MAX_PROMPT_TOKENS = 1 << 22


@dataclass(frozen=True)
class TraceRequest:
    arrival_s: float
    """After the first request's."""
    prompt_tokens: int
    reply_tokens: int
    seeds: list[bytes]
    """One for each block, from which its tokens are drawn."""


class Traffic:
    def __init__(
        self,
        trace: Trace,
        vocab_size: int,
        skip: int = 0,
        requests: int | None = None,
        max_input_len: int | None = None,
        max_output_len: int | None = None,
    ) -> None:
        self._block_tokens, self._vocab_size = trace.block_tokens, min(vocab_size, 1 << 31)
        self._seen: set[bytes] = set()
        self._open_ends: dict[bytes, bytes] = {}
        """By a prompt's last whole block: the seed of the partial one after it."""
        self._seeds: dict[bytes, bytes] = {}
        """By key, for the blocks that complete a partial one."""
        prompts = sorted((prompt for prompt in trace.prompts if prompt.tokens), key=lambda prompt: prompt.arrival_s)
        if not (chosen := prompts[skip:][:requests]):
            raise BenchError(f"--skip {skip} leaves none of the trace's {len(prompts)} requests")
        self.requests: list[TraceRequest] = []
        for prompt in chosen:
            tokens = min(prompt.tokens, max_input_len or prompt.tokens)
            if tokens > MAX_PROMPT_TOKENS:
                raise BenchError(f"a prompt has {tokens} tokens; give a --max-input-len of {MAX_PROMPT_TOKENS} or less")
            reply_tokens = DEFAULT_REPLY_TOKENS if prompt.reply_tokens is None else max(1, prompt.reply_tokens)
            reply_tokens = min(reply_tokens, max_output_len or reply_tokens)
            seeds = self._seeds_of(prompt)[: -(-tokens // self._block_tokens)]
            self.requests.append(TraceRequest(prompt.arrival_s - chosen[0].arrival_s, tokens, reply_tokens, seeds))

    @property
    def requests_per_s(self) -> float | None:
        """At the trace's own pace. None if all arrive at once."""
        span_s = self.requests[-1].arrival_s
        return (len(self.requests) - 1) / span_s if span_s else None

    def speed_for(self, requests_per_s: float) -> float:
        if self.requests_per_s is None:
            raise BenchError("these requests all have the same timestamp, so they have no rate; replay more of them")
        return requests_per_s / self.requests_per_s

    def prompt(self, request: TraceRequest, salt: bytes) -> list[int]:
        """Prompts with different salts share nothing."""
        block_bytes = 4 * min(self._block_tokens, request.prompt_tokens)
        noise = b"".join(hashlib.shake_128(salt + seed).digest(block_bytes) for seed in request.seeds)
        return (np.frombuffer(noise, "<u4", request.prompt_tokens) % self._vocab_size).tolist()

    def _seeds_of(self, prompt: Prompt) -> list[bytes]:
        """A chat's next turn completes the block in which its last prompt ended, but the trace gives that a new id.

        So the first new block in such a place begins with the same tokens. Without that, no model that resumes only
        from a snapshot at a prompt's end would ever find one.
        """
        keys = [prompt.chain[at : at + KEY_BYTES] for at in range(0, len(prompt.chain), KEY_BYTES)]
        whole, blocks = prompt.tokens // self._block_tokens, -(-prompt.tokens // self._block_tokens)
        keys += [b"unnamed %d %d" % (len(self.requests), block) for block in range(len(keys), blocks)]
        known = next((block for block, key in enumerate(keys) if key not in self._seen), len(keys))
        goes_on = 0 < known < len(keys) and keys[known - 1] in self._open_ends
        if goes_on:
            self._seeds[keys[known]] = self._open_ends.pop(keys[known - 1])
        self._seen.update(keys)
        seeds = [self._seeds.get(key, key) for key in keys]
        # After a prefix that was known before, such as a system prompt, the next prompt is likely another chat's.
        if 0 < whole < blocks and (known < whole or goes_on):
            self._open_ends[keys[whole - 1]] = seeds[whole]
        return seeds
