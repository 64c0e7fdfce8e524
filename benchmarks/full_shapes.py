"""Full-size models with random weights, each answering cold and again from kvd. All of them fit an H200.

python -m benchmarks.full_shapes [CASE ...] [--layers N] [--tokens N] [--flags='FLAGS FOR INFERD']
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from dataclasses import dataclass, replace

from benchmarks import image_chat, shapes
from inferd.bench.client import Endpoint, Timing
from inferd.bench.launch import ServerProcess

REPLY_TOKENS = 16
_YARN = '{"rope_parameters":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'
_MANY_SHORT = "--max-num-seqs 512 --max-model-len 2048 --max-num-batched-tokens 2048"


@dataclass(frozen=True)
class Case:
    shape: str
    flags: str
    prompt_tokens: int
    pool_gib: int = 8
    crowded: bool = False
    """Also answers from kvd while other requests join and are cancelled."""
    images: int = 0
    """Loads the vision tower, and also answers a chat with so many screenshots."""


_GEMMA_FP8 = "--quantization fp8 --max-model-len 131072"
_MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":3}'
CASES = {
    "qwen3.5-27b": Case("Qwen3.5-27B", "--max-model-len 262144", 8000),
    "qwen3-32b": Case("Qwen3-32B", "", 8000),
    "qwen3.5-27b-w4a16": Case("Qwen3.5-27B-W4A16", "--max-model-len 262144", 8000),
    "qwen3.5-27b-w4a16-asymmetric": Case("Qwen3.5-27B-W4A16-asymmetric", "--max-model-len 262144", 8000),
    "qwen3-32b-yarn": Case("Qwen3-32B", f"--max-model-len 131072 --hf-overrides {_YARN}", 131_000, 48),
    "gemma-fp8-kv": Case(
        "Gemma-4-31B", "--kv-cache-dtype fp8 --max-model-len 200000 --max-num-batched-tokens 16384", 100_500, 64
    ),
    "gemma-fp8": Case("Gemma-4-31B", _GEMMA_FP8, 8000),
    "gemma-images": Case(
        "Gemma-4-31B", _GEMMA_FP8 + ' --mm-processor-kwargs {"max_soft_tokens":1120}', 2000, 12, images=10
    ),
    "qwen-images": Case("Qwen3.5-27B", f"--max-model-len 32768 {_MTP}", 2000, images=10),
    "qwen3.6-mtp": Case("Qwen3.6-35B-A3B-FP8", _MTP, 68_223, crowded=True),
    "122b-gptq": Case("Qwen3.5-122B-A10B-GPTQ-Int4", _MANY_SHORT, 1900),
    "122b-nvfp4": Case("Qwen3.5-122B-A10B-NVFP4", _MANY_SHORT, 1900),
}


def text(tokens: int) -> list[int]:
    return random.choices(range(100_000), k=tokens)


async def in_a_crowd(endpoint: Endpoint, prompt: list[int]) -> Timing:
    main = asyncio.create_task(endpoint.complete(prompt, REPLY_TOKENS))
    others, most = [], max(16, len(prompt) // 500)
    while not main.done():
        if len(others) < most and sum(not other.done() for other in others) < 12:
            request = endpoint.complete(text(random.randint(1, 300)), random.choice([5, 500]))
            others.append(asyncio.create_task(asyncio.wait_for(request, random.uniform(0.01, 1.5))))
        await asyncio.sleep(0.03)
    outcomes = await asyncio.gather(*others, return_exceptions=True)
    assert all(isinstance(outcome, Timing | TimeoutError) for outcome in outcomes), outcomes
    cancelled = sum(isinstance(outcome, TimeoutError) for outcome in outcomes)
    print(f"  {len(others)} other requests joined, and {cancelled} of them were cancelled", flush=True)
    return await main


async def in_a_mix(endpoint: Endpoint) -> None:
    """Other lengths and settings, alone and together, none of which should meet a kernel that is not compiled yet."""
    settings = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": 2}
    for lengths in ([1], [70], [500], [3, 17, 40], [129, 400, 33, 2, 64]):
        await asyncio.gather(*(endpoint.complete(text(length), 4, **settings) for length in lengths))


async def cold_and_restored(endpoint: Endpoint, length: int, crowded: bool) -> tuple[Timing, Timing]:
    prompt, replies = text(length), []
    for cached in ({}, {"ram": (length - 1) // 64 * 64}):
        await endpoint.reset_prefix_cache()
        if crowded:
            reply = await in_a_crowd(endpoint, prompt)
        else:
            reply = await endpoint.complete(prompt, REPLY_TOKENS, logprobs=0, return_token_ids=True)
        assert (reply.cached_by_tier, len(reply.tokens)) == (cached, REPLY_TOKENS), reply
        replies.append(reply)
    return replies[0], replies[1]


async def with_images(endpoint: Endpoint, images: int) -> str:
    """Cold, from kvd, and without its first exchange, which leaves no block to hit."""
    chat, replies = image_chat.messages(images), []
    for messages in (chat, chat, chat[2:]):
        await endpoint.reset_prefix_cache()
        replies.append(await endpoint.chat(messages, REPLY_TOKENS, logprobs=True, return_token_ids=True))
        assert (encoded := await image_chat.encoded_images(endpoint.url)) == images, (len(replies), encoded)
    cold, restored, edited = replies
    assert not cold.cached_tokens and not edited.cached_tokens, (cold, edited)
    assert restored.cached_by_tier["ram"] > restored.prompt_tokens - 128, restored
    assert_the_same(cold, restored)
    return (
        f"{images} images in {cold.prompt_tokens:,} tokens: first token after {cold.first_token_s * 1e3:.0f} ms cold, "
        f"{restored.first_token_s * 1e3:.0f} ms from kvd with the same reply, and {edited.first_token_s * 1e3:.0f} ms "
        "with another beginning; each image was encoded once; "
    )


def assert_the_same(cold: Timing, restored: Timing) -> None:
    assert restored.text == cold.text and restored.tokens == cold.tokens, (cold, restored)
    assert len(cold.logprobs) == REPLY_TOKENS and restored.logprobs == cold.logprobs, (cold.logprobs, restored.logprobs)


async def check(url: str, case: Case) -> str:
    async with Endpoint(url) as endpoint:
        images = await with_images(endpoint, case.images) if case.images else ""
        cold, restored = await cold_and_restored(endpoint, case.prompt_tokens, crowded=False)
        assert_the_same(cold, restored)
        await in_a_mix(endpoint)
        if case.crowded:  # Other batch shapes round differently in bf16, so these tokens are not compared.
            await cold_and_restored(endpoint, case.prompt_tokens, crowded=True)
    return (
        f"{images}{case.prompt_tokens:,} tokens: first token after {cold.first_token_s * 1e3:.0f} ms cold and "
        f"{restored.first_token_s * 1e3:.0f} ms from kvd; the same {REPLY_TOKENS} tokens and logprobs, "
        f"{1e3 * (restored.inter_token_s or 0):.1f} ms each"
    )


def run(case: Case, layers: int | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model = shapes.write(case.shape, folder, layers, tower=case.images > 0)
        flags = f"--load-format dummy --kv-offloading-size {case.pool_gib} {case.flags}"
        if case.images:
            image_chat.write_tokenizer(model)
        else:
            flags += " --skip-tokenizer-init"
        start = time.perf_counter()
        with ServerProcess([str(model), *flags.split()], echo=True) as server:
            report = f"ready after {time.perf_counter() - start:.0f} s; {asyncio.run(check(server.url, case))}"
        return f"{report}; {server.log.count('compiled after the start')} kernels compiled late"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--layers", type=int, help="run only the model's first layers")
    parser.add_argument("--tokens", type=int, help="the prompt's length, in place of the case's own")
    parser.add_argument("--flags", default="", help="more flags for inferd serve")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    failures = 0
    for name in arguments.cases or CASES:
        case = CASES[name]
        case = replace(
            case, flags=f"{case.flags} {arguments.flags}", prompt_tokens=arguments.tokens or case.prompt_tokens
        )
        try:
            print(f"passed {name}: {run(case, arguments.layers)}", flush=True)
        except Exception as error:
            failures += 1
            print(f"FAILED {name}: {error!r:.500}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
