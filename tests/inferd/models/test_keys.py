"""What release 0.1.0 stored must still hit. Every value here was computed by that release, and must never change."""

import hashlib
import json
import math

import pytest

from tests.support import quantised, tiny
from tests.support.engines.engine import running
from tests.support.model_driver import source_of
from tests.support.shared import shared_file

LLAMA = tiny.CONFIGS["llama"]
PUBLISHED = {
    "configs/Qwen3-32B.json": "88aed598d599608b",
    "configs/Qwen3.5-0.8B.json": "482c12151ab31b04",
    "configs/Qwen3.5-27B.json": "aecafe9faab7f27a",
    "configs/Qwen3.5-122B-A10B-GPTQ-Int4.json": "fed519d2d6082a3f",
    "configs/Qwen3.5-122B-A10B-NVFP4.json": "e83030e385552ccf",
    "configs/Qwen3.6-35B-A3B-FP8.json": "3b3a7687ff66aab6",
    "configs/gemma-4-26B-A4B-it.json": "3f4857a9b2b55ce5",
    "configs/gemma-4-31B-it.json": "3bbeaa9f04957d63",
    "configs/gemma-4-E4B-it.json": "89804c6d0d854311",
    "published/Qwen--Qwen3-32B-FP8/config.json": "d8ea314319ef2f98",
    "published/Qwen--Qwen3.6-27B-FP8/config.json": "8cfa89d48c738f86",
    "published/community--Qwen3.5-18B-REAP-A3B-Coding/config.json": "43e57daf17b8608e",
    "published/meta-llama--Meta-Llama-3.1-8B/config.json": "2ba5463b0c86fa1d",
}


def identity(folder, config, **flags):
    (folder / "config.json").write_text(json.dumps(config))
    return hashlib.sha256(source_of(folder, "cuda", **flags).spec.identity.encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", "42c0c4655177835e"),
        ("qwen3", "e9714d14365d8913"),
        ("qwen3_5", "4de8379837982149"),
        ("qwen3_5_moe", "b6e73bcfc36cc969"),
        ("gemma4", "fa01a1163f72e318"),
        ("gemma4_moe", "1ebc75a69ff82ee9"),
        ("gemma4_e", "b145e031cd5cfbe5"),
    ],
)
def test_a_familys_identity(name, expected, tmp_path):
    assert identity(tmp_path, tiny.CONFIGS[name]) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (quantised.fp8_config(modules_to_not_convert=["o_proj"]), "d008885e76fdbd6a"),
        (quantised.gptq_config(dynamic={"-:.*attn.*": {}}), "1c7c27243c108275"),
        (quantised.nvfp4_config(ignore=["lm_head"]), "71e66bc71c264e57"),
        (None, "637c1baae429e1fb"),
    ],
)
def test_a_formats_identity(config, expected, tmp_path):
    assert (
        identity(tmp_path, LLAMA | {"quantization_config": config}, quantization=None if config else "fp8") == expected
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_configs_identity(name, tmp_path):
    assert identity(tmp_path, json.loads(shared_file(f"models/{name}").read_text())) == PUBLISHED[name]


def write_zeros(path, shapes):
    """The same bytes with every version of every library."""
    header, end = {}, 0
    for name, shape in sorted(shapes.items()):
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [end, end := end + 4 * math.prod(shape)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))


def test_the_root_of_all_keys(tmp_path):
    shapes = {name: tensor.shape for name, tensor in tiny.reference("llama").state_dict().items()}
    file_of = {name: "layers" if "layers" in name else "rest" for name in shapes}
    for file in ("layers", "rest"):
        write_zeros(tmp_path / file, {name: shape for name, shape in shapes.items() if file_of[name] == file})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    with running(tmp_path) as driver:
        assert driver.engine.worker.root.hex() == "e0950df6c109c9ef8cbc23348dd974be"
