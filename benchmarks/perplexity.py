"""How much FP8 weights and an FP8 KV cache change a real model's perplexity, measured through the engine.

python -m benchmarks.perplexity [--model NAME] [--text FILE] [--passages N]
"""

import argparse
import asyncio
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoTokenizer

from inferd.config import EngineConfig
from inferd.engine.client import EngineClient
from inferd.engine.messages import Request, packed

PASSAGE_TOKENS = 1024
SETTINGS: dict[str, dict[str, Any]] = {
    "unquantised": {},
    "fp8 weights": {"quantization": "fp8"},
    "fp8 KV": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


async def losses(model: str, passages: list[list[int]], settings: dict[str, Any]) -> list[float]:
    """The negative log-probability of every token but each passage's first."""
    limits: dict[str, Any] = {"max_model_len": PASSAGE_TOKENS + 1, "max_num_seqs": 1, "kv_offloading_bytes": 0}
    engine = await EngineClient.start(EngineConfig(model=model, enforce_eager=True, **limits, **settings))
    try:
        result = []
        for index, passage in enumerate(passages):
            async for output in engine.generate(
                Request(id=index, prompt=packed(passage), max_tokens=1, prompt_logprobs=0)
            ):
                if output.error:
                    raise SystemExit(output.error)
                result += [-token.chosen for token in output.prompt_logprobs or []]
        return result
    finally:
        await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the language reference that comes with Python")
    parser.add_argument("--passages", type=int, default=8, help=f"of {PASSAGE_TOKENS} tokens, spread over the text")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    stride = len(tokens) // max(1, arguments.passages)
    if stride < PASSAGE_TOKENS or arguments.passages < 1:
        parser.error(f"the text has {len(tokens)} tokens, which do not make {arguments.passages} passages")
    passages = [tokens[index * stride :][:PASSAGE_TOKENS] for index in range(arguments.passages)]

    results = {name: asyncio.run(losses(arguments.model, passages, settings)) for name, settings in SETTINGS.items()}
    print(f"{len(results['unquantised'])} tokens\n{'':12} {'perplexity':>10} {'change':>8} {'standard error':>15}")
    for name, values in results.items():
        changes = [value - base for value, base in zip(values, results["unquantised"], strict=True)]
        perplexity, change = math.exp(statistics.fmean(values)), math.expm1(statistics.fmean(changes))
        print(f"{name:12} {perplexity:10.3f} {change:+8.2%} {statistics.stdev(changes) / len(changes) ** 0.5:15.2%}")


if __name__ == "__main__":
    main()
