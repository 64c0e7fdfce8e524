"""Run by vLLM's Python. Hints are an argument of its engine, which `vllm serve` has no request field for.

Prints how many tokens of three prompts still hit after a flood: one plain, one retained, one retained and released.
"""

import itertools
import json
import random
import sys
import time

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

model, _, transfer, _ = sys.argv[1:]
settings = {"dtype": "float32", "block_size": 32, "max_model_len": 512, "max_num_seqs": 2, "enforce_eager": True}
settings |= {"kv_cache_memory_bytes": 8 << 20, "gpu_memory_utilization": 0.01, "skip_tokenizer_init": True}
ids = map(str, itertools.count())


def ask(seed, action=None, lease=None):
    hints = action and KvHintsEnvelope("0.1", "m", [KvHintAction("a", action, "1", {"lease_id": lease, "ttl_s": 900})])
    prompt = {"prompt_token_ids": random.Random(seed).choices(range(256), k=260)}
    engine.add_request(next(ids), prompt, SamplingParams(max_tokens=3, temperature=0), kv_hints=hints)
    while engine.has_unfinished_requests():
        outputs = engine.step()
    while engine.engine_core.engine_core.scheduler.has_requests():  # until the stores have ended
        engine.step()
        time.sleep(0.002)
    assert engine.reset_prefix_cache()
    return outputs[0].num_cached_tokens, list(outputs[0].outputs[0].token_ids)


if __name__ == "__main__":
    config = KVTransferConfig(**json.loads(transfer))
    engine = LLMEngine.from_engine_args(EngineArgs(model=model, kv_transfer_config=config, **settings))
    cold = [ask("plain"), ask("kept", "cpu.retain", "first"), ask("released", "cpu.retain", "second")]
    ask("other", "cpu.release", "second")
    for number in range(40):
        ask(number), ask(number)
    later = [ask(seed) for seed in ("plain", "kept", "released")]
    assert [tokens for _, tokens in later] == [tokens for _, tokens in cold]
    print("hits:", [cached for cached, _ in later], flush=True)
