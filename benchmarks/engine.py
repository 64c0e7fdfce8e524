"""The engine against the card's limits, at a full-size shape with random weights.

    python -m benchmarks.engine decode prefill drafts [--shape NAME] [--profile] [--autotune]

The floor of a decode step is the bytes that it must move, over the rate of a device-to-device copy in the same run.
"""

import argparse
import contextlib
import gc
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import shapes
from inferd.config import EngineConfig
from inferd.engine.commands import Decode, Prefill
from inferd.engine.engine import POLL_S, Engine
from inferd.engine.execution.results import Pending
from inferd.engine.messages import Request, packed
from inferd.models.cache_groups import BLOCK_TOKENS

CONTEXT_TOKENS = 8192
PROMPT_TOKENS = 32_768
STEPS = 40
_ids = itertools.count()


def copy_rate() -> float:
    """Bytes read and written in a second."""
    source = torch.randint(255, (1 << 30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    times = []
    for _ in range(10):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return 2 * len(source) / statistics.median(times)


@contextlib.contextmanager
def started(shape: str, **settings: Any) -> Iterator[Engine]:
    gc.collect()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        model = str(shapes.write(shape, folder))
        start = time.perf_counter()
        engine = Engine(EngineConfig(model=model, load_format="dummy", kv_offloading_bytes=0, **settings))
    print(f"{shape} was ready after {time.perf_counter() - start:.1f} s", flush=True)
    yield engine
    engine.close()
    vars(engine).clear()  # The caller's name for it must not keep the GPU's memory.


def submit(engine: Engine, tokens: int, max_tokens: int) -> int:
    request = Request(
        id=next(_ids), prompt=packed(random.choices(range(engine.info.vocab_size), k=tokens)), max_tokens=max_tokens
    )
    engine.add(request)
    return request.id


def turn(engine: Engine) -> int:
    """Returns the number of requests that got a token."""
    outputs = engine.collect()
    assert not any(output.error for output in outputs), outputs
    if not engine.launch():
        time.sleep(POLL_S)
    return len(outputs)


@contextlib.contextmanager
def profiled(enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        yield
        torch.cuda.synchronize()
    for kernel in sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)[:24]:
        each_us = kernel.device_time_total / kernel.count
        print(f"  {kernel.device_time_total / 1e3:9.2f} ms {kernel.count:6} x {each_us:8.1f} us  {kernel.key[:90]}")


def decode_step(engine: Engine, seqs: int, profile: bool) -> tuple[float, float]:
    """The seconds from one step's end to the next one's, and the share of them in which the GPU runs no step.

    The contexts are random numbers, which cost as much to read as computed ones and save their prefill.
    """
    space, launch = engine.worker.space, engine.worker.launch
    for tensors in space.storage:
        for tensor in tensors.values():
            for piece in (piece for layer in tensor for piece in layer.split(256)):
                piece.copy_(torch.randn_like(piece, dtype=torch.bfloat16).mul_(0.1))  # torch draws none in fp8.
    spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def timed(step: Prefill | Decode) -> Pending:
        if isinstance(step, Prefill):
            hidden = torch.randn(1, space.hidden.shape[1], device="cuda").to(space.hidden)
            skipped = dict.fromkeys(["top", "fill_cache"], lambda trunk, _: hidden.repeat(len(trunk[0]), 1))
            with mock.patch.multiple(space.model, trunk=lambda tokens, _: (tokens,), **skipped):
                return launch(step)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        pending = launch(step)
        end.record()
        if len(step.rows) == seqs:
            spans.append((start, end))
        return pending

    def run(steps: int) -> None:
        spans.clear()
        while len(spans) < steps:
            assert not engine.is_idle
            turn(engine)

    with mock.patch.object(engine.worker, "launch", timed):
        ids = [submit(engine, CONTEXT_TOKENS, 4 * BLOCK_TOKENS) for _ in range(seqs)]
        run(4)
        run(STEPS + 1)
        torch.cuda.synchronize()
        total_ms = spans[0][1].elapsed_time(spans[-1][1])
        idle_ms = sum(last[1].elapsed_time(following[0]) for last, following in itertools.pairwise(spans))
        with profiled(profile):
            run(10 * profile)
        for request_id in ids:
            engine.stop(request_id, 0)
        while not engine.is_idle:
            turn(engine)
    return total_ms / STEPS / 1e3, idle_ms / total_ms


def step_bytes(engine: Engine, shape: str, seqs: int) -> float:
    """Weights once, keys and values once, and states read and written. Of experts, one sequence's share."""
    plan, config = engine.worker.plan, shapes.SHAPES[shape]
    text = config.get("text_config", config)
    weights = plan.fixed["weights"] - (
        0 if config["tie_word_embeddings"] else 2 * text["vocab_size"] * text["hidden_size"]
    )
    if experts := text.get("num_experts"):
        assert seqs == 1
        method = config.get("quantization_config", {}).get("quant_method")
        bytes_each = {None: 2, "fp8": 1, "gptq": 0.5 + 2 / 128, "compressed-tensors": 0.5 + 1 / 16}[method]
        expert = 3 * text["hidden_size"] * text["moe_intermediate_size"] * bytes_each
        weights -= text["num_hidden_layers"] * (experts - text["num_experts_per_tok"]) * expert
    units = {"state": 2, "paged": CONTEXT_TOKENS // BLOCK_TOKENS}
    return weights + seqs * sum(
        plan.layout.unit_bytes(group) * units.get(group.kind, group.window_blocks) for group in plan.spec.groups
    )


def prefill_seconds(engine: Engine, profile: bool) -> float:
    with profiled(profile):
        start = time.perf_counter()
        submit(engine, PROMPT_TOKENS, 1)
        while not turn(engine):
            pass
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["decode", "batch", "prefill", "peer", "drafts"])
    parser.add_argument("--shape", default="Qwen3.5-27B", choices=shapes.SHAPES)
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take the most time")
    parser.add_argument("--autotune", action="store_true", help="let the peer's FLA tune its kernels first")
    arguments = parser.parse_args()
    parts, shape, profile = arguments.parts, arguments.shape, arguments.profile
    rate = copy_rate()
    print(f"{torch.cuda.get_device_name()}: a copy moves {rate / 1e12:.2f} TB/s")
    roomy = {"gpu_memory_utilization": 0.98, "max_model_len": PROMPT_TOKENS + 1}

    def report_decode(engine: Engine, seqs: int) -> float:
        step_s, idle = decode_step(engine, seqs, profile)
        floor_s = step_bytes(engine, shape, seqs) / rate
        print(
            f"decode of {seqs} at {CONTEXT_TOKENS:,} tokens: {step_s * 1e3:.2f} ms a step, "
            f"{floor_s / step_s:.1%} of the floor of {floor_s * 1e3:.2f} ms; GPU idle {idle:.2%}",
            flush=True,
        )
        return step_s

    with started(shape, max_num_seqs=32 if "batch" in parts else 1, **roomy) as engine:
        if "decode" in parts or "drafts" in parts:
            plain_s = report_decode(engine, 1)
        if "batch" in parts:
            report_decode(engine, 8)
            report_decode(engine, 32)
        if "prefill" in parts or "peer" in parts:
            own_s = prefill_seconds(engine, False)
            print(f"prefill of {PROMPT_TOKENS:,} tokens: {own_s:.3f} s", flush=True)
            if profile:
                prefill_seconds(engine, True)
    if "drafts" in parts:
        with started(shape, max_num_seqs=1, num_speculative_tokens=3, **roomy) as engine:
            step_s, _ = decode_step(engine, 1, profile)
        print(f"a step with 3 drafts: {step_s * 1e3:.2f} ms, or {step_s / plain_s:.3f} plain steps", flush=True)
    if "peer" in parts:
        from benchmarks import peer_prefill

        gc.collect()
        peer_s = peer_prefill.prefill_seconds(PROMPT_TOKENS, shape, arguments.autotune)
        print(f"transformers with FLA: {peer_s:.3f} s, or {peer_s / own_s:.2f} times as long")


if __name__ == "__main__":
    main()
