"""Steps that replay as graphs in pieces give the answers of plain ones, and are padded only where that pays."""

import pytest
import torch

from inferd.engine.execution.piecewise import PiecewiseTrunk
from inferd.engine.limits import Limits
from tests.support import tiny
from tests.support.engines.engine import assert_greedy, running

LIMITS = Limits(32768, 256, max_batched_tokens=8448, max_drafts=0, launch_bound_tokens=4500)


@pytest.mark.parametrize(
    ("tokens", "size"), [(1, 128), (960, 1024), (4200, 4672), (4700, 0), (6167, 6208), (8400, 8448)]
)
def test_a_step_that_keeps_the_gpu_busy_is_padded_only_slightly(tokens, size):
    assert LIMITS.piecewise_size_for(tokens) == size


@pytest.mark.parametrize(
    ("most", "bound", "sizes"), [(8448, 0, []), (8448, 300, [128, 256, 384, 512]), (200, 300, [128, 200])]
)
def test_graphs_end_with_the_step_or_where_launches_no_longer_matter(most, bound, sizes):
    assert Limits(32768, 256, most, 0, launch_bound_tokens=bound).piecewise_sizes == sizes


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "drafts"), [("qwen3_5_moe", 0), ("qwen3_5", 2), ("gemma4_e", 0), ("gemma4_moe", 0)])
def test_padding_of_nan_and_other_sizes_in_the_same_memory_change_no_answer(name, drafts, monkeypatch):
    replay, sizes = PiecewiseTrunk.__call__, []

    def poisoned(self, tokens, batch):
        sizes.append(len(self._tokens))
        for _, tensors in self._cache_work:
            tensors[-1].fill_(torch.nan)
        return replay(self, tokens, batch)

    monkeypatch.setattr(PiecewiseTrunk, "__call__", poisoned)
    prompts = [tiny.prompt(index, length) for index, length in enumerate([500, 30, 70, 900, 130])]
    settings = {"num_speculative_tokens": drafts, "max_num_seqs": 5, "max_num_batched_tokens": 600}
    with running(name, device="cuda", **settings) as driver:
        ids = []
        for together in (prompts[:1], prompts[1:3], prompts[3:]):
            ids.extend(driver.submit(prompt, 40, logprobs=1) for prompt in together)
            driver.run_until(lambda: driver.replies[ids[-1]].tokens)
        driver.drain()
    assert len(set(sizes)) > 1
    for prompt, request_id in zip(prompts, ids, strict=True):
        assert_greedy(name, prompt, driver.replies[request_id])
