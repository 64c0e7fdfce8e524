"""Tiny quantised checkpoints in the published layouts, each with a dense twin that holds its dequantised weights.

The quantisers here follow the formats' descriptions and share no code with the product. The formats' own libraries
check them in tests/inferd/weights/test_format_libraries.py.
"""

import json
import re
from functools import cache, partial

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_fp8(weight, block=(128, 128), scale_dtype=torch.bfloat16):
    """Like the others, returns the stored tensors by suffix, and the matrix that they stand for."""
    values, scales, matrix = torch.empty_like(weight, dtype=torch.float8_e4m3fn), [], torch.empty_like(weight)
    for top in range(0, weight.shape[0], block[0]):
        scales.append([])
        for left in range(0, weight.shape[1], block[1]):
            at = slice(top, top + block[0]), slice(left, left + block[1])
            scale = (weight[at].abs().max() / 448).to(scale_dtype).float()
            values[at] = (weight[at] / scale).clamp(-448, 448)
            matrix[at] = values[at].float() * scale
            scales[-1].append(scale)
    return {"weight": values, "weight_scale_inv": torch.tensor(scales).to(scale_dtype)}, matrix


def to_scaled_fp8(weight, per_output=False):
    block = (1 if per_output else weight.shape[0], weight.shape[1])
    stored, matrix = to_fp8(weight, block)
    scale = stored["weight_scale_inv"] if per_output else stored["weight_scale_inv"].float().reshape(())
    return {"weight": stored["weight"], "weight_scale": scale, "input_scale": torch.tensor(0.1)}, matrix


def round_to_integers(weight, group, symmetric=True, bits=4):
    """Codes [outputs, inputs], scales and zero points [outputs, groups], and the matrix that they stand for."""
    parts, group_of, top = weight.split(group, 1), torch.arange(weight.shape[1]) // group, 2**bits - 1
    low, high = (torch.stack([getattr(part, end)(1) for part in parts], 1) for end in ("amin", "amax"))
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top).long()
    codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, top).long()
    return codes, scales, zeros, (codes - zeros[:, group_of]) * scales[:, group_of].float()


def in_words(numbers, bits=4, order=None):
    """A row's numbers as int32 words, each filled from its low bits up with its numbers in this order."""
    count = 32 // bits
    numbers = torch.nn.functional.pad(numbers, (0, -numbers.shape[1] % count))
    return sum(numbers[:, source::count] << bits * place for place, source in enumerate(order or range(count))).int()


def contiguous(**tensors):
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def to_gptq(weight, group=16, stored_zero=8, symmetric=True, bits=4):
    codes, scales, zeros, matrix = round_to_integers(weight, group, symmetric, bits)
    words, order = in_words(zeros.T + stored_zero - 8, bits), torch.arange(weight.shape[1]).int() // group
    return contiguous(qweight=in_words(codes, bits).T, scales=scales.T, qzeros=words, g_idx=order), matrix


def to_auto_round(weight, group=16, bits=4):
    stored, matrix = to_gptq(weight, group, stored_zero=7, bits=bits)
    return {name: tensor for name, tensor in stored.items() if name != "g_idx"}, matrix


def to_awq(weight, group=16):
    codes, scales, zeros, matrix = round_to_integers(weight, group, symmetric=False)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return contiguous(qweight=in_words(codes.T, 4, order), scales=scales.T, qzeros=in_words(zeros.T, 4, order)), matrix


def to_w4a16(weight, group=16, symmetric=True, bits=4):
    codes, scales, zeros, matrix = round_to_integers(weight, group, symmetric, bits)
    stored = contiguous(
        weight_packed=in_words(codes, bits), weight_scale=scales, weight_shape=torch.tensor(weight.shape)
    )
    return stored | ({} if symmetric else contiguous(weight_zero_point=in_words(zeros.T).T)), matrix


def to_nvfp4(weight):
    divisor = 448 * 6 / weight.abs().max()
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 * divisor).to(torch.float8_e4m3fn)
    steps = scales.float().repeat_interleave(16, 1) / divisor
    magnitudes = ((weight / steps).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (magnitudes + 8 * (weight < 0)).to(torch.uint8)
    stored = {
        "weight_packed": codes[:, ::2] + 16 * codes[:, 1::2],
        "weight_scale": scales,
        "weight_global_scale": divisor.reshape(1),
        "input_global_scale": torch.tensor([37.0]),
    }
    return stored, E2M1[magnitudes] * weight.sign() * steps


def to_modelopt_nvfp4(weight):
    stored, matrix = to_nvfp4(weight)
    factor = 1 / stored["weight_global_scale"].reshape(())
    scales = {"weight_scale": stored["weight_scale"], "weight_scale_2": factor, "input_scale": torch.tensor(0.1)}
    return {"weight": stored["weight_packed"]} | scales, matrix


def fp8_config(block=(128, 128), **changes):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block} | changes


def gptq_config(group=16, **changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False} | changes


def awq_config(group=16, **changes):
    return {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"} | changes


def auto_round_config(group=16, **changes):
    return (
        gptq_config(group, quant_method="auto-round", packing_format="auto_round:auto_gptq", data_type="int") | changes
    )


def modelopt_config(algorithm, **changes):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | changes


def compressed_config(packing, weights, **changes):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups} | changes


def nvfp4_config(weights=None, **changes):
    weights = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"} | (weights or {})
    return compressed_config("nvfp4-pack-quantized", weights, **changes)


def w4a16_config(group=16, symmetric=True, bits=4, **changes):
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group, "symmetric": symmetric}
    return compressed_config("pack-quantized", weights, **changes)


def scaled_fp8_config(strategy, **changes):
    return compressed_config("float-quantized", {"num_bits": 8, "type": "float", "strategy": strategy}, **changes)


_PROJECTIONS = r".*\.((q|k|v|o|gate|up|down|out)_proj|in_proj_(qkv|z))$"
_MLPS = r".*\.(gate|up|down)_proj$"
_ONLY_EXPERTS = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}}
_LAYERS = "model.language_model.layers"
_MODELOPT_LAYERS = {"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}} | {
    f"{_LAYERS}.{layer}.{module}": {"quant_algo": "W4A16_NVFP4" if module.startswith("mlp") else "FP8"}
    for layer in range(4)
    for module in (
        *("mlp.experts", "mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"),
        *(f"self_attn.{letter}_proj" for letter in "qkvo" if layer % 2),
        *(f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj") if not layer % 2),
    )
}
_MIXED_GROUPS = {
    "mlps": w4a16_config()["config_groups"]["group_0"] | {"targets": [f"re:{_MLPS}"], "format": "pack-quantized"},
    "others": scaled_fp8_config("channel")["config_groups"]["group_0"] | {"format": "float-quantized"},
}
# name: (the tiny model, its quantization_config, the quantiser of the modules that each pattern is the first to match)
_RECIPES = {
    "qwen3_5_moe_fp8": ("qwen3_5_moe", fp8_config((32, 32)), {_PROJECTIONS: partial(to_fp8, block=(32, 32))}),
    "qwen3_5_moe_gptq": ("qwen3_5_moe", gptq_config(dynamic=_ONLY_EXPERTS), {r"model.*\.experts\.": to_gptq}),
    "qwen3_5_moe_nvfp4": (
        "qwen3_5_moe",
        nvfp4_config(ignore=["lm_head", "re:.*linear_attn"]),
        {f"(?!.*linear_attn){_PROJECTIONS}": to_nvfp4},
    ),
    "llama_gptq": ("llama", gptq_config(32), {_PROJECTIONS: partial(to_gptq, group=32, stored_zero=7)}),
    "gemma4_moe_fp8_at_load": ("gemma4_moe", None, {_PROJECTIONS: partial(to_fp8, scale_dtype=torch.float32)}),
    # Every linear layer, the gates and the head too, as llm-compressor packs them unless told otherwise.
    "qwen3_5_moe_nvfp4_gates": (
        "qwen3_5_moe",
        nvfp4_config(),
        {rf"(?!mtp)({_PROJECTIONS}|.*(in_proj_[ab]|shared_expert_gate|lm_head)$)": to_nvfp4},
    ),
    "qwen3_5_moe_w4a16_asymmetric": (
        "qwen3_5_moe",
        w4a16_config(symmetric=False),
        {rf"{_PROJECTIONS}|.*in_proj_[ab]$": partial(to_w4a16, symmetric=False)},
    ),
    "gemma4_moe_w4a16_and_fp8": (
        "gemma4_moe",
        w4a16_config(format="mixed-precision", config_groups=_MIXED_GROUPS),
        {_MLPS: to_w4a16, _PROJECTIONS: partial(to_scaled_fp8, per_output=True)},
    ),
    "qwen3_moe_awq": ("qwen3_moe", awq_config(modules_to_not_convert=["mlp.gate"]), {_PROJECTIONS: to_awq}),
    "qwen3_5_auto_round": (
        "qwen3_5",
        auto_round_config(
            block_name_to_quantize=_LAYERS, extra_config={".*down_proj.*": {"group_size": 32, "bits": 8}}
        ),
        {"model.*down_proj$": partial(to_auto_round, group=32, bits=8), f"model{_PROJECTIONS}": to_auto_round},
    ),
    "qwen3_5_moe_modelopt": (
        "qwen3_5_moe",
        modelopt_config("MIXED_PRECISION", quantized_layers=_MODELOPT_LAYERS, ignore=["mtp*"]),
        {f"model{_MLPS}|lm_head": to_modelopt_nvfp4, f"model{_PROJECTIONS}": to_scaled_fp8},
    ),
}
NAMES = list(_RECIPES)


def checkpoint(name):
    """Serve it with `flags(name)`."""
    return _made(name) / "quantised"


def flags(name):
    """What `EngineConfig` needs beside the folder."""
    return {} if _RECIPES[name][1] else {"quantization": "fp8"}


def twin(name):
    """An ordinary checkpoint with the dequantised weights."""
    return _made(name) / "twin"


@cache
def reference(name):
    """The twin as a transformers model."""
    return tiny.load_reference(tiny.CONFIGS[_RECIPES[name][0]], twin(name))


@torch.no_grad()
def greedy(name, prompt, n):
    tokens = torch.tensor([list(prompt)])
    output = reference(name).generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=n, do_sample=False)
    return output[0, len(prompt) :].tolist()


@cache
def _made(name):
    return tiny.made_once(name, __file__, partial(_write, *_RECIPES[name]))


def _matrices(name, tensor):
    """The modules that a stored tensor holds, each with a view of its matrix."""
    module, _, leaf = name.rpartition(".")
    if not module.endswith(".experts"):
        return {module: tensor} if leaf == "weight" else {}
    projections = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    return {
        f"{module}.{expert}.{projection}": matrix
        for expert, fused in enumerate(tensor)
        for projection, matrix in zip(projections, fused.chunk(len(projections)), strict=True)
    }


def _write(base, quantization_config, quantisers, folder):
    config = json.loads((tiny.checkpoint(base) / "config.json").read_text())
    original = load_file(tiny.checkpoint(base) / "model.safetensors")
    dense, packed = {name: tensor.clone() for name, tensor in original.items()}, dict(original)
    for name, tensor in dense.items():
        for module, matrix in _matrices(name, tensor).items():
            if quantise := next((one for pattern, one in quantisers.items() if re.match(pattern, module)), None):
                stored, matrix[:] = quantise(matrix)
                packed.pop(name, None)
                packed |= {f"{module}.{suffix}": one for suffix, one in stored.items()}
    quantised = (
        (config | {"quantization_config": quantization_config}, packed) if quantization_config else (config, original)
    )
    for part, (settings, tensors) in {"twin": (config, dense), "quantised": quantised}.items():
        (folder / part).mkdir()
        (folder / part / "config.json").write_text(json.dumps(settings))
        save_file(tensors, folder / part / "model.safetensors", {"format": "pt"})
