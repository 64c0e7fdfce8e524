"""Images get the size and the values that transformers gives them, from the same settings."""

import json
import random

import numpy as np
import pytest
from PIL import Image

from inferd.config import EngineConfig
from inferd.errors import StartupError
from inferd.images.decoding import resized_rgb
from inferd.images.processing import QwenProcessing, largest_image_tokens, read_processing
from tests.support.serving.pictures import reference_processor, saved
from tests.support.shared import shared_file


def model(folder, family, **files):
    model_type = {"qwen": "qwen3_5_moe", "gemma": "gemma4"}.get(family, family)
    for name, fields in ({"config": {"model_type": model_type, "vision_config": {"patch_size": 16}}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder


def read(folder, **kwargs):
    return read_processing(folder, EngineConfig(model="m", mm_processor_kwargs=kwargs))


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [
        ("qwen", {}),
        ("qwen", {"min_pixels": 4096, "max_pixels": 30000, "resample": 2, "image_mean": [0.1, 0.2, 0.3]}),
        ("gemma", {}),
        ("gemma", {"max_soft_tokens": 70, "do_normalize": True, "image_std": [1, 2, 4]}),
    ],
)
def test_the_tower_gets_the_values_that_transformers_gives_it(tmp_path, family, kwargs):
    processing, reference = read(model(tmp_path, family), **kwargs), reference_processor(family, "", **kwargs)
    scale, shift = processing.scale_and_shift()
    for shape in [(200, 333), (7, 900), (1, 1), (320, 256)]:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        height, width = processing.resized(*shape)
        rgb = np.frombuffer(resized_rgb(saved(image), "", height, width, processing), np.uint8)
        values = rgb.reshape(height, width, 3) * scale + shift
        wanted = np.asarray(reference.image_processor(image)["pixel_values"])
        if family == "qwen":
            patches = values.reshape(height // 32, 2, 16, width // 32, 2, 16, 3).transpose(0, 3, 1, 4, 6, 2, 5)
            wanted = wanted.reshape(-1, 3, 2, 256)[:, :, 0].reshape(-1, 768)
        else:
            patches = values.reshape(height // 16, 16, width // 16, 16, 3).transpose(0, 2, 1, 3, 4)
            assert not wanted[0, height * width // 256 :].any()
            wanted = wanted[0, : height * width // 256]
        np.testing.assert_allclose(patches.reshape(-1, 768), wanted, atol=1e-6)


def test_no_image_has_more_tokens_than_the_engine_is_told():
    rng = random.Random(0)
    for _ in range(3000):
        fewest, most = (int(2 ** rng.uniform(0, 24)) for _ in range(2))
        bounds = {"min_pixels": fewest, "max_pixels": rng.choice([fewest, most])}
        processing = QwenProcessing(token_ids=(0, 1, 2), patch_pixels=16, merge=2, **bounds)
        height = int(2 ** rng.uniform(0, 12))
        height, width = processing.resized(height, height * rng.choice([1, 2, 199, 200, rng.randint(1, 200)]))
        assert height * width // 1024 <= processing.max_tokens, bounds


def test_later_settings_replace_earlier_ones(tmp_path):
    model(tmp_path, "qwen", preprocessor_config={"size": {"shortest_edge": 1, "longest_edge": 2}, "max_pixels": 3})
    assert (read(tmp_path).min_pixels, read(tmp_path).max_pixels) == (1, 3)
    model(tmp_path, "qwen", processor_config={"processor_class": "Qwen3VLProcessor"})
    assert read(tmp_path).max_pixels == 3
    model(tmp_path, "qwen", processor_config={"image_processor": {"max_pixels": 4, "min_pixels": None}})
    assert (read(tmp_path).min_pixels, read(tmp_path).max_pixels) == (65536, 4)
    assert read(tmp_path, size={"longest_edge": 5}, max_soft_tokens=70).max_pixels == 5
    assert read(tmp_path, max_pixels=6, images_kwargs={"max_pixels": 7}).max_pixels == 7


def test_the_engine_makes_room_for_what_the_checkpoint_the_flags_and_requests_may_ask(tmp_path):
    def largest(**fields):
        return largest_image_tokens(tmp_path, EngineConfig(model="m", **fields))

    model(tmp_path, "gemma", processor_config={"image_processor": {"max_soft_tokens": 560, "size": {"height": 224}}})
    assert (largest(), largest(mm_processor_kwargs={"max_soft_tokens": 70})) == (560, 70)
    assert (largest(trust_request_mm_kwargs=True), largest(language_model_only=True)) == (1120, None)
    model(tmp_path, "llama")
    assert largest() is None


@pytest.mark.parametrize(
    ("name", "ids", "side", "tokens"),
    [
        ("configs/Qwen3.5-27B.json", (248053, 248056, 248054), 32, 16384),
        ("configs/gemma-4-31B-it.json", (255999, 258880, 258882), 48, 280),
        ("published/google--gemma-4-12B-it/config.json", (255999, 258880, 258882), 48, 280),
    ],
)
def test_published_configs_alone_are_enough(tmp_path, name, ids, side, tokens):
    processing = read(model(tmp_path, "", config=json.loads(shared_file(f"models/{name}").read_text())))
    assert (processing.token_ids, processing.token_side_pixels, processing.max_tokens) == (ids, side, tokens)


@pytest.mark.parametrize("bad", [{"image_std": [1, 0, 1]}, {"image_mean": [1, 2]}, {"max_soft_tokens": 5}])
def test_a_bad_setting_names_its_file_and_field(tmp_path, bad):
    with pytest.raises(StartupError, match=rf"preprocessor_config.json is not valid.*{next(iter(bad))}.*--language"):
        read(model(tmp_path, "gemma", preprocessor_config=bad))
