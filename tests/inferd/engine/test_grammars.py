"""Grammars inside the engine: their masks follow every token and draft, and their failures stay their own."""

import numpy as np
import pytest

from inferd.engine.messages import Sampling
from inferd.text.grammars.matcher import GrammarError
from tests.support import tiny
from tests.support.engines.engine import DEVICES, running


class Climbing:
    """Allows only the two tokens after the last one, so a mask that is a step behind breaks the climb."""

    def __init__(self, breaks_at):
        self.last, self.breaks_at, self.finished = 0, breaks_at, False

    def masks(self, drafts):
        if self.last >= self.breaks_at:
            raise GrammarError("too complex")
        allowed = np.zeros((len(drafts) + 1, 512), np.uint8)
        for row, last in zip(allowed, [self.last, *drafts], strict=True):
            row[last + 1 : last + 3] = 1
        return np.packbits(allowed[:, :256], axis=1, bitorder="little").view(np.int32)

    def accept(self, token):
        self.last, self.finished = token, token >= 60


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafts", [0, 3])
def test_masks_follow_the_tokens_beside_other_requests(drafts, device):
    prompt = tiny.prompt(1, 50)
    with running("qwen3_5", device=device, num_speculative_tokens=drafts) as driver:
        driver.engine._matcher = lambda grammar, stop_token_ids: Climbing(int(grammar))
        draft, tokens = driver.engine.worker.decoder.draft, driver.engine.worker.space.tokens

        def climbing_drafts(step):
            drafted = draft(step)
            for at in range(step.drafts):
                drafted[:, at] = (tokens[step.rows] + at + 1) % 256
            return drafted

        driver.engine.worker.decoder.draft = climbing_drafts
        sampled = Sampling(temperature=5, seed=1)
        ids = [driver.submit(prompt, 70, grammar=grammar, sampling=sampled) for grammar in ("999", "20")]
        free = driver.generate(prompt, 40)
        whole, broken = (driver.replies[request_id] for request_id in ids)
        assert bool(driver.engine.stats().accepted_tokens > 5) == bool(drafts)
    assert free.tokens == tiny.greedy("qwen3_5", prompt, 40)
    assert set(np.diff([0, *whole.tokens])) == {1, 2} and (whole.tokens[-1] >= 60, whole.finish) == (True, "stop")
    assert (broken.finish, broken.error) == ("error", "too complex")
    assert broken.tokens == whole.tokens[: len(broken.tokens)] and broken.tokens[-1] >= 20


def test_a_grammar_without_a_tokenizer_fails_its_request_alone():
    with running("llama") as driver:
        assert "needs a tokenizer" in driver.generate([1, 2], grammar="anything").error
        assert driver.generate([1, 2], 3).tokens == tiny.greedy("llama", [1, 2], 3)
