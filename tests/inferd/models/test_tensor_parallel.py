"""Ranks joined by gloo compute what one rank computes."""

import multiprocessing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from inferd.errors import StartupError
from inferd.models.shard import Shard
from tests.support import tiny
from tests.support.model_driver import Driver, source_of

TOKENS = tiny.prompt(3, 135)


def results(cases, shard):
    """For each case, the weights' digest and the logits of model and MTP head."""
    found = []
    for folder, flags in cases:
        driver = Driver(folder, "cpu", shard, **flags)
        logits = driver.logits(TOKENS, [70, 63])
        if driver.model.mtp:
            logits = torch.cat([logits, driver.mtp_logits(TOKENS[:40], cached=10)])
        found.append((driver.model.weights_digest, logits))
    return found


def run_rank(cases, shard, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=200), shard.size, shard.rank)
    torch.save(results(cases, shard), folder / f"{shard.rank}.pt")
    dist.destroy_process_group()


def check_ranks(cases, size, folder):
    # The server imports torch once for all ranks.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([run_rank.__module__])
    ranks = [context.Process(target=run_rank, args=(cases, Shard(rank, size), folder)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    try:
        expected = results(cases, Shard())
        for rank in ranks:
            rank.join()
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * size
    first, *others = (torch.load(folder / f"{rank}.pt") for rank in range(size))
    for index, case in enumerate(cases):
        assert {one[index][0] for one in (first, *others)} == {expected[index][0]}, case
        assert (first[index][1] - expected[index][1]).abs().max() < 5e-4, case
        assert all(torch.equal(one[index][1], first[index][1]) for one in others), case


def case_of(name, **flags):
    return tiny.checkpoint(name), flags | {"num_speculative_tokens": int(name.startswith("qwen3_5"))}


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("size", [2, 4])
def test_every_family_gives_the_logits_and_digest_of_one_rank(size, tmp_path):
    odd_vocabulary, settings = tmp_path / "odd", tiny.CONFIGS["llama"] | {"vocab_size": 257}
    odd_vocabulary.mkdir()
    tiny.write_published(settings, tiny.random_weights(settings), odd_vocabulary)
    tiny.reference("qwen3").save_pretrained(tmp_path / "three files", max_shard_size="130KB")
    cases = [case_of(name) for name in tiny.NAMES] + [(odd_vocabulary, {}), (tmp_path / "three files", {})]
    cases += [case_of(name, load_format="dummy") for name in ("qwen3_5_moe", "gemma4_e")]
    check_ranks(cases, size, tmp_path)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("llama", 3, "8 query heads cannot be divided among 3 ranks. The sizes that work are 1, 2, 4, 8$"),
        ("qwen3_5", 8, "4 Gated DeltaNet key heads cannot be divided among 8 ranks. The sizes that work are 1, 2, 4$"),
        ("gemma4", 0, "at least one rank. The sizes that work are 1, 2, 4$"),
        ("llama", 1000, "The sizes that work are 1, 2, 4, 8$"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(name, size, message):
    with pytest.raises(StartupError, match=message):
        source_of(tiny.checkpoint(name), tensor_parallel_size=size)
