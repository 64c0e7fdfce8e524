"""Tokens a second of an engine that is given all its prompts at once, without HTTP."""

import asyncio
import random
import time
from dataclasses import dataclass

from tqdm import tqdm

from inferd.bench.errors import BenchError
from inferd.config import EngineConfig
from inferd.engine.client import EngineClient
from inferd.engine.messages import Request, packed


@dataclass(frozen=True)
class Throughput:
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    elapsed_s: float
    requests_per_s: float
    tokens_per_s: float
    output_tokens_per_s: float


async def measure(engine: EngineClient, prompts: list[list[int]], output_len: int) -> Throughput:
    cached_tokens = output_tokens = 0

    async def run(id: int, prompt: list[int]) -> None:
        nonlocal cached_tokens, output_tokens
        async for output in engine.generate(Request(id=id, prompt=packed(prompt), max_tokens=output_len)):
            if output.finish == "error":
                raise BenchError(f"a request failed: {output.error}")
            cached_tokens += sum((output.cached or {}).values())
            output_tokens += len(output.tokens)
            progress.update(len(output.tokens))

    with tqdm(
        total=len(prompts) * output_len, desc="generating", unit=" tokens", leave=False, disable=None
    ) as progress:
        started_s = time.perf_counter()
        await asyncio.gather(*(run(id, prompt) for id, prompt in enumerate(prompts, 1)))
        elapsed_s = time.perf_counter() - started_s
    prompt_tokens = sum(map(len, prompts))
    rates = (count / elapsed_s for count in (len(prompts), prompt_tokens + output_tokens, output_tokens))
    return Throughput(len(prompts), prompt_tokens, cached_tokens, output_tokens, elapsed_s, *rates)


async def start_and_measure(config: EngineConfig, num_prompts: int, input_len: int, output_len: int) -> Throughput:
    """The prompts are new at every run, so that none of them hits in a daemon that has seen an earlier one."""
    engine = await EngineClient.start(config)
    try:
        if input_len + output_len > (limit := engine.info.max_model_len):
            raise BenchError(
                f"--input-len plus --output-len is {input_len + output_len}, and the context holds {limit}"
            )
        vocabulary = range(engine.info.vocab_size)
        return await measure(engine, [random.choices(vocabulary, k=input_len) for _ in range(num_prompts)], output_len)
    finally:
        await engine.close()
