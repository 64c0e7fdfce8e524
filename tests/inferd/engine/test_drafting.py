"""MTP never changes an answer, a state or a hit."""

import itertools
from collections import Counter

import pytest
import torch

from inferd.engine.limits import Limits
from inferd.engine.messages import Sampling
from tests.support import tiny, trained
from tests.support.engines.engine import DEVICES, running


def force_drafts(driver, text_of_row, right_drafts):
    """Replaces the head's drafts: the first `right_drafts(length)` come from the true text, and the rest are wrong."""
    decoder, lengths = driver.engine.worker.decoder, driver.engine.worker.space.lengths
    draft = decoder.draft

    def forced(step):
        drafts = draft(step)
        for index, row in enumerate(step.rows):
            length = int(lengths[row])
            true = (text_of_row(row)[length + 1 :] + [0] * step.drafts)[: step.drafts]
            right = right_drafts(length)
            drafts[index] = torch.tensor([(token + (at >= right)) % 256 for at, token in enumerate(true)])
        return drafts

    decoder.draft = forced


def cached_entries(driver, seq):
    """The snapshot after two blocks, and the second block's pages."""
    return {group.name: driver.cached(seq, group.name, 1) for group in driver.engine.worker.plan.spec.groups}


def generate_and_follow(driver, prompt, count):
    request_id, seq = driver.follow(prompt, count)
    driver.drain()
    return driver.replies[request_id], seq


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafts", [1, 4])
def test_every_accepted_count_at_every_offset_around_a_block_edge(drafts, device):
    prompt = tiny.prompt(1, 120)
    text = prompt + tiny.greedy("qwen3_5", prompt, 30)
    with running("qwen3_5", device=device) as plain:
        reply, seq = generate_and_follow(plain, prompt, 20)
        expected = cached_entries(plain, seq)
        assert prompt + reply.tokens == text[:140]

    with running("qwen3_5", device=device, num_speculative_tokens=drafts) as driver:
        _, seq = generate_and_follow(driver, text[:130], 1)
        expected = cached_entries(driver, seq) | expected  # The MTP entries as a prefill makes them.
        case = {}
        force_drafts(driver, lambda row: text, lambda length: case["right"] if length == case["start"] else 0)
        for start, right in itertools.product(range(127 - drafts, 130), range(drafts + 1)):
            case.update(start=start, right=right)
            driver.poison()
            before = driver.engine.stats().accepted_tokens
            reply, seq = generate_and_follow(driver, text[:122], 14)
            assert reply.tokens == text[122:136]
            assert driver.engine.stats().accepted_tokens - before == right
            torch.testing.assert_close(cached_entries(driver, seq), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_reply_ends_exactly_in_the_middle_of_an_accepted_run(device):
    prompt = tiny.prompt(2, 110)
    expected = tiny.greedy("qwen3_5", prompt, 18)
    logprobs = tiny.logits("qwen3_5", prompt + expected).log_softmax(-1)[109:-1].max(-1).values
    with running("qwen3_5", device=device, num_speculative_tokens=3, max_model_len=128) as driver:
        force_drafts(driver, lambda row: prompt + tiny.greedy("qwen3_5", prompt, 21), lambda length: 3)
        for count in [2, 3, 4, 5, 6, 18]:  # The last ends at the context limit.
            reply = driver.generate(prompt, count, logprobs=0)
            assert (reply.tokens, reply.finish) == (expected[:count], "length")
            chosen = torch.tensor([entry.chosen for entry in reply.logprobs])
            torch.testing.assert_close(chosen, logprobs[:count], atol=1e-3, rtol=0)
            stop = expected[count - 1]
            reply = driver.generate(prompt, 18, stop_token_ids=[stop])
            assert (reply.tokens, reply.finish) == (expected[: expected.index(stop) + 1], "stop")
        assert driver.engine.stats().accepted_tokens == driver.engine.stats().drafted_tokens > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_requests_join_and_leave_while_drafts_are_accepted_at_random(name, device, kvd):
    prompts = [tiny.prompt(30 + index, length) for index, length in enumerate([60, 190, 5, 127, 64, 250])]
    texts = [prompt + tiny.greedy(name, prompt, 24) for prompt in prompts]
    with running(name, kvd, device=device, num_speculative_tokens=3, max_num_batched_tokens=128) as driver:
        driver.poison()
        running_now = driver.engine.scheduler.admission.running

        def text_of_row(row):
            return texts[prompts.index(next(seq for seq in running_now if seq.home.row == row).request.prompt.tolist())]

        force_drafts(driver, text_of_row, lambda length: length * 7 % 11 % 4)
        ids = []
        for prompt in prompts:
            ids.append(driver.submit(prompt, 24, cache_salt=device))
            leaver = driver.submit(prompts[2], 24)
            driver.run_until(lambda: len(driver.replies[leaver].tokens) > 1)  # noqa: B023
            driver.engine.stop(leaver, 1)
        driver.drain()
        assert [prompt + driver.replies[i].tokens for prompt, i in zip(prompts, ids, strict=True)] == texts


@pytest.mark.parametrize("device", DEVICES)
def test_a_trained_head_is_accepted_as_often_after_a_restore(device, kvd):
    prompt = trained.prompt(1, 200)
    with running(trained.checkpoint(), device=device) as plain:
        expected = plain.generate(prompt, 60).tokens
    runs = []
    for cached in ({}, {"ram": 192}):
        with running(trained.checkpoint(), kvd, device=device, num_speculative_tokens=3) as driver:
            driver.poison()
            reply = driver.generate(prompt, 60, cache_salt=device)
            assert (reply.tokens, reply.cached) == (expected, cached)
            stats = driver.engine.stats()
            runs.append((stats.accepted_tokens, stats.drafted_tokens))
    assert runs[0] == runs[1]
    assert runs[0][0] > runs[0][1] / 2


@pytest.mark.parametrize("device", DEVICES)
def test_a_seeded_request_samples_the_same_with_and_without_drafts(device):
    """The draw depends on the seed and the position alone, so the distributions are the same too."""
    prompt = trained.prompt(2, 100)
    settings = [
        Sampling(temperature=1.5, seed=1),
        Sampling(temperature=2, top_k=5, seed=2),
        Sampling(temperature=2, top_p=0.8, min_p=0.01, seed=3),
        Sampling(temperature=1, presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.2, seed=4),
    ]
    replies = []
    for drafts in (0, 3):
        with running(trained.checkpoint(), device=device, num_speculative_tokens=drafts) as driver:
            ids = [driver.submit(prompt, 40, sampling=sampling) for sampling in settings]
            driver.drain()
            replies.append([driver.replies[request_id].tokens for request_id in ids])
            stats = driver.engine.stats()
    assert replies[0] == replies[1]
    assert len({tuple(tokens) for tokens in replies[0]}) == len(settings)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_sampled_drafts_follow_the_models_distribution():
    """The second token of a reply is the first that is drafted. Its marginal comes from transformers."""
    prompt, draws = tiny.prompt(5, 6), 1200

    def top_three(tokens):
        values, best = tiny.logits("qwen3_5", tokens)[-1].topk(3)
        return dict(zip(best.tolist(), values.softmax(0).tolist(), strict=True))

    chances = {
        (first, second): p * q
        for first, p in top_three(prompt).items()
        for second, q in top_three([*prompt, first]).items()
    }
    with running("qwen3_5", num_speculative_tokens=1, max_num_seqs=64) as driver:
        likeliest = {
            first: max((pair for pair in chances if pair[0] == first), key=chances.get) for first, _ in chances
        }
        tokens = driver.engine.worker.space.tokens
        force_drafts(driver, lambda row: [*prompt, *likeliest[int(tokens[row])]], lambda length: 1)
        ids = [driver.submit(prompt, 2, sampling=Sampling(temperature=1, top_k=3, seed=seed)) for seed in range(draws)]
        driver.drain()
        counts, stats = Counter(tuple(driver.replies[request_id].tokens) for request_id in ids), driver.engine.stats()
    assert set(counts) <= set(chances) and 0.3 * draws < stats.accepted_tokens < draws
    chi_square = sum((counts[pair] - draws * chance) ** 2 / (draws * chance) for pair, chance in chances.items())
    assert chi_square < 26.1  # The 99.9th percentile at 8 degrees of freedom.


def test_engines_with_and_without_a_head_share_the_targets_blocks(kvd):
    prompt = tiny.prompt(3, 300)
    longer = prompt + tiny.prompt(4, 200)
    with running("qwen3_5", kvd) as plain, running("qwen3_5", kvd, num_speculative_tokens=2) as drafting:
        plain.generate(prompt, 1)
        drafting.poison()
        reply, seq = generate_and_follow(drafting, longer, 8)
        assert (reply.tokens, reply.cached) == (tiny.greedy("qwen3_5", longer, 8), {"ram": 256})
        # The head's first block after the gap lacked a hidden state.
        assert [bool(page) for page in drafting.pool("mtp").find_all(seq.keys)] == [False] * 5 + [True] * 2
        plain.poison()
        assert plain.generate(longer, 8).cached == {"ram": 448}


def test_large_batches_draft_less():
    limits = Limits(max_model_len=64, max_seqs=256, max_batched_tokens=64, max_drafts=4)
    assert [limits.drafts_for(seqs) for seqs in (1, 24, 32, 64, 65, 256)] == [4, 4, 3, 1, 0, 0]
