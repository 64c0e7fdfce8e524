"""A config that cannot be served exactly is refused by name, before any weight is read."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.errors import StartupError
from inferd.text.checkpoint import read_generation
from tests.support import tiny
from tests.support.model_driver import source_of


def opened(folder, name, changes, device="cpu", **flags):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS[name] | changes))
    return source_of(folder, device, **flags)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*llama, qwen3"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"attention_bias": True}, "attention_bias=True"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True"),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope type 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "lacks factor"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 1e300}}, "stretched length"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ("gemma4_e", {"model_type": "gemma4_unified_text"}, "hidden_size_per_layer_input=16"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor"),
        ("llama", {"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_theta": "large"}, "rope_theta"),
        ("llama", {"head_dim": 15}, "15 dimensions"),
        ("llama", {"hidden_size": "48"}, "Expected `int`, got `str`.*hidden_size"),
        ("llama", {"num_hidden_layers": 10**9}, "<= 4096.*num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "8 query heads cannot share 3 KV heads"),
        ("llama", {"quantization_config": {"quant_method": "quark"}}, "quark"),
        ("llama", {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
        ("llama", {"compression_config": {"quant_method": "hqq"}}, "hqq"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"logit_scale": 0.5}, "logit_scale=0.5"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"original_max_position_embeddings": 64}, "original_max_position_embeddings=64"),
        ("llama", {"rope_scaling": {"rope_type": "default", "type": "linear"}}, "both type='linear' and rope_type"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types="),
        ("qwen3", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3_5", {"output_gate_type": "tanh"}, "output_gate_type='tanh'"),
        ("qwen3_5", {"layer_scale": True}, "layer_scale=True"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("gemma4", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("qwen3_5", {"layer_types": ["mamba"] * 4}, "layer type 'mamba'"),
        ("qwen3_5", {"num_hidden_layers": 5}, "4 layer_types for 5 layers"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_5", {"linear_num_value_heads": 6}, "6 value heads cannot share 4 key heads"),
        ("qwen3_5_moe", {"num_experts_per_tok": 7}, "7 of only 6 experts"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers=4"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 32}}}, "full_attention layers differ"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 8}}}, "sliding_window"),
        ("gemma4", {"enable_moe_block": True}, "needs num_experts"),
    ],
)
def test_the_message_names_the_cause(name, changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        opened(tmp_path, name, changes)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {}, "this llama has none"),
        ("qwen3_5", {"mtp_num_hidden_layers": 0}, "this qwen3_5 has none"),
        ("qwen3_5", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers=2"),
        ("qwen3_5", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings=True"),
    ],
)
def test_an_unusable_mtp_head_matters_only_with_drafts(name, changes, message, tmp_path):
    opened(tmp_path, name, changes)
    with pytest.raises(StartupError, match=message):
        opened(tmp_path, name, changes, num_speculative_tokens=2)


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"{}", b"\xff\xfe", b'{"\xff": 1}', b'{"a":' + b"[" * 100_000])
def test_a_file_that_is_no_config_is_refused(text, tmp_path):
    (tmp_path / "config.json").write_bytes(text)
    with pytest.raises(StartupError):
        source_of(tmp_path)


def test_a_missing_folder_or_config_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"config\.json: No such file"):
        source_of(tmp_path)
    with pytest.raises(StartupError, match="is not a folder"):
        source_of(tmp_path / "absent")


ODD_VALUES = [None, True, 0, -1, 1, 3, 2**70, 0.5, 1e300, "", "x", [], [1], ["x"], {}, {"x": 1}, {"rope_type": []}]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_no_value_of_any_field_gives_a_traceback(tmp_path_factory, data):
    name = data.draw(st.sampled_from(tiny.NAMES))
    fields = [*tiny.CONFIGS[name], "text_config", "quantization_config", "architectures"]
    changes = {data.draw(st.sampled_from(fields)): data.draw(st.sampled_from(ODD_VALUES))}
    try:
        assert opened(tmp_path_factory.getbasetemp(), name, changes, "cuda").weight_bytes(1) > 0
    except StartupError as error:
        assert "\n" not in str(error)


def test_the_identity_follows_what_changes_the_numbers(tmp_path):
    def identity(changes, **flags):
        return opened(tmp_path, "qwen3_5", changes, **flags).spec.identity

    plain = identity({})
    assert identity({}, num_speculative_tokens=3, tensor_parallel_size=2) == plain
    assert identity({"mtp_num_hidden_layers": 0, "max_position_embeddings": 99, "use_cache": False}) == plain
    different = [
        plain,
        identity({}, dtype="bfloat16"),
        identity({}, quantization="fp8"),
        identity({"rms_norm_eps": 1e-5}),
        identity({"rope_parameters": {"rope_theta": 5e5}}),
        identity({"output_gate_type": "sigmoid"}),
        identity({"tie_word_embeddings": True}),
    ]
    assert len(set(different)) == len(different)


def test_auto_dtype_is_float32_on_the_cpu_and_the_checkpoints_on_a_gpu(tmp_path):
    assert opened(tmp_path, "llama_wide", {}, "cpu").spec.dtype == torch.float32
    assert opened(tmp_path, "llama_wide", {}, "cuda").spec.dtype == torch.bfloat16
    with pytest.raises(StartupError, match="'int8' is not supported; pass --dtype"):
        opened(tmp_path, "llama", {"dtype": "int8"}, "cuda")


def test_opening_a_model_imports_nothing_slow(tmp_path):
    opened(tmp_path, "qwen3_5_moe", {})
    script = f"""
import sys
from inferd.config import EngineConfig
from inferd.models.loading import open_model
open_model(EngineConfig(model={str(tmp_path)!r}), "cuda").activation_bytes(8192, 2)
print([name for name in ("transformers", "huggingface_hub", "triton", "torch._dynamo") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_a_mistake_in_an_edited_file_is_named_with_its_file_and_place(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": "n/a"}}')
    with pytest.raises(StartupError, match=r"^hf_quant_config.json.* at `\$.group_size`"):
        opened(tmp_path, "llama", {})
    edited = tmp_path / "generation_config.json"
    edited.write_text('{\n"é": "ü",\n"top_k": 20\n"top_p": 1\n}', encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(StartupError, match=r"generation_config.json is not valid: .*expected ',' or '}' \(line 4\)$"):
        read_generation(str(tmp_path), {})
    edited.write_text('{"top_k": 20.0, "temperature": "0.5", "eos_token_id": [7.0]}')
    defaults, stop_ids = read_generation(str(tmp_path), {})
    assert (defaults.top_k, defaults.temperature) == (20, 0.5) and 7 in stop_ids
