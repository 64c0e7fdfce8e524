"""The sampler on Qwen3.5's vocabulary, beside PyTorch's argmax and its sort, which the usual top-p begins with.

python benchmarks/kernels/sampling.py
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from inferd_kernels.sampling import RowSettings, Sampler

VOCAB_SIZE = 248_320
SEEDS = 8
SETTINGS = {
    "greedy": RowSettings(temperature=0),
    "temperature": RowSettings(temperature=0.7),
    "top-p 0.9": RowSettings(top_p=0.9),
    "top-k 20, top-p 0.95, penalty": RowSettings(top_k=20, top_p=0.95, presence_penalty=1.5),
}


def sample_us(logits: Tensor, settings: RowSettings) -> float:
    """The mean over several seeds, since a filter's work depends on the draw."""
    count = len(logits)
    sampler = Sampler(count * SEEDS, VOCAB_SIZE, "cuda")
    for row in range(count * SEEDS):
        sampler.set_row(row, replace(settings, seed=row), [], [])
    batches = torch.arange(count * SEEDS, dtype=torch.int32, device="cuda").view(SEEDS, count)
    unmasked = torch.full_like(batches[0], -1)

    def run() -> None:
        for rows in batches:
            sampler.sample(logits, rows, rows, None, batches, unmasked)

    torch.cuda.synchronize()  # the work runs on another stream
    return 1000 * do_bench_cudagraph(run, rep=3, return_mode="median") / SEEDS


def main() -> None:
    noise = torch.randn(64, VOCAB_SIZE, device="cuda")
    # A trained model puts its mass on a few tokens; random weights spread it over all, the filters' worst case.
    cases = [(spread * noise[:rows]).bfloat16() for rows in (1, 64) for spread in (5, 1)]
    print(f"{torch.cuda.get_device_name()}; us for one call")
    print(f"{'':30}" + "".join(f"{f'{rows} {kind}':>11}" for rows in (1, 64) for kind in ("peaked", "flat")))
    for name, settings in SETTINGS.items():
        print(f"{name:30}" + "".join(f"{sample_us(logits, settings):11.1f}" for logits in cases), flush=True)
    for peer in (torch.argmax, torch.sort):
        times = [1000 * do_bench_cudagraph(partial(peer, logits, -1), rep=1, return_mode="median") for logits in cases]
        print(f"{'torch.' + peer.__name__:30}" + "".join(f"{us:11.1f}" for us in times))


if __name__ == "__main__":
    main()
