"""Tiny quantised checkpoints in the published layouts, each with a dense twin that holds its dequantised weights.

The quantisers here follow the formats' descriptions and share no code with the product. The formats' own libraries
check them in tests/inferd/weights/test_format_libraries.py.
"""

import functools
import json
import re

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


def to_gptq(weight, group=16, stored_zero=8):
    outputs, inputs = weight.shape
    group_of = torch.arange(inputs) // group
    scales = torch.stack([part.abs().amax(1) / 7.5 for part in weight.split(group, 1)]).half()
    codes = ((weight.T / scales[group_of]).round() + 8).clamp(0, 15).long()
    words = sum(codes[nibble::8] << 4 * nibble for nibble in range(8))
    zeros = torch.full((len(scales), outputs // 8), stored_zero * 0x11111111)
    stored = {"qweight": words.int(), "scales": scales, "qzeros": zeros.int(), "g_idx": group_of.int()}
    return {name: one.contiguous() for name, one in stored.items()}, (
        (codes - 8) * scales[group_of].float()
    ).T.contiguous()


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


def fp8_config(block=(128, 128), **changes):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block} | changes


def gptq_config(group=16, **changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False} | changes


def nvfp4_config(weights=None, **changes):
    weights = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"} | (weights or {})
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": groups} | changes


_PROJECTIONS = r".*\.((q|k|v|o|gate|up|down|out)_proj|in_proj_(qkv|z))$"
_ONLY_EXPERTS = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}}
# name: (the tiny model, its quantization_config, the quantiser, the modules that it takes)
_RECIPES = {
    "qwen3_5_moe_fp8": ("qwen3_5_moe", fp8_config((32, 32)), functools.partial(to_fp8, block=(32, 32)), _PROJECTIONS),
    "qwen3_5_moe_gptq": ("qwen3_5_moe", gptq_config(dynamic=_ONLY_EXPERTS), to_gptq, r"model.*\.experts\."),
    "qwen3_5_moe_nvfp4": (
        "qwen3_5_moe",
        nvfp4_config(ignore=["lm_head", "re:.*linear_attn"]),
        to_nvfp4,
        f"(?!.*linear_attn){_PROJECTIONS}",
    ),
    # Every linear layer, the gates and the head too, as llm-compressor packs them unless told otherwise.
    "qwen3_5_moe_nvfp4_gates": (
        "qwen3_5_moe",
        nvfp4_config(),
        to_nvfp4,
        rf"(?!mtp)({_PROJECTIONS}|.*(in_proj_[ab]|shared_expert_gate|lm_head)$)",
    ),
    "llama_gptq": ("llama", gptq_config(32), functools.partial(to_gptq, group=32, stored_zero=7), _PROJECTIONS),
    "gemma4_moe_fp8_at_load": ("gemma4_moe", None, functools.partial(to_fp8, scale_dtype=torch.float32), _PROJECTIONS),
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


@functools.cache
def reference(name):
    """The twin as a transformers model."""
    return tiny.load_reference(tiny.CONFIGS[_RECIPES[name][0]], twin(name))


@torch.no_grad()
def greedy(name, prompt, n):
    tokens = torch.tensor([list(prompt)])
    output = reference(name).generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=n, do_sample=False)
    return output[0, len(prompt) :].tolist()


@functools.cache
def _made(name):
    return tiny.made_once(name, __file__, functools.partial(_write, *_RECIPES[name]))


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


def _write(base, quantization_config, quantise, pattern, folder):
    config = json.loads((tiny.checkpoint(base) / "config.json").read_text())
    original = load_file(tiny.checkpoint(base) / "model.safetensors")
    dense, packed = {name: tensor.clone() for name, tensor in original.items()}, dict(original)
    for name, tensor in dense.items():
        for module, matrix in _matrices(name, tensor).items():
            if re.match(pattern, module):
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
