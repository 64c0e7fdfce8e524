"""A quantised checkpoint gives the logits of transformers on its dequantised weights."""

import pytest
import torch

from tests.support import quantised, tiny
from tests.support.model_driver import Driver
from tests.support.packed import relative_error


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", quantised.NAMES)
def test_logits_match_the_dequantised_model(name, device):
    tokens = tiny.prompt(0, 73)
    driver = Driver(quantised.checkpoint(name), device, backend="triton", dtype="float32", **quantised.flags(name))
    expected = quantised.reference(name)(torch.tensor([tokens]), use_cache=False).logits[0]
    assert relative_error(driver.logits(tokens, [70]), expected) < 2e-4


@pytest.mark.parametrize("name", [name for name in quantised.NAMES if name.startswith("qwen3_5")])
def test_the_mtp_head_matches_the_dequantised_one(name):
    actual, expected = (
        Driver(folder, num_speculative_tokens=1).mtp_logits(tiny.prompt(1, 12), 4)
        for folder in (quantised.checkpoint(name), quantised.twin(name))
    )
    assert relative_error(actual, expected) < 2e-4
