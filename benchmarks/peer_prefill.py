"""The peer for prefill: transformers with flash-linear-attention (FLA), at a full-size shape with random weights.

    python -m benchmarks.peer_prefill

It needs `pip install fla-core` and a GPU of its own, with about 65 GB free for Qwen3.5-27B.
"""

import argparse
import gc
import time
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch

from benchmarks import shapes

WARM_UP_LAYERS = 4


def prefill_seconds(tokens: int = 32_768, shape: str = "Qwen3.5-27B", autotune: bool = False) -> float:
    """The time of one warm pass up to the last token's logits. The GPU's memory is free again afterwards.

    FLA's own tuning compiles for minutes, so without `autotune` each of its kernels takes a middling setting.
    """
    if find_spec("fla") is None:
        raise SystemExit("the peer needs flash-linear-attention: pip install fla-core")
    with ExitStack() as stack:
        if not autotune:
            stack.enter_context(_one_candidate())
        for layers in (WARM_UP_LAYERS, None):
            seconds = time_pass(shapes.config(shape, layers)["text_config"], tokens)
            gc.collect()
    torch.cuda.empty_cache()
    return seconds


@torch.inference_mode()
def time_pass(settings: dict[str, Any], tokens: int) -> float:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16).eval()
        prompt = torch.randint(settings["vocab_size"], (1, tokens))
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(prompt, use_cache=True, logits_to_keep=1)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _one_candidate() -> Any:
    from triton.runtime.autotuner import Autotuner

    allowed = Autotuner.prune_configs

    def distance(config: Any) -> tuple[int, ...]:
        tiles = sum(abs(size - 64) for size in config.kwargs.values())
        return abs(config.num_warps - 4), tiles, abs(config.num_stages - 3)

    return mock.patch.object(
        Autotuner, "prune_configs", lambda self, kwargs: [min(allowed(self, kwargs), key=distance)]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--autotune", action="store_true", help="let FLA tune its kernels first")
    arguments = parser.parse_args()
    elapsed_s = prefill_seconds(arguments.tokens, autotune=arguments.autotune)
    print(f"transformers + FLA, {torch.cuda.get_device_name()}: {arguments.tokens:,} tokens in {elapsed_s:.2f} s")
