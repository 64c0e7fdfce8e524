"""Memory is divided from the config alone, within the budget, or refused with the numbers."""

import re
from random import Random

import pytest

from benchmarks import shapes
from inferd.config import EngineConfig
from inferd.engine.planning import describe, make_plan
from inferd.errors import StartupError
from inferd.models.loading import open_model
from kvd.sizes import format_size
from tests.support import tiny

H100, H200 = 81_079 << 20, 143_156 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    return lambda name: str(shapes.write(name, root / name))


def plan_of(folder, name, memory, **settings):
    config = EngineConfig(model=folder(name), **settings)
    return make_plan(config, open_model(config, "cuda"), "cuda", int(memory * config.gpu_memory_utilization))


def planned_bytes(plan):
    caches = zip(plan.spec.groups, plan.units, strict=True)
    return sum(plan.fixed.values()) + sum((units + 1) * plan.layout.unit_bytes(group) for group, units in caches)


@pytest.mark.parametrize(
    ("name", "per_token", "per_snapshot"),
    [("Qwen3.5-27B", "65,536", "153,944,064"), ("Qwen3-32B", "262,144", "0"), ("Gemma-4-31B", "81,920", "838,860,800")],
)
def test_the_table_gives_the_caches_bytes(folder, name, per_token, per_snapshot):
    table = describe(EngineConfig(model=folder(name), tensor_parallel_size=8), H100)
    assert f"{per_token} bytes per token and {per_snapshot} per snapshot" in table


def test_the_longest_context_is_the_longest_that_fits(folder):
    def longest(memory):
        return plan_of(folder, "Qwen3.5-27B", memory, wants_longest_context=True).limits.max_model_len

    small = 70 << 30
    assert plan_of(folder, "Qwen3.5-27B", small).limits.max_model_len < longest(small) < longest(H200) == 262_144
    with pytest.raises(StartupError, match="does not fit"):
        plan_of(folder, "Qwen3.5-27B", small, max_model_len=longest(small) + 64)
    with pytest.raises(StartupError, match="does not fit"):
        longest(24 << 30)


def test_a_plan_for_the_cpu_has_float32_weights_and_no_gpu_in_it():
    config = EngineConfig(model=str(tiny.checkpoint("llama_wide")), device="cpu", max_num_seqs=1, max_model_len=64)
    table = describe(config, None)
    assert "CPU" in table and "GPU" not in table and "CUDA" not in table
    assert re.search(rf"weights +{format_size(4 * open_model(config, 'cpu').parameters)}", table)
    with pytest.raises(StartupError, match="--gpu-memory contradicts --device cpu"):
        describe(config, H100)


def test_fewer_sequences_run_where_their_states_do_not_fit(folder):
    settings = {"max_num_seqs": 512, "max_model_len": 2048, "max_num_batched_tokens": 2048}
    plan = plan_of(folder, "Qwen3.5-122B-A10B-GPTQ-Int4", H200, **settings)
    assert 100 < plan.limits.max_seqs < 512
    assert f"at most {plan.limits.max_seqs} sequence(s) at once: the states of 512 do not fit" in plan.table()


def test_a_context_that_was_asked_for_is_kept_or_refused(folder):
    assert plan_of(folder, "Qwen3.5-27B", H100, max_model_len=262_144).limits.max_model_len == 262_144
    assert "The context is limited to" in plan_of(folder, "Qwen3.5-27B", H100).table()
    with pytest.raises(StartupError, match=r"needs 6\d.\d GiB \(weights 50.1 GiB.*16.\d GiB\) and 54.0 GiB is usable"):
        plan_of(folder, "Qwen3.5-27B", 60 << 30, max_model_len=262_144, max_num_batched_tokens=512)
    with pytest.raises(StartupError, match="262145 is more than the model's 262144 positions"):
        plan_of(folder, "Qwen3.5-27B", H200, max_model_len=262_145)
    with pytest.raises(StartupError, match=re.escape("--kv-cache-memory-bytes gives 1.0 MiB")):
        plan_of(folder, "Qwen3.5-27B", H200, kv_cache_memory_bytes=1 << 20)


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3-32B", "Gemma-4-31B"])
def test_every_plan_keeps_the_budget_and_holds_its_longest_sequence(folder, name):
    random, drafts = Random(0), 3 * (name == "Qwen3.5-27B")
    source = open_model(EngineConfig(model=folder(name), num_speculative_tokens=drafts), "cuda")
    planned = 0
    for _ in range(150):
        config = EngineConfig(
            model="",
            max_model_len=random.choice([None, 1, 100, 8192, 40_000]),
            max_num_seqs=random.choice([1, 7, 512]),
            max_num_batched_tokens=random.choice([None, 16, 16_384]),
            num_speculative_tokens=drafts,
        )
        usable = source.weight_bytes(1) + int(2 ** random.uniform(30, 37))
        try:
            plan = make_plan(config, source, "cuda", usable)
        except StartupError:
            continue
        planned += 1
        assert 0.98 * usable < planned_bytes(plan) <= usable
        assert plan.limits.max_model_len == (config.max_model_len or plan.limits.max_model_len) > 0
        for group, units in zip(plan.spec.groups, plan.units, strict=True):
            least = {"state": plan.limits.max_seqs + 2, "window": min(group.window_blocks + 4, plan.limits.max_blocks)}
            assert units >= least.get(group.kind, plan.limits.max_blocks)
    assert planned > 60


def test_graphs_in_pieces_take_little_memory_and_no_context(folder):
    def limits(memory, **settings):
        return plan_of(folder, "Qwen3.6-35B-A3B-FP8", memory, **settings).limits

    assert limits(H200).piecewise_sizes[-1] == limits(H200).max_batched_tokens > limits(H100).piecewise_sizes[-1]
    assert not limits(H200, enforce_eager=True).piecewise_sizes
    tight = {"memory": 46 << 30, "wants_longest_context": True}
    assert limits(**tight) == limits(**tight, enforce_eager=True) and limits(**tight).max_model_len < 262_144
