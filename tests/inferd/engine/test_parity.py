"""The engine says what transformers says, however a request gets its cache."""

import pytest
import torch

from inferd.engine.messages import Sampling
from tests.support import tiny
from tests.support.engines.engine import DEVICES, running

BF16_LOGPROB_TOLERANCE = 0.15
"""bf16 keeps 8 bits, and these logits have a spread near 1. A lost state or page moves them by more than 0.5."""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", tiny.NAMES)
def test_cold_cached_restored_concurrent_and_preempted(name, device, kvd):
    prompt = tiny.prompt(1, 470)  # Several of Gemma's windows.
    expected = tiny.greedy(name, prompt, 50)
    with running(name, kvd, device=device) as driver:
        driver.poison()
        for cached in ({}, {"gpu": 448}):
            reply = driver.generate(prompt, 50, cache_salt=device)
            assert (reply.tokens, reply.cached, reply.finish) == (expected, cached, "length")

    with running(name, kvd, device=device) as driver:
        driver.poison()
        reply = driver.generate(prompt, 50, cache_salt=device)
        assert (reply.tokens, reply.cached) == (expected, {"ram": 448})
        driver.poison()
        reply = driver.generate(prompt + expected[:45], 5, cache_salt=device)
        assert (reply.tokens, reply.cached) == (expected[45:], {"ram": 512})

        prompts = [tiny.prompt(2 + index, length) for index, length in enumerate([120, 1, 125, 110, 126])]
        solo = [tiny.greedy(name, prompt, 24) for prompt in prompts]
        driver.poison()
        assert [reply.tokens for reply in driver.generate_all(prompts, 24, cache_salt=device)] == solo
        assert driver.engine.stats().preemptions == 0

        # Room for three prompts, but not for the third block that each reply needs.
        driver.poison()
        pool = driver.pool("global" if "gemma" in name else "attention")
        taken = [pool.allocate() for _ in range(pool.available - 8)]
        ids = [driver.submit(prompts[index], 24, cache_salt=f"{device} again") for index in (0, 2, 4)]
        driver.run_until(lambda: driver.engine.is_idle)
        assert [driver.replies[request_id].tokens for request_id in ids] == solo[::2]
        assert driver.engine.stats().preemptions > 0
        for page in taken:
            pool.release(page)
        driver.drain()


@pytest.mark.parametrize("device", DEVICES)
def test_prompts_of_every_length_around_a_block_edge(device, kvd):
    text = tiny.prompt(10, 140)
    expected = tiny.logits("qwen3_5", text).log_softmax(-1)
    with running("qwen3_5", kvd, device=device, max_num_batched_tokens=50) as driver:
        for length in [1, 2, 3, 4, 5, 62, 63, 64, 65, 66, 67, 68, 127, 128, 129, 130]:
            for cached in (0, (length - 1) // 64 * 64):
                driver.poison()
                forced = Sampling(logit_bias={text[length]: 100})
                reply = driver.generate(text[:length], 2, sampling=forced, logprobs=3, cache_salt=f"{device}{length}")
                assert sum(reply.cached.values()) == cached
                for position, logprobs in enumerate(reply.logprobs, length - 1):
                    torch.testing.assert_close(
                        torch.tensor(logprobs.top_values), expected[position].topk(3).values, atol=1e-3, rtol=0
                    )


@pytest.mark.parametrize("device", DEVICES)
def test_prompt_logprobs_cover_a_cached_prompt_too(device):
    prompt = tiny.prompt(11, 300)
    expected = tiny.logits("qwen3_5", prompt).log_softmax(-1)[:-1]
    with running("qwen3_5", device=device) as driver:
        driver.generate(prompt, 1)
        scores = driver.generate(prompt, 1, prompt_logprobs=1).prompt_logprobs
    assert [score.top_tokens for score in scores] == expected.argmax(-1, keepdim=True).tolist()
    chosen = expected[range(299), prompt[1:]]
    torch.testing.assert_close(torch.tensor([score.chosen for score in scores]), chosen, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "flashinfer"])
@pytest.mark.parametrize("name", tiny.WIDE_NAMES)
def test_bf16_at_real_head_sizes(name, backend, kvd):
    prompts = [tiny.prompt(len(backend) * 20 + index, length) for index, length in enumerate([1500, 64, 333])]
    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 1024, "attention_backend": backend}
    with running(name, kvd, device="cuda", **settings) as driver:
        for attention in driver.engine.worker.space.attention.values():
            assert backend == "auto" or "FlashInfer fa" in attention.description
        runs = []
        for cached in ([{}, {}, {}], [{"ram": 1472}, {}, {"ram": 320}]):
            driver.poison()
            runs += zip(prompts, driver.generate_all(prompts, 70, logprobs=0), strict=True)
            assert [reply.cached for _, reply in runs[-3:]] == cached
        for prompt, reply in runs:
            expected = tiny.logits(name, prompt + reply.tokens).log_softmax(-1)[len(prompt) - 1 : -1]
            got = torch.tensor([logprobs.chosen for logprobs in reply.logprobs])
            torch.testing.assert_close(got, expected[range(70), reply.tokens], atol=BF16_LOGPROB_TOLERANCE, rtol=0)
            torch.testing.assert_close(got, expected.max(-1).values, atol=BF16_LOGPROB_TOLERANCE, rtol=0)

        check_repeats_agree_to_the_bit(driver, prompts[0])


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4"])
def test_alone_a_repeated_prompt_agrees_to_the_bit(name, kvd):
    with running(name, kvd, dtype="bfloat16") as driver:
        check_repeats_agree_to_the_bit(driver, tiny.prompt(12, 700))


def check_repeats_agree_to_the_bit(driver, text):
    """Short and long, cold and continued, and with a chat's generation prompt across a block edge."""
    for length, points in ((100, None), (333, None), (450, [445]), (len(text), None)):
        replies = []
        for _ in range(2):
            driver.poison()
            replies.append(driver.generate(text[:length], 5, logprobs=2, cache_salt="alone", resume_points=points))
        first, repeat = replies
        assert repeat.cached["ram"] > first.cached.get("ram", 0) and repeat.logprobs == first.logprobs
