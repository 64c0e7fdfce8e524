"""Each quantised format loads exactly the matrix that its checkpoint stands for, however it is cut or fused."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file

from inferd.errors import StartupError
from inferd.models.builder import replicated, split_inputs, split_outputs
from inferd.models.shard import Shard
from inferd.weights.checkpoint import Checkpoint
from inferd.weights.dummy import DummyTensors
from inferd.weights.files import WeightFiles
from inferd.weights.formats import packed
from inferd.weights.formats.dense import DenseFormat
from inferd.weights.schemes import select_scheme
from inferd_kernels.matmul import linear
from tests.support.kernels.packed import relative_error
from tests.support.quantised import (
    auto_round_config,
    awq_config,
    compressed_config,
    fp8_config,
    gptq_config,
    modelopt_config,
    nvfp4_config,
    scaled_fp8_config,
    to_auto_round,
    to_awq,
    to_fp8,
    to_gptq,
    to_modelopt_nvfp4,
    to_nvfp4,
    to_scaled_fp8,
    to_w4a16,
    w4a16_config,
)
from tests.support.shared import shared_file

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def at_load(weight):
    return {"weight": weight}, to_fp8(weight, scale_dtype=torch.float32)[1]


FORMATS = {
    "fp8": ((fp8_config(), None), to_fp8),
    "fp8 at load": ((None, "fp8"), at_load),
    "gptq storing 7": ((gptq_config(128), "gptq_marlin"), functools.partial(to_gptq, group=128, stored_zero=7)),
    "gptq storing 8": ((gptq_config(32), None), functools.partial(to_gptq, group=32)),
    "nvfp4": ((nvfp4_config(), None), to_nvfp4),
    "asymmetric gptq": (
        (gptq_config(32, sym=False), None),
        functools.partial(to_gptq, group=32, stored_zero=7, symmetric=False),
    ),
    "asymmetric gptq v2": (
        (gptq_config(32, sym=False, checkpoint_format="gptq_v2"), None),
        functools.partial(to_gptq, group=32, symmetric=False),
    ),
    "w4a16": ((w4a16_config(32), "compressed-tensors"), functools.partial(to_w4a16, group=32)),
    "asymmetric w4a16": ((w4a16_config(32, False), None), functools.partial(to_w4a16, group=32, symmetric=False)),
    "w8a16": ((w4a16_config(32, bits=8), None), functools.partial(to_w4a16, group=32, bits=8)),
    "8-bit auto-round": ((auto_round_config(32, bits=8), None), functools.partial(to_auto_round, group=32, bits=8)),
    "awq": ((awq_config(128), "awq_marlin"), functools.partial(to_awq, group=128)),
    "auto-round": ((auto_round_config(128), None), functools.partial(to_auto_round, group=128)),
    "fp8 by channel": ((scaled_fp8_config("channel"), None), functools.partial(to_scaled_fp8, per_output=True)),
    "fp8 by tensor": ((scaled_fp8_config("tensor"), None), to_scaled_fp8),
    "static fp8": ((fp8_config(None, activation_scheme="static"), None), to_scaled_fp8),
    "modelopt nvfp4": ((modelopt_config("NVFP4"), "modelopt_fp4"), to_modelopt_nvfp4),
}


def write(folder, quantise, names, outputs, inputs, change=lambda stored: None):
    """Writes matrices whose scales differ from block to block and from one another. Returns what they stand for."""
    generator, stored, matrices = torch.Generator().manual_seed(0), {}, []
    for index, name in enumerate(names):
        ramp = torch.linspace(1, 4, outputs)[:, None] * torch.linspace(3, 1, inputs) * (index + 1)
        tensors, matrix = quantise(torch.randn(outputs, inputs, generator=generator) * ramp)
        change(tensors)
        stored |= {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}
        matrices.append(matrix)
    save_file(stored, folder / "model.safetensors")
    return matrices


def load(folder, selection, *matrices, device="cpu", dtype=torch.float32):
    form = select_scheme(*selection).format_of(matrices[0])
    with Checkpoint(WeightFiles([folder / "model.safetensors"]), torch.device(device), Shard()) as tensors:
        weight = form.load(tensors, matrices, dtype)
    assert weight.size_bytes == form.size_bytes(matrices, dtype)
    return weight


def assert_holds(weight, matrix):
    torch.testing.assert_close(weight.dequantise(torch.float32).cpu(), matrix, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("outputs", "inputs", "ranks"),
    [(256, 256, 1), (64, 512, 8), (512, 64, 8), (136, 176, 1), (144, 176, 4), (32, 48, 16)],
    ids=["square", "square input shards", "square output shards", "short blocks", "inside words", "inside bytes"],
)
def test_every_shard_is_its_part_of_the_matrix(name, outputs, inputs, ranks, tmp_path):
    selection, quantise = FORMATS[name]
    (matrix,) = write(tmp_path, quantise, ["w"], outputs, inputs)
    for rank in {0, ranks // 2 - 1 if ranks > 1 else 0, ranks - 1}:
        rows, columns = Shard(rank, ranks).part(outputs, "outputs"), Shard(rank, ranks).part(inputs, "inputs")
        assert_holds(load(tmp_path, selection, split_outputs("w", outputs, inputs, rows)), matrix[rows])
        assert_holds(load(tmp_path, selection, split_inputs("w", outputs, inputs, columns)), matrix[:, columns])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["fp8", "gptq storing 7", "nvfp4", "asymmetric w4a16", "awq", "w8a16", "fp8 by channel"]
)
@pytest.mark.parametrize(("inputs", "columns"), [(1024, range(256, 512)), (704, range(88, 176))], ids=["square", "odd"])
def test_a_shard_multiplies_right_on_the_gpu(name, inputs, columns, tmp_path):
    selection, quantise = FORMATS[name]
    (matrix,) = write(tmp_path, quantise, ["w"], 256, inputs)
    weight = load(tmp_path, selection, split_inputs("w", 256, inputs, columns), device="cuda", dtype=torch.bfloat16)
    for rows in (1, 40):
        x = torch.randn(rows, len(columns), dtype=torch.bfloat16)
        assert relative_error(linear(x.cuda(), weight).cpu(), x.float() @ matrix[:, columns].T) < 8e-3


@pytest.mark.parametrize("name", FORMATS)
def test_fused_stacks_keep_each_pieces_scales(name, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "_BATCH_BYTES", 20_000)
    selection, quantise = FORMATS[name]
    names = [f"{expert}.{projection}" for projection in ("gate", "up") for expert in range(3)]
    gate, up = torch.stack(write(tmp_path, quantise, names, 256, 128)).chunk(2)
    fused = (
        split_outputs("{}.gate", 256, 128, range(192, 256), range(64), experts=3),
        split_outputs("{}.up", 256, 128, range(64, 192), experts=3),
    )
    assert_holds(load(tmp_path, selection, *fused), torch.cat([gate[:, 192:], gate[:, :64], up[:, 64:192]], 1))


def test_fp8_experts_load_from_stacks_of_values_and_of_scales(tmp_path):
    stored, matrices = zip(*(to_fp8(torch.randn(256, 128) * (expert + 1)) for expert in range(3)), strict=True)
    stacks = {suffix: torch.stack([one[f"weight{suffix}"] for one in stored]) for suffix in ("", "_scale_inv")}
    save_file(
        {f"m.experts.gate_up_proj{suffix}": stack for suffix, stack in stacks.items()}, tmp_path / "model.safetensors"
    )
    fused = (split_outputs(f"m.experts.{{}}.{name}_proj", 128, 128, range(128), experts=3) for name in ("gate", "up"))
    assert_holds(load(tmp_path, (fp8_config(), None), *fused), torch.stack(matrices))


def test_gptq_with_one_group(tmp_path):
    (matrix,) = write(tmp_path, functools.partial(to_gptq, group=96), ["w"], 16, 96)
    assert_holds(load(tmp_path, (gptq_config(-1), None), split_inputs("w", 16, 96, range(48, 96))), matrix[:, 48:])


def test_a_block_of_zeros_stays_zero_at_load(tmp_path):
    write(tmp_path, lambda weight: ({"weight": weight * 0}, None), ["w"], 16, 16)
    assert_holds(load(tmp_path, (None, "fp8"), replicated("w", 16, 16)), torch.zeros(16, 16))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORMATS)
def test_dummy_weights_keep_a_products_size_and_do_not_depend_on_the_ranks(name, device):
    whole, shard = (split_inputs("{}.w", 128, 512, columns, experts=2) for columns in (range(512), range(64, 128)))
    form, tensors = select_scheme(*FORMATS[name][0]).format_of(whole), DummyTensors(torch.device(device))
    matrix = form.load(tensors, [whole], torch.float32).dequantise(torch.float32).cpu()
    assert 0.75 < matrix.std() / whole.dummy_std < 1.25
    assert_holds(form.load(tensors, [shard], torch.float32), matrix[..., 64:128])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: stored["qzeros"][-1, -1:].add_(1), "symmetric, but its zero points"),
        (lambda stored: stored.update(g_idx=stored["g_idx"].flip(0)), "act-order"),
        (lambda stored: stored.pop("scales"), "lacks the tensor w.scales"),
    ],
)
def test_gptq_tensors_that_contradict_the_config_are_refused(change, cause, tmp_path):
    write(tmp_path, to_gptq, ["w"], 16, 32, change)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, (gptq_config(), None), replicated("w", 16, 32))


@pytest.mark.parametrize(
    ("config", "flag", "cause"),
    [
        ({"quant_method": "mxfp4"}, None, "'mxfp4' is not supported"),
        ({"quant_method": "bitsandbytes"}, None, "'bitsandbytes' is not supported"),
        ({"load_in_4bit": True}, None, "quant_method None"),
        (None, "gguf", "'gguf' is not supported"),
        (None, "gptq", "not quantised"),
        (gptq_config(), "fp8", "contradicts the checkpoint"),
        (gptq_config(bits=3), None, "3-bit GPTQ"),
        (gptq_config(bits="four"), None, r"\$.bits"),
        (gptq_config(0), None, "group_size"),
        (gptq_config(desc_act=True), None, "act-order"),
        (gptq_config(checkpoint_format="marlin"), None, "marlin"),
        (gptq_config(dynamic={"+:.*down_proj": {"bits": 8}}), None, "another bits"),
        (gptq_config(dynamic={"-:(": {}}), None, "bad pattern"),
        (fp8_config(fmt="e5m2"), None, "e5m2"),
        (fp8_config(scale_fmt="ue8m0"), None, "ue8m0"),
        (nvfp4_config(format="pack-quantized"), None, "'pack-quantized'"),
        (nvfp4_config({"group_size": 32}), None, "group_size=32"),
        (nvfp4_config({"actorder": "group"}), None, "act-order"),
        (compressed_config("int-quantized", {"num_bits": 8, "type": "int"}), None, "8-bit 'int' weights"),
        (w4a16_config(symmetric=False, bits=8), None, "asymmetric 8-bit"),
        (scaled_fp8_config("group"), None, "FP8 with these scales"),
        (w4a16_config(sparsity_config={"format": "sparse-24-bitmask"}), None, "sparsity"),
        (
            w4a16_config(
                config_groups={"all": w4a16_config()["config_groups"]["group_0"] | {"targets": ["Embedding"]}}
            ),
            None,
            "quantised embedding",
        ),
        (awq_config(version="gemv"), None, "version='gemv'"),
        (awq_config(bits=3), None, "3-bit AWQ"),
        (auto_round_config(extra_config={"model.layers.0.mlp.gate": {"bits": 2}}), None, r"2-bit AutoRound.*mlp\.gate"),
        (auto_round_config(data_type="nv_fp"), None, "nv_fp"),
        (auto_round_config(act_bits=8), None, "quantised activations"),
        (auto_round_config(sym=False, packing_format=None), None, "needs a packing_format"),
        (auto_round_config(rotation_config={"block_size": 32}), None, "rotated"),
        (modelopt_config("NVFP4_AWQ"), None, "NVFP4_AWQ"),
        (modelopt_config("NVFP4", group_size=32), None, "group_size=32"),
        (modelopt_config("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), None, "MXFP8"),
        (nvfp4_config(transform_config={"config_groups": {}}), None, "transformed"),
        (nvfp4_config(config_groups={}), None, "no config_groups"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, flag, cause):
    with pytest.raises(StartupError, match=cause):
        select_scheme(config, flag)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Qwen3.6-35B-A3B-FP8", "attention gdn expert shared mtp"),
        ("Qwen3.5-122B-A10B-GPTQ-Int4", "expert"),
        ("Qwen3.5-122B-A10B-NVFP4", "attention expert shared mtp"),
    ],
)
def test_published_configs_quantise_the_right_modules(model, expected):
    config = json.loads(shared_file(f"models/configs/{model}.json").read_text())
    scheme, layer = select_scheme(config["quantization_config"], None), "model.language_model.layers"
    modules = {
        "attention": f"{layer}.3.self_attn.q_proj",
        "gdn": f"{layer}.10.linear_attn.in_proj_z",
        "expert": f"{layer}.1.mlp.experts.{{}}.gate_proj",
        "shared": f"{layer}.1.mlp.shared_expert.gate_proj",
        "mtp": "mtp.layers.0.mlp.experts.{}.up_proj",
    }
    quantised = [kind for kind, name in modules.items() if scheme.format_of(replicated(name, 8, 8)) != DenseFormat()]
    assert quantised == expected.split()


def with_each_odd_value(settings):
    """Copies of a config in which one value, at any depth, is replaced."""
    yield from (None, True, 0, -1, 3, 2**70, 0.5, "", "(", [], [1], ["("], {}, {"(": 1}, {"x": {}})
    for name, value in settings.items() if isinstance(settings, dict) else ():
        yield from (settings | {name: odd} for odd in with_each_odd_value(value))


@pytest.mark.parametrize(
    "config",
    [
        fp8_config(modules_to_not_convert=["a"], kv_cache_scheme="static"),
        gptq_config(dynamic={"+:w": {"bits": 4}}, modules_in_block_to_quantize=[["w"]]),
        awq_config(modules_to_not_convert=["a"]),
        auto_round_config(block_name_to_quantize="w", extra_config={"w.*": {"bits": 8, "group_size": 32}}),
        w4a16_config(ignore=["a"], kv_cache_scheme={"num_bits": 8, "type": "float"}),
        modelopt_config("NVFP4", group_size=16, kv_cache_scheme={"num_bits": 8, "type": "float"}),
        {
            "quant_method": "modelopt",
            "quantization": modelopt_config("MIXED_PRECISION", quantized_layers={"w": {"quant_algo": "FP8"}}),
        },
    ],
    ids=lambda config: config["quant_method"],
)
def test_no_value_in_a_quantization_config_gives_a_traceback(config):
    matrix = replicated("w", 64, 64)
    for odd in filter(lambda odd: isinstance(odd, dict), with_each_odd_value(config)):
        try:
            assert select_scheme(odd, None).format_of(matrix).size_bytes([matrix], torch.bfloat16) > 0
        except StartupError as error:
            assert "\n" not in str(error)


def test_each_scheme_has_its_own_identity():
    selections = [selection for selection, _ in FORMATS.values()]
    selections += [(None, None), (fp8_config((64, 64)), None), (fp8_config(modules_to_not_convert=["o_proj"]), None)]
    assert len({select_scheme(*selection).identity for selection in selections}) == len(selections)
    assert select_scheme(gptq_config(), "gptq_marlin").identity == select_scheme(gptq_config(), None).identity
