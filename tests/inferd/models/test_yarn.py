"""YaRN stretches a model as transformers does. The tiny qwen3_moe has it too, and so all tests of the families."""

import json
import re
import shlex

import pytest
import torch

from benchmarks import shapes
from inferd.config import EngineConfig
from inferd.engine.planning import describe
from inferd.errors import StartupError
from inferd.models.rope import Rope
from tests.support import tiny
from tests.support.engines.engine import DEVICES, running
from tests.support.model_driver import Driver, source_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "settings",
    [
        {"original_max_position_embeddings": 32_768},
        {"original_max_position_embeddings": 262_144, "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.5},
        {"mscale": 0.7, "mscale_all_dim": 1.0, "beta_fast": None},
        {"factor": 1.0},
        {"original_max_position_embeddings": 4},
    ],
)
def test_frequencies_and_magnitude_are_those_of_transformers(settings):
    from transformers import Qwen3Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6} | settings
    config = Qwen3Config(head_dim=128, max_position_embeddings=40_960, rope_parameters=dict(settings))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config)
    rope = Rope.parse(None, settings, 40_960)
    torch.testing.assert_close(rope.inverse_frequencies(128, "cpu"), frequencies, rtol=1e-6, atol=0)
    assert rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize("device", DEVICES)
def test_an_override_stretches_a_hybrid_model_and_its_mtp_head(device):
    settings = tiny.CONFIGS["qwen3_5"]
    stretched = settings | {"rope_parameters": settings["rope_parameters"] | YARN}
    reference, prompt = tiny.load_reference(stretched, tiny.checkpoint("qwen3_5")), tiny.prompt(1, 200)
    expected = reference(torch.tensor([prompt]), use_cache=False).logits[0]
    flags = {"hf_overrides": {"rope_parameters": YARN}, "num_speculative_tokens": 2}
    driver = Driver(tiny.checkpoint("qwen3_5"), device, **flags)
    assert (driver.logits(prompt, [70, 127]) - expected).abs().max() < 1e-3
    assert (tiny.logits("qwen3_5", prompt) - expected).abs().max() > 0.1
    assert driver.source.spec.identity != source_of(tiny.checkpoint("qwen3_5"), device).spec.identity
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, 200:].tolist()
    with running("qwen3_5", device=device, **flags) as engine:
        assert engine.generate(prompt, 8).tokens == tokens


def test_the_refusal_of_a_length_has_the_flag_that_allows_it(tmp_path):
    settings = {"model": str(shapes.write("Qwen3-32B", tmp_path)), "max_model_len": 131_072}
    with pytest.raises(StartupError, match="131072 is more than the model's 40960 positions") as refusal:
        describe(EngineConfig(**settings), 140 << 30)
    _, overrides = shlex.split(re.search("--hf-overrides .*", str(refusal.value))[0])
    assert json.loads(overrides) == {"rope_parameters": YARN | {"original_max_position_embeddings": 32_768}}
    assert "131,072 tokens of context" in describe(
        EngineConfig(**settings, hf_overrides=json.loads(overrides)), 140 << 30
    )
