"""Vision towers: their sizes follow from the config, and what cannot be served leaves the text model serving."""

import json
import re

import pytest
import torch

from benchmarks import shapes
from inferd.config import EngineConfig
from inferd.engine.planning import describe, make_plan
from inferd.models.loading import open_model
from inferd.models.shard import Shard
from inferd.models.vision import parts
from tests.support import seeing
from tests.support.model_driver import source_of
from tests.support.shared import shared_file

H100 = 81_079 << 20
LARGEST_GEMMA_IMAGES = {"mm_processor_kwargs": {"max_soft_tokens": 1120}}


def plan_of(folder, memory, **settings):
    config = EngineConfig(model=str(folder), **settings)
    return make_plan(config, open_model(config, "cuda"), "cuda", int(memory * config.gpu_memory_utilization))


def noise(source, rows, columns, device="cpu"):
    side = source.tower.token_side_pixels
    return torch.rand(rows * side, columns * side, 3, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_large_image_goes_in_pieces_and_fp8_leaves_the_tower_as_it_is(name, monkeypatch):
    source = source_of(seeing.checkpoint(name))
    expected = source.load("cpu", Shard()).tower(noise(source, 3, 4))
    monkeypatch.setattr(parts, "PIECE_PATCHES", 7)
    quantised = source_of(seeing.checkpoint(name), quantization="fp8").load("cpu", Shard())
    torch.testing.assert_close(quantised.tower(noise(source, 3, 4)), expected)


def test_every_published_tower_is_planned_with_transformers_parameters():
    from transformers import AutoConfig, AutoModel

    for name in ("Qwen--Qwen3.6-27B-FP8", "nvidia--Gemma-4-31B-IT-NVFP4", "google--gemma-4-12B-it"):
        folder = shared_file(f"models/published/{name}")
        config = AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            tensors = AutoModel.from_config(config).state_dict()
        parameters = sum(tensor.numel() for key, tensor in tensors.items() if "vis" in key)
        assert source_of(folder, "cuda").tower_bytes(1)[0] == 2 * parameters
    for path in folder.parent.glob("*/config.json"):
        if "vision_config" in json.loads(path.read_text()) and "MLX" not in str(path):
            assert "Images: up to" in describe(EngineConfig(model=str(path.parent), max_num_seqs=8), 1 << 40), path


def test_a_tower_that_does_not_fit_leaves_the_plan_for_text(tmp_path):
    folder = shapes.write("Qwen3.5-27B", tmp_path, tower=True)
    full = plan_of(folder, H100, max_model_len=262_144)
    assert full.units == plan_of(folder, H100, max_model_len=262_144, language_model_only=True).units
    assert "Images: none, as the vision tower does not fit beside 262,144 tokens" in full.table()
    assert re.search(r"vision tower +\d.*Images: up to 16,384 tokens", plan_of(folder, H100).table(), re.DOTALL)
    # On ever smaller cards the tower goes before it would take half of the context.
    seen = set()
    for memory_mib in range(62_500, 65_500, 500):
        plan, text = (
            plan_of(folder, memory_mib << 20, max_num_seqs=1, language_model_only=only) for only in (False, True)
        )
        assert 2 * plan.limits.max_model_len >= text.limits.max_model_len
        seen.add(bool(plan.tower))
    assert seen == {False, True}


def test_gemma_with_its_largest_images_fits_an_h100_and_a_step_holds_one(tmp_path):
    settings = LARGEST_GEMMA_IMAGES | {"quantization": "fp8", "max_model_len": 131_072, "max_num_batched_tokens": 512}
    plan = plan_of(shapes.write("Gemma-4-31B", tmp_path, tower=True), H100, **settings)
    assert plan.limits.max_image_tokens == plan.limits.max_batched_tokens == 1120
    assert "A step takes more than 512 tokens" in plan.table()


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        ({"vision_config": None}, "lacks a vision_config"),
        ({"vision_config": {"hidden_act": "relu"}}, "hidden_act"),
        ({"vision_config": {"deepstack_visual_indexes": [1]}}, "deepstack_visual_indexes"),
        ({"vision_config": {"rope_parameters": {"rope_type": "yarn"}}}, "rope"),
        ({"vision_config": {"intermediate_size": 41}}, r"linear_fc1.weight .* has shape \[40, 32\]"),
        ({"text_config": {"vocab_size": 255}}, "outside the vocabulary"),
    ],
)
def test_a_tower_that_is_not_as_expected_is_left_out_by_name(overrides, why):
    load_format = "dummy" if "text_config" in overrides else "auto"
    source = source_of(seeing.checkpoint("qwen3_5"), hf_overrides=overrides, load_format=load_format)
    assert source.load("cpu", Shard()).tower is source.tower is None
    assert re.search(why, source.why_no_images)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "grid"), [("Qwen3.5-27B", (128, 128)), ("Gemma-4-31B", (28, 40))])
def test_the_largest_image_stays_within_the_planned_memory(name, grid, tmp_path):
    folder = shapes.write(name, tmp_path, layers=6, tower=True)
    source = source_of(folder, "cuda", load_format="dummy", hf_overrides={"intermediate_size": 128})
    tower = source.load("cuda", Shard()).tower
    tower(noise(source, 1, 1, "cuda"))  # The libraries' own workspaces appear once, and stay.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    assert tower(noise(source, *grid, "cuda")).isfinite().all()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert peak <= source.tower_bytes(grid[0] * grid[1])[1] < 3 * peak
