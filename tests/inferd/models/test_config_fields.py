"""Every field of a config is accounted for, and `--hf-overrides` changes it as if it had been edited."""

import json

import pytest

from inferd.errors import StartupError
from inferd.models.config_file import read_config
from inferd.text.checkpoint import read_generation
from tests.support import tiny
from tests.support.model_driver import source_of
from tests.support.shared import shared_file

LINEAR = {"rope_type": "linear", "factor": 2.0}


def test_every_field_of_the_published_configs_is_known(tmp_path):
    models = shared_file("models")
    paths = [*models.glob("configs/*.json"), *models.glob("published/*/config.json")]
    assert len(paths) > 30
    for path in paths:
        if "MLX" not in path.parent.name:
            (tmp_path / "config.json").write_bytes(path.read_bytes())
            assert read_config(tmp_path, {}).unknown_fields == [], path


@pytest.mark.parametrize("name", tiny.NAMES)
def test_every_field_that_transformers_saves_is_known(name, tmp_path):
    tiny.reference(name).config.to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_config(tmp_path, {}).unknown_fields == []


def test_an_unknown_field_is_reported(caplog):
    source_of(tiny.checkpoint("qwen3_5"), hf_overrides={"rope_scalng": LINEAR, "output_gate_bias": 1})
    assert "ignores them: ['output_gate_bias', 'rope_scalng']" in caplog.text


def test_a_byte_order_mark_is_passed_over_and_utf_16_is_named(tmp_path):
    text = json.dumps(tiny.CONFIGS["llama"])
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
    assert source_of(tmp_path).spec == source_of(tiny.checkpoint("llama")).spec
    (tmp_path / "config.json").write_text(text, encoding="utf-16")
    with pytest.raises(StartupError, match="is not UTF-8"):
        source_of(tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": LINEAR},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": LINEAR},
        {"text_config": {"rope_parameters": LINEAR}},
    ],
)
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_5"])
def test_a_rope_override_in_any_spelling_wins_and_keeps_the_models_base(name, overrides, tmp_path):
    old = read_config(tiny.checkpoint(name), {"rope_theta": 5e5}).text.rope
    assert old.rope_theta == 5e5
    config = json.loads((tiny.checkpoint(name) / "config.json").read_text())
    text = config.get("text_config", config)
    text.get("rope_parameters", text)["rope_theta"] = 5e5
    (tmp_path / "config.json").write_text(json.dumps(config))
    new = read_config(tmp_path, overrides).text.rope
    assert (new.rope_type, new.factor, new.rope_theta) == ("linear", 2, 5e5)
    assert new.partial_rotary_factor == old.partial_rotary_factor


def test_an_override_may_change_one_part_of_a_rope_or_remove_it():
    def rope(name, overrides):
        return read_config(tiny.checkpoint(name), overrides).text.rope

    assert (changed := rope("llama", {"rope_scaling": {"factor": 2}})).rope_type == "llama3" and changed.factor == 2
    assert rope("llama", {"rope_scaling": None}).rope_type == "default"
    ropes = rope("gemma4", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}})
    assert (ropes["full_attention"].rope_theta, ropes["full_attention"].rope_type) == (5, "proportional")
    assert ropes["sliding_attention"] == rope("gemma4", {})["sliding_attention"]


def test_overrides_reach_the_limits_the_keys_and_the_stop_ids():
    folder = tiny.checkpoint("gemma4")
    plain, longer = source_of(folder), source_of(folder, hf_overrides={"max_position_embeddings": 1 << 20})
    assert (longer.spec.max_positions, longer.spec.identity) == (1 << 20, plain.spec.identity)
    for overrides in ({"sliding_window": 64}, {"text_config": {"tie_word_embeddings": False}}):
        assert source_of(folder, hf_overrides=overrides).spec.identity != plain.spec.identity
    assert read_generation(str(folder), {}, {"eos_token_id": [7, 9]})[1] == {7, 9}


@pytest.mark.parametrize("field", ["text_config", "rope_scaling", "rope_parameters", "hidden_size", "model_type"])
@pytest.mark.parametrize("value", [3.5, "x", [1]])
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_bad_override_is_refused(name, field, value):
    with pytest.raises(StartupError):
        source_of(tiny.checkpoint(name), hf_overrides={field: value})
