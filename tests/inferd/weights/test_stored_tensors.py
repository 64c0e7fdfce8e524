"""No stored tensor of the text model is passed over unless it is known to be redundant."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from inferd.errors import StartupError
from tests.support import quantised, tiny
from tests.support.editing import reconfigure, rewrite
from tests.support.engines import engine
from tests.support.model_driver import Driver, source_of

TOKENS = tiny.prompt(0, 20)
TEXT = "model.language_model"
EMBEDDING = f"{TEXT}.embed_tokens.weight"


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "model")


def logits(folder):
    return Driver(folder).logits(TOKENS, [len(TOKENS)])


def test_a_stored_head_that_differs_from_the_tied_embedding_is_used_as_transformers_does(copy):
    from transformers import AutoModelForCausalLM

    reconfigure(folder := copy(tiny.checkpoint("llama")), tie_word_embeddings=True)
    planned, driver = source_of(folder), Driver(folder)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(driver.logits(TOKENS, [20]), expected, atol=2e-4, rtol=0)
    untied = source_of(tiny.checkpoint("llama"))
    assert driver.source.spec.identity == untied.spec.identity != planned.spec.identity
    assert driver.source.weight_bytes(1) == untied.weight_bytes(1) > planned.weight_bytes(1)


def test_a_head_that_differs_in_its_last_value_alone_is_used(copy):
    def change(old):
        head = old[EMBEDDING].clone()
        head[-1, -1] += 1
        return {"lm_head.weight": head}

    rewrite(folder := copy(tiny.checkpoint("gemma4")), change)
    differs = logits(folder) != logits(tiny.checkpoint("gemma4"))
    assert differs[:, -1].all() and not differs[:, :-1].any()


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_copy_of_the_tied_embedding_takes_no_memory_and_changes_no_key(keeps_embedding, copy):
    folder = copy(tiny.checkpoint("gemma4_wide"))
    rewrite(
        folder, lambda old: {"lm_head.weight": old[EMBEDDING].float()} | ({} if keeps_embedding else {EMBEDDING: None})
    )
    driver, plain = Driver(folder), Driver(tiny.checkpoint("gemma4_wide"))
    assert torch.equal(driver.logits(TOKENS, [20]), plain.logits(TOKENS, [20]))
    assert (driver.source.spec, driver.source.weight_bytes(1)) == (plain.source.spec, plain.source.weight_bytes(1))


@pytest.mark.parametrize(
    "name",
    [
        f"{TEXT}.layers.0.self_attn.sinks",
        f"{TEXT}.layers.0.self_attn.q_proj.lora_A.weight",
        f"{TEXT}.layers.0.self_attn.q_proj.weight_scale",
        f"{TEXT}.layers.0.self_attn.q_proj.pre_quant_scale",
        f"{TEXT}.layers.0.self_attn.q_proj.weight_zero_point",
        f"{TEXT}.layers.0.router.proj.weight",
        f"{TEXT}.layers.0.per_layer_projection.weight",
        f"{TEXT}.layers.1.self_attn.v_proj.weight",
        f"{TEXT}.embed_tokens_per_layer.weight",
        f"{TEXT}.norm.bias",
        "lm_head.bias",
        "base_model.model.layers.0.mlp.up_proj.lora_B.weight",
    ],
)
def test_a_tensor_without_a_use_is_refused(name, copy):
    rewrite(folder := copy(tiny.checkpoint("gemma4")), lambda old: {name: torch.ones(32, 48)})
    with pytest.raises(StartupError, match=f"{name.removeprefix(TEXT)}.*has no use"):
        logits(folder)


def test_a_tensor_of_the_mtp_head_without_a_use_matters_only_with_drafts(copy):
    rewrite(folder := copy(tiny.checkpoint("qwen3_5")), lambda old: {"mtp.embed_tokens.weight": torch.ones(3)})
    logits(folder)
    with pytest.raises(StartupError, match=r"mtp\.embed_tokens.*has no use"):
        Driver(folder, num_speculative_tokens=1)


def redundant_in_gemma4(old):
    attention = f"{TEXT}.layers.1.self_attn"
    names = [f"{attention}.rotary_emb.inv_freq", "model.embed_vision.w", "model.audio_tower.w", "v_head.summary.weight"]
    return {name: torch.ones(3) for name in names} | {
        f"{attention}.v_proj.weight": old[f"{attention}.k_proj.weight"].clone(),
        f"{attention}.o_proj.bias": torch.zeros(48),
    }


def unshared_keys_and_values(old):
    name = TEXT + ".layers.{}.self_attn.{}.weight"
    return {name.format(5, part): 2 * old[name.format(1, part)] for part in ("k_proj", "v_proj", "k_norm")}


@pytest.mark.parametrize(("name", "change"), [("gemma4", redundant_in_gemma4), ("gemma4_e", unshared_keys_and_values)])
def test_redundant_tensors_change_nothing(name, change, copy):
    rewrite(folder := copy(tiny.checkpoint(name)), change)
    assert torch.equal(logits(folder), logits(tiny.checkpoint(name)))


def test_a_flat_config_may_name_its_dense_modules_as_a_nested_one_does(copy):
    folder = copy(quantised.checkpoint("qwen3_5_moe_nvfp4"))
    dense = {name.removesuffix(".weight") for name in load_file(folder / "model.safetensors") if "linear_attn" in name}
    flat = tiny.CONFIGS["qwen3_5_moe"] | {"quantization_config": quantised.nvfp4_config(ignore=sorted(dense))}
    (folder / "config.json").write_text(json.dumps(flat))
    nested = quantised.checkpoint("qwen3_5_moe_nvfp4")
    assert source_of(folder).weight_bytes(1) == source_of(nested).weight_bytes(1)
    assert torch.equal(logits(folder), logits(nested))


def test_the_engine_plans_for_the_tensors_that_it_found(copy):
    reconfigure(folder := copy(tiny.checkpoint("llama")), tie_word_embeddings=True)
    with engine.running(folder) as driver:
        assert driver.engine.worker.plan.fixed["weights"] == source_of(tiny.checkpoint("llama")).weight_bytes(1)
        assert driver.generate(TOKENS, 4).tokens == tiny.greedy("llama", TOKENS, 4)
