"""What the config alone says about a model's size is true."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks import shapes
from inferd.models.batch import Batch
from inferd.models.shard import Shard
from tests.support import tiny
from tests.support.model_driver import source_of
from tests.support.shared import shared_file

# Parameters of the text model and of the MTP head. None: transformers is asked.
PUBLISHED = {
    "Qwen3.5-0.8B": (752_393_024, 20_452_864),
    "Qwen3.5-27B": (26_895_998_464, 424_699_392),
    "Qwen3.5-122B-A10B": (122_111_526_912, 2_523_679_232),
    "Qwen3.5-122B-A10B-GPTQ-Int4": (122_111_526_912, 2_523_679_232),
    "Qwen3.5-122B-A10B-NVFP4": (122_111_526_912, 2_523_679_232),
    "Qwen3.6-35B-A3B-FP8": (34_660_610_688, 844_640_768),
    "Qwen3-32B": (32_762_123_264, 0),
    "gemma-4-31B-it": (30_697_345_280, 0),
    "gemma-4-26B-A4B-it": (None, 0),
    "gemma-4-E4B-it": (None, 0),
    "gemma-4-E2B-it": (None, 0),
    "google--gemma-4-12B-it": (None, 0),
    "Qwen--Qwen3-30B-A3B": (30_532_122_624, 0),
}


def published(name, folder):
    path = f"published/{name}/config.json" if "--" in name else f"configs/{name}.json"
    (folder / "config.json").write_text(shared_file(f"models/{path}").read_text())
    return folder


def held_bytes(model):
    """Of all tensors that the model can reach, but the rope's few frequencies."""
    seen, storages, pending = set(), {}, [model]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            storages[value.untyped_storage()._cdata] = value.untyped_storage().nbytes()
        elif isinstance(value, list | tuple):
            pending += value
        elif hasattr(value, "__dict__"):
            pending += [member for name, member in vars(value).items() if name != "_frequencies"]
    return sum(storages.values())


def transformers_parameters(folder):
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(folder).get_text_config())
    return model.num_parameters()


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_have_their_parameter_counts(name, tmp_path):
    folder, (text, mtp) = published(name, tmp_path), PUBLISHED[name]
    assert source_of(folder).parameters == (text or transformers_parameters(folder))
    if mtp:
        assert source_of(folder, num_speculative_tokens=3).parameters == text + mtp


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_shard(name, size, tmp_path):
    flags = {"num_speculative_tokens": int(PUBLISHED[name][1] > 0), "tensor_parallel_size": size}
    source = source_of(published(name, tmp_path), "cuda", load_format="dummy", **flags)
    model = source.load("meta", Shard(size - 1, size))
    assert held_bytes(model) == source.weight_bytes(size)
    assert 1 <= source.weight_bytes(size) * size / source.weight_bytes(1) < 1.15


@pytest.mark.parametrize("name", [name for name in shapes.SHAPES if "W4A16" not in name])
def test_the_benchmarks_shapes_are_the_published_ones(name, tmp_path):
    flags = {"num_speculative_tokens": int(name.startswith("Qwen3."))}
    theirs = source_of(published(name.replace("Gemma-4-31B", "gemma-4-31B-it"), tmp_path), "cuda", **flags)
    ours = source_of(shapes.write(name, tmp_path / "ours"), "cuda", **flags)
    assert replace(ours.spec, identity="") == replace(theirs.spec, identity="")
    # The identity ends with the quantisation's, which follows the spelling of its lists of modules.
    assert json.loads(ours.spec.identity)[:-1] == json.loads(theirs.spec.identity)[:-1]
    assert ours.weight_bytes(1) == theirs.weight_bytes(1)


@pytest.mark.parametrize("name", tiny.NAMES)
def test_weight_bytes_is_what_a_loaded_model_holds(name):
    source = source_of(tiny.checkpoint(name), dtype="bfloat16", num_speculative_tokens=int(name.startswith("qwen3_5")))
    assert held_bytes(source.load("cpu", Shard())) == source.weight_bytes(1)


class BareMixer:
    """Allocates the rotated queries, and none of the kernels' scratch, which is planned apart."""

    def write(self, layer, q, *_):
        return None if q is None else q.clone()

    def attend(self, layer, q, gate, out):
        out.copy_(q)

    def forward(self, layer, qkv, z, b, a, weights, out):
        out.copy_(z)


def peak_bytes(run):
    run()  # The libraries' own workspaces appear once, and stay.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_wide", "qwen3_5_wide", "gemma4_wide", "qwen3_5_moe", "gemma4_moe", "gemma4_e"])
def test_activation_bytes_is_a_close_bound_on_the_gpu(name):
    source = source_of(tiny.checkpoint(name), "cuda", num_speculative_tokens=int(name.startswith("qwen3_5")))
    model, length = source.load("cuda", Shard()), 4096
    tokens = torch.tensor(tiny.prompt(0, length), dtype=torch.int32, device="cuda")
    batch = Batch(tokens, {group.name: BareMixer() for group in source.spec.groups}, BareMixer())
    peak = peak_bytes(lambda: model.forward(tokens, batch))
    if model.mtp:
        hidden = model.forward(tokens, batch)
        peak = max(peak, peak_bytes(lambda: model.mtp.forward(tokens, hidden, batch)))
    assert peak <= source.activation_bytes(length, 1) < 3 * peak
