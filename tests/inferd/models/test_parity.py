"""Every family computes what transformers computes."""

import json

import pytest
import torch

from inferd.models.layers import pre_norm
from tests.support import tiny
from tests.support.model_driver import Driver

TOKENS = tiny.prompt(1, 3 * tiny.WINDOW + 30)
SCHEDULES = {"whole": [len(TOKENS)], "chunks": [1, 2, 61, 64, 1, 130, 71], "decoding": [250, 65]}
TOLERANCE = 2e-4
MTP_NAMES = ["qwen3_5", "qwen3_5_moe"]


def gap(logits, expected):
    return (logits - expected).abs().max().item()


def rms(logits, expected):
    return (logits.float() - expected).square().mean().sqrt().item()


@pytest.mark.parametrize("name", tiny.NAMES)
def test_logits_match_transformers(name):
    expected = tiny.logits(name, TOKENS)
    for schedule, chunks in SCHEDULES.items():
        assert gap(Driver(tiny.checkpoint(name)).logits(TOKENS, chunks), expected) < TOLERANCE, schedule


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "qwen3_5_moe"])
def test_long_chunks_that_add_into_the_stream_match_too(name, monkeypatch):
    monkeypatch.setattr(pre_norm, "_ADDING_ROWS", 64)
    assert gap(Driver(tiny.checkpoint(name)).logits(TOKENS, SCHEDULES["chunks"]), tiny.logits(name, TOKENS)) < TOLERANCE


@pytest.mark.parametrize("name", tiny.NAMES)
def test_filling_the_cache_leaves_what_a_whole_pass_leaves(name):
    driver, later = Driver(tiny.checkpoint(name)), []

    def first(count, finish):
        batch = driver.prefill_batch(0, count)
        return finish(driver.model.trunk(driver.ints(TOKENS[:count]), batch), batch)

    for finish in (driver.model.fill_cache, driver.model.top):
        assert first(130, finish).isfinite().all()
        later.append(driver.model.forward(driver.ints(TOKENS[130:140]), driver.prefill_batch(130, 10)))
    assert torch.equal(*later)

    driver.model.vocabulary.embed.table[TOKENS[0]] = torch.nan
    assert not first(1, driver.model.fill_cache).isfinite().any()


@pytest.mark.parametrize("name", tiny.NAMES)
def test_the_tiny_models_notice_a_lost_first_block(name):
    other_start = tiny.prompt(2, 64) + TOKENS[64:]
    assert gap(tiny.logits(name, other_start)[-1], tiny.logits(name, TOKENS)[-1]) > 500 * TOLERANCE


@pytest.mark.parametrize("name", tiny.NAMES)
def test_what_save_pretrained_writes_loads_alike(name, tmp_path):
    tiny.reference(name).save_pretrained(tmp_path, max_shard_size="150KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert gap(Driver(tmp_path).logits(TOKENS[:120], [120]), tiny.logits(name, TOKENS[:120])) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "tie_word_embeddings": True, "head_dim": None}),
        ("llama", {"num_key_value_heads": None, "rope_scaling": None}),
        ("qwen3_5", {"tie_word_embeddings": True, "layer_types": None, "rope_parameters": None}),
        ("gemma4_e", {"rope_parameters": None, "final_logit_softcapping": None, "num_global_key_value_heads": 1}),
    ],
)
def test_settings_left_out_mean_what_they_mean_to_transformers(name, changes, tmp_path):
    settings = {key: value for key, value in (tiny.CONFIGS[name] | changes).items() if value is not None}
    tiny.write_published(settings, tiny.random_weights(settings), tmp_path)
    expected = tiny.load_reference(settings, tmp_path)(torch.tensor([TOKENS[:120]])).logits[0]
    assert gap(Driver(tmp_path).logits(TOKENS[:120], [120]), expected) < TOLERANCE


def test_gemma4_unified_matches_transformers_with_its_own_defaults(tmp_path):
    dropped = ("hidden_size_per_layer_input", "rope_parameters", "sliding_window")
    settings = {name: value for name, value in tiny.CONFIGS["gemma4"].items() if name not in dropped}
    settings |= {"model_type": "gemma4_unified_text", "use_bidirectional_attention": "vision"}
    tiny.write_published(settings, tiny.random_weights(settings), tmp_path)
    tokens = tiny.prompt(1, 1100)  # More than its window.
    expected = tiny.load_reference(settings, tmp_path)(torch.tensor([tokens]), use_cache=False).logits[0]
    assert gap(Driver(tmp_path, max_len=1152).logits(tokens, [1000, 97]), expected) < TOLERANCE


def test_a_sigmoid_output_gate_is_computed_as_one():
    """transformers' Qwen3.5 does not read the field. vLLM makes it the activation of the gated norm."""
    model = tiny.load_reference(tiny.CONFIGS["qwen3_5"], tiny.checkpoint("qwen3_5"))
    for layer in model.model.layers[::2]:
        layer.linear_attn.norm.activation = "sigmoid"
    expected = model(torch.tensor([TOKENS[:80]]), use_cache=False).logits[0]
    driver = Driver(tiny.checkpoint("qwen3_5"), hf_overrides={"output_gate_type": "sigmoid"})
    assert gap(driver.logits(TOKENS[:80], [76]), expected) < TOLERANCE
    assert gap(tiny.logits("qwen3_5", TOKENS[:80]), expected) > 500 * TOLERANCE


@torch.no_grad()
def transformers_mtp_logits(name, tokens):
    from transformers import AutoModelForCausalLM, modeling_layers

    if not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"):
        pytest.skip("this transformers cannot run an MTP layer over a prompt")
    target = AutoModelForCausalLM.from_pretrained(tiny.checkpoint(name), dtype=torch.float32)
    target.config.num_mtp_layers, target.config.mtp_layer_types = 1, ["full_attention"]
    head, ids = modeling_layers.MtpModel.from_pretrained(target), torch.tensor([tokens])
    hidden = target.model(ids[:, :-1]).last_hidden_state
    return target.lm_head(head.forward_layer(0, hidden, torch.arange(1, len(tokens))[None], None, ids[:, 1:]))[0]


@pytest.mark.parametrize("name", MTP_NAMES)
def test_the_mtp_head_matches_transformers(name):
    logits = Driver(tiny.checkpoint(name), num_speculative_tokens=1).mtp_logits(TOKENS[:150], cached=70)
    assert gap(logits, transformers_mtp_logits(name, TOKENS[:150])[70:]) < TOLERANCE


def test_fused_and_separate_mtp_experts_load_alike(tmp_path):
    from safetensors.torch import save_file

    settings = tiny.CONFIGS["qwen3_5_moe"]
    save_file(tiny.random_weights(settings), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    fused, separate = (
        Driver(folder, num_speculative_tokens=1).mtp_logits(TOKENS[:40], cached=10)
        for folder in (tmp_path, tiny.checkpoint("qwen3_5_moe"))
    )
    assert torch.equal(fused, separate)


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.NAMES)
def test_float32_on_the_gpu_matches_transformers(name):
    driver = Driver(tiny.checkpoint(name), "cuda")
    assert gap(driver.logits(TOKENS, [70, 1, 249]), tiny.logits(name, TOKENS)) < 5 * TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("name", MTP_NAMES)
def test_the_mtp_head_on_the_gpu_matches_the_cpu(name):
    cpu, gpu = (
        Driver(tiny.checkpoint(name), device, num_speculative_tokens=1).mtp_logits(TOKENS[:150], cached=70)
        for device in ("cpu", "cuda")
    )
    assert gap(gpu, cpu) < 5 * TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.WIDE_NAMES)
def test_bfloat16_on_the_gpu_is_as_close_as_transformers_own(name, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(pre_norm, "_ADDING_ROWS", 200)  # The second long chunk adds into the stream.
    expected = tiny.logits(name, TOKENS)
    rounded = AutoModelForCausalLM.from_config(tiny.blank_model(tiny.CONFIGS[name]).config, dtype=torch.bfloat16)
    rounded.load_state_dict(tiny.reference(name).state_dict())
    with torch.no_grad():
        rounding = rms(rounded.eval()(torch.tensor([TOKENS])).logits[0], expected)
    logits = Driver(tiny.checkpoint(name), "cuda").logits(TOKENS, [70, 1, 249])
    assert rms(logits, expected) < 1.5 * rounding
    assert rms(logits[-10:], expected[-10:]) < 2 * rounding, "the decoded tokens"
