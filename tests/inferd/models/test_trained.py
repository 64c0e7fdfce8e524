"""The trained checkpoint is fit for tests of speculative decoding."""

import pytest
import torch

from tests.support import trained
from tests.support.model_driver import Driver


def chained_drafts(driver, tokens, hidden, position):
    """The head's guesses for the tokens after tokens[position + 1], each made from the one before."""
    head, token, state, drafts = driver.model.mtp, driver.ints([tokens[position + 1]]), hidden[position, None], []
    for depth in range(trained.DRAFTS):
        state = head.forward(token, state, driver.decode_batch(position + depth))
        token = driver.model.logits(state).argmax(-1).int()
        drafts.append(token.item())
    return drafts


@pytest.mark.parametrize("length", [40, 1000])
def test_most_drafts_are_right_if_the_head_has_the_start_of_the_prompt(length):
    driver = Driver(trained.checkpoint(), max_len=1088, num_speculative_tokens=trained.DRAFTS)
    prompt = trained.prompt(length, length)
    tokens = prompt + trained.answer(prompt, trained.CYCLE)
    hidden = driver.hidden(tokens, [len(tokens)])
    assert driver.model.logits(hidden[length - 1 : -1]).argmax(-1).tolist() == tokens[length:]

    def share_right(cached_tokens):
        right = []
        for position in range(length - 1, len(tokens) - trained.DRAFTS - 1):
            following = driver.ints(cached_tokens[1 : position + 1])
            driver.model.mtp.write_kv(following, hidden[:position], driver.prefill_batch(0, position))
            right.append(chained_drafts(driver, tokens, hidden, position) == tokens[position + 2 :][: trained.DRAFTS])
        return torch.tensor(right).float().mean()

    assert share_right(tokens) > 0.8
    assert share_right(trained.prompt(0, length) + tokens[length:]) < 0.2
