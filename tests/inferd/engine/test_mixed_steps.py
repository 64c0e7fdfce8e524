"""Running sequences decode in the steps of other requests' prompts, and nobody's answer changes."""

import pytest
import torch

from inferd.engine.commands import Prefill
from inferd.engine.limits import Limits
from tests.support import tiny
from tests.support.engines.engine import DEVICES, assert_greedy, running


def record_steps(driver):
    steps, launch = [], driver.engine.worker.launch
    driver.engine.worker.launch = lambda step: steps.append(step) or launch(step)
    return steps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "drafts", "neighbours"), [("qwen3_5", 0, 10), ("qwen3_5", 3, 2), ("qwen3_5_moe", 0, 1), ("gemma4", 0, 2)]
)
def test_neighbours_lose_no_step_to_a_restored_prompt(name, drafts, neighbours, device, kvd):
    text, salt = tiny.prompt(1, 330), f"{device}{drafts}"
    prompts = [tiny.prompt(2 + index % 2, 50 + index) for index in range(neighbours)]
    settings = {"num_speculative_tokens": drafts, "max_num_seqs": neighbours + 1}
    with running(name, kvd, device=device, **settings) as driver:
        driver.generate(text[:200], 1, cache_salt=salt)
        driver.poison()
        ids = [driver.submit(prompt, 1000, logprobs=1) for prompt in prompts]
        driver.run_until(lambda: all(driver.replies[request_id].tokens for request_id in ids))
        steps = record_steps(driver)
        # A tail of one token, and 128 new tokens before a tail of ten.
        for length in (193, 330):
            prompts.append(text[:length])
            ids.append(driver.submit(text[:length], 3, logprobs=2, cache_salt=salt))
            driver.run_until(lambda: driver.replies[ids[-1]].finish)
        for request_id in ids[:neighbours]:
            driver.engine.stop(request_id, 0)
        driver.drain()

    assert driver.replies[ids[-2]].cached == {"ram": 192}
    mixed = [step for step in steps if isinstance(step, Prefill)]
    assert sum(len(step.chunks[0].tokens) for step in mixed) == 1 + 138
    assert {len(step.riders.rows) for step in mixed} == {neighbours}
    for prompt, request_id in zip(prompts, ids, strict=True):
        assert_greedy(name, prompt, driver.replies[request_id])


@pytest.mark.parametrize("may_stall", [True, False])
def test_a_step_that_may_stall_is_launched_only_when_earlier_tokens_are_out(may_stall):
    prompts, earlier_steps = [tiny.prompt(0, 30), tiny.prompt(1, 900)], []
    with running("qwen3_5", max_num_batched_tokens=256) as driver:
        scheduler, launch = driver.engine.scheduler, driver.engine.worker.launch
        ids = [driver.submit(prompts[0], 20, logprobs=1)]
        driver.run_until(lambda: driver.replies[ids[0]].tokens)

        def counted(step):
            if isinstance(step, Prefill):
                earlier_steps.append(len(scheduler.in_flight) - 1)
            return launch(step)

        driver.engine.worker.launch, scheduler._batcher.pace.note_launch = counted, lambda work, before: may_stall
        ids.append(driver.submit(prompts[1], 3, logprobs=1))
        driver.drain()
    assert len(earlier_steps) > 3 and any(earlier_steps) != may_stall
    for prompt, request_id in zip(prompts, ids, strict=True):
        assert_greedy("qwen3_5", prompt, driver.replies[request_id])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "drafts"), [("qwen3_5", 2), ("gemma4_e", 0)])
def test_neighbours_ride_with_long_and_with_several_chunks(name, drafts, device):
    prompts = [tiny.prompt(index, length) for index, length in enumerate([30, 70, 900, 130, 20])]
    settings = {"num_speculative_tokens": drafts, "max_num_seqs": 5, "max_num_batched_tokens": 600}
    with running(name, device=device, **settings) as driver:
        driver.engine.scheduler._batcher.pace.room_tokens = lambda work, start: 1000
        ids = [driver.submit(prompt, 40) for prompt in prompts[:2]]
        driver.run_until(lambda: all(driver.replies[request_id].tokens for request_id in ids))
        steps = record_steps(driver)
        ids += [driver.submit(prompt, 40) for prompt in prompts[2:]]
        driver.drain()
    prefills = [step for step in steps if isinstance(step, Prefill)]
    assert all(step.riders for step in prefills) and any(len(step.chunks) > 1 for step in prefills)
    assert any(chunk.start % 64 for step in prefills for chunk in step.chunks)
    assert [driver.replies[one].tokens for one in ids] == [tiny.greedy(name, prompt, 40) for prompt in prompts]


def test_riders_count_towards_a_steps_tokens():
    with running("llama", max_num_batched_tokens=64) as driver:
        neighbour = driver.submit([1, 2], 100)
        driver.run_until(lambda: driver.replies[neighbour].tokens)
        steps = record_steps(driver)
        request = driver.submit(tiny.prompt(1, 70), 1)
        driver.run_until(lambda: driver.replies[request].finish)
    prefills = [(len(step.chunks[0].tokens), bool(step.riders)) for step in steps if isinstance(step, Prefill)]
    assert prefills == [(63, True), (1, True), (6, True)]


@pytest.mark.parametrize(("max_seqs", "sizes"), [(1, []), (2, [1]), (4, [4]), (20, [8, 20]), (512, [8, 32, 128])])
def test_riders_come_in_few_sizes(max_seqs, sizes):
    assert Limits(max_model_len=64, max_seqs=max_seqs, max_batched_tokens=64, max_drafts=0).rider_sizes == sizes


def test_riders_ride_on_every_rank():
    prompts = [tiny.prompt(1, 60), tiny.prompt(2, 70)]
    with running("qwen3_5", tensor_parallel_size=2, num_speculative_tokens=2) as driver:
        ids = [driver.submit(prompts[0], 24)]
        driver.run_until(lambda: driver.replies[ids[0]].tokens)
        steps = record_steps(driver)
        ids.append(driver.submit(prompts[1], 24))
        driver.drain()
    assert [bool(step.riders) for step in steps if isinstance(step, Prefill)] == [True, True]
    assert [driver.replies[one].tokens for one in ids] == [tiny.greedy("qwen3_5", prompt, 24) for prompt in prompts]


def test_a_chunk_that_is_not_finite_spares_its_riders():
    prompt = tiny.prompt(1, 60)
    expected = tiny.greedy("qwen3_5", prompt, 12)
    broken = min(set(range(tiny.VOCAB_SIZE)) - {*prompt, *expected})
    with running("qwen3_5") as driver:
        driver.engine.worker.space.model.vocabulary.embed.table[broken] = torch.nan
        rider = driver.submit(prompt, 12)
        driver.run_until(lambda: driver.replies[rider].tokens)
        steps = record_steps(driver)
        assert driver.generate([5, broken, 7]).finish == "error"
    assert [bool(step.riders) for step in steps if isinstance(step, Prefill)] == [True]
    assert driver.replies[rider].tokens == expected
