"""The configs that people download plan, and their real tensor names load."""

import json
import math
import re

import pytest
import torch

from inferd.config import EngineConfig
from inferd.engine.planning import describe
from inferd.errors import StartupError
from inferd.models.shard import Shard
from inferd.weights.safetensors_file import DTYPES
from tests.support import tiny
from tests.support.model_driver import source_of
from tests.support.shared import shared_file

REFUSED = {
    "community--Llama-3.1-8B-Instruct-bnb8": "'bitsandbytes' is not supported",
    "community--Qwen3.8-27B-MLX": "MLX",
}


def published(name=""):
    return shared_file(f"models/published/{name}")


def test_every_published_config_plans_or_is_refused_by_name():
    folders = sorted(path.parent for path in published().glob("*/config.json"))
    assert len(folders) >= 27
    for folder in folders:
        config = EngineConfig(model=str(folder), max_num_seqs=8)
        if folder.name in REFUSED:
            with pytest.raises(StartupError, match=REFUSED[folder.name]):
                describe(config, 1 << 40)
        else:
            assert "tokens of context" in describe(config, 1 << 40), folder


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvidia--Llama-3.1-70B-Instruct-FP8", {"self_attn": "TensorFp8", "mlp": "TensorFp8"}),
        ("Qwen--Qwen3-32B-FP8-Static-PerTensor", {"self_attn": "TensorFp8", "mlp": "TensorFp8"}),
        ("nvidia--Gemma-4-31B-IT-NVFP4", {"mlp": "ModelOptNvfp4"}),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", {"experts": "ModelOptNvfp4"}),
        ("nvidia--Qwen3.5-397B-A17B-NVFP4", {"experts": "ModelOptNvfp4"}),
        (
            "nvidia--Qwen3.6-35B-A3B-NVFP4",
            dict.fromkeys(["self_attn", "linear_attn"], "TensorFp8")
            | dict.fromkeys(["experts", "shared_expert", "lm_head"], "ModelOptNvfp4"),
        ),
    ],
)
def test_modelopt_configs_pack_the_modules_that_they_name(name, expected):
    source = source_of(published(name), "cuda", num_speculative_tokens=int("Qwen3." in name))
    found = {
        (
            re.findall(r"^mtp|lm_head|\w+_attn|shared_expert\b|experts|mlp(?=\.\w+_proj)", matrix.name)[0],
            type(form).__name__,
        )
        for form, matrices in source._plan(Shard())[0]._products
        for matrix in matrices
        if type(form).__name__ != "DenseFormat"
    }
    assert found == set(expected.items())


def test_the_real_header_of_gemma_4_e2b_loads(tmp_path, monkeypatch):
    """The file has the real names, types and shapes, and holes for its values. Nothing is read or hashed."""
    header, end = {}, 0
    for name, tensor in json.loads(published("google--gemma-4-E2B-it/tensor_manifest.json").read_text())[
        "tensors"
    ].items():
        size_bytes = math.prod(tensor["shape"]) * DTYPES[tensor["dtype"]].itemsize
        header[name] = tensor | {"data_offsets": [end, end := end + size_bytes]}
    with open(tmp_path / "model.safetensors", "wb") as file:
        text = json.dumps(header).encode()
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    (tmp_path / "config.json").write_bytes(published("google--gemma-4-E2B-it/config.json").read_bytes())
    monkeypatch.setattr("inferd.weights.staging.Staging.carry", lambda *_: None)
    monkeypatch.setattr("inferd.weights.safetensors_file.SafetensorsFile.cache", lambda *_: None)
    monkeypatch.setattr("inferd.weights.checkpoint.sha256", lambda *_: "")
    source = source_of(tmp_path, "cuda")
    planned = source.weight_bytes(1)
    assert source.load("meta", Shard()).tower, source.why_no_images
    assert source.weight_bytes(1) == planned


def test_the_real_names_of_a_flat_config_with_nested_tensors_load(tmp_path):
    """The index has no shapes, so the model gets tiny widths. It keeps its experts, and one period of its layers."""
    from safetensors.torch import save_file

    folder = published("community--Qwen3.5-18B-REAP-A3B-Coding")
    config, small = json.loads((folder / "config.json").read_text()), tiny.CONFIGS["qwen3_5_moe"]
    config |= {name: small[name] for name in small if name.endswith(("_size", "_heads", "_dim"))}
    config |= {"num_hidden_layers": 4, "layer_types": config["layer_types"][:4]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = {name: tensor.shape for name, tensor in tiny.reference("qwen3_5_moe").state_dict().items()}
    shapes = {re.sub(r"layers\.\d+", "layers.0", name): shape for name, shape in shapes.items()}
    experts = "model.layers.0.mlp.experts.0"
    shapes |= {
        f"{experts}.{name}_proj.weight": (48, 32) if name == "down" else (32, 48) for name in ("gate", "up", "down")
    }
    shapes["model.layers.0.mlp.gate.weight"] = (config["num_experts"], 48)
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    names = [name for name in names if "layers" not in name or re.search(r"layers\.[0-3]\.", name)]
    zeros = {name: torch.zeros(shapes[re.sub(r"\.\d+", ".0", name).replace("language_model.", "")]) for name in names}
    save_file(zeros, tmp_path / "model.safetensors")
    source = source_of(tmp_path)
    source.load("cpu", Shard())
    assert source.parameters == sum(tensor.numel() for tensor in zeros.values())
