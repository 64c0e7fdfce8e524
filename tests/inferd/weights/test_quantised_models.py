"""A quantised checkpoint gives the logits of transformers on its dequantised weights."""

import shutil

import pytest
import torch

from inferd.errors import StartupError
from tests.support import quantised, tiny
from tests.support.editing import reconfigure, rewrite
from tests.support.engines.engine import DEVICES, running
from tests.support.kernels.packed import relative_error
from tests.support.model_driver import Driver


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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "config", "suffix"),
    [
        ("llama", {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "{0}_proj.{0}_scale"),
        ("gemma4_e", quantised.w4a16_config(kv_cache_scheme={"num_bits": 8, "type": "float"}), "{0}_scale"),
    ],
    ids=["modelopt", "compressed-tensors with shared KV"],
)
def test_kv_scales_bring_keys_and_values_into_the_range_of_an_fp8_cache(name, config, suffix, device, tmp_path):
    """The keys here are 2**12 times as large as FP8 can hold at scale 1, and so are Llama's values."""
    folder, gain = shutil.copytree(tiny.checkpoint(name), tmp_path / "model"), 2.0**12
    larger, smaller = (("k_proj", "v_proj"), ("q_proj", "o_proj")) if name == "llama" else (("k_norm",), ("q_norm",))
    scales = {"k": gain, "v": gain if name == "llama" else 0.25}

    def change(old):
        new = {key: old[key] * gain for key in old if key.split(".")[-2] in larger}
        for attention in {key.rsplit(".", 2)[0] for key in new}:
            new |= {f"{attention}.{suffix.format(letter)}": torch.tensor(scale) for letter, scale in scales.items()}
        return new | {key: old[key] / gain for key in old if key.split(".")[-2] in smaller}

    def logprobs(model, cache_dtype):
        with running(model, device=device, kv_cache_dtype=cache_dtype) as driver:
            scores = driver.generate(tiny.prompt(2, 100), 1, prompt_logprobs=0).prompt_logprobs
        return torch.tensor([score.chosen for score in scores if score])

    rewrite(folder, change)
    exact, rounded, saturated = logprobs(name, "auto"), logprobs(name, "fp8"), logprobs(folder, "fp8")
    reconfigure(folder, quantization_config=config)
    error = (rounded - exact).norm()
    assert (logprobs(folder, "fp8") - exact).norm() < 1.2 * error < (saturated - exact).norm() / 1.5
    assert (logprobs(folder, "auto") - exact).norm() < error / 100

    rewrite(folder, lambda old: {key: torch.tensor(0.0) for key in old if key.endswith("k_scale")})
    with pytest.raises(StartupError, match=r"k_scale is 0\.0, which is no scale"):
        logprobs(folder, "fp8")
