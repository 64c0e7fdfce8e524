"""Drives an engine in this process, with a real kvd."""

import contextlib
import gc
import itertools
import mmap
import time
from dataclasses import dataclass, field

import pytest
import torch

from inferd.config import EngineConfig
from inferd.engine.engine import Engine
from inferd.engine.messages import HitEnd, Request, packed
from tests.support import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_ids = itertools.count(1)


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    cached: dict | None = None
    hit_end: HitEnd | None = None
    finish: str | None = None
    error: str | None = None


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.replies = {}

    def submit(self, prompt, max_tokens=8, **settings):
        request = Request(id=next(_ids), prompt=packed(prompt), max_tokens=max_tokens, **settings)
        self.replies[request.id] = Reply()
        self.engine.add(request)
        return request.id

    def follow(self, prompt, max_tokens=8, **settings):
        """Submits, and also gives the scheduler's view of the request."""
        return self.submit(prompt, max_tokens, **settings), self.engine.scheduler.admission.waiting[-1]

    def turn(self):
        for output in self.engine.collect():
            reply = self.replies[output.id]
            assert reply.finish is None
            reply.tokens += output.tokens
            reply.logprobs += output.logprobs or []
            reply.prompt_logprobs = reply.prompt_logprobs or output.prompt_logprobs
            reply.cached = output.cached if reply.cached is None else reply.cached
            reply.hit_end = reply.hit_end or output.hit_end
            reply.finish, reply.error = output.finish, output.error
        if not self.engine.launch():
            time.sleep(2e-4)

    def run_until(self, condition, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, self.engine.stats()
            self.turn()

    def drain(self):
        """Runs until idle, at which point nothing may still be held."""
        self.run_until(lambda: self.engine.is_idle)
        assert not any(self.engine.stats().units_in_use.values()), self.engine.stats()

    def generate(self, prompt, max_tokens=8, **settings):
        return self.generate_all([prompt], max_tokens, **settings)[0]

    def generate_all(self, prompts, max_tokens=8, **settings):
        ids = [self.submit(prompt, max_tokens, **settings) for prompt in prompts]
        self.drain()
        return [self.replies[request_id] for request_id in ids]

    def pool(self, name):
        cache = self.engine.scheduler.cache
        return next(pool for group, pool in zip(cache.groups, cache.pools, strict=True) if group.name == name)

    def cached(self, seq, group, block):
        """The engine's own copy of a published block or snapshot, by tensor."""
        names = [group.name for group in self.engine.worker.plan.spec.groups]
        tensors, unit = self.engine.worker.space.storage[names.index(group)], self.pool(group).find(seq.keys[block])
        assert unit, (group, block)
        return {
            name: (tensor[unit] if name == "hidden" else tensor[:, unit]).clone() for name, tensor in tensors.items()
        }

    def damage(self, kvd, seq, group, block):
        """Flips a bit of an object in kvd's shared memory, in the last head that the engine's own rank holds."""
        content = next(iter(self.cached(seq, group, block).values())).flatten()[-8:].cpu().numpy().tobytes()
        for path in kvd.iterdir():
            if path.is_file() and path.stat().st_size > 1 << 20:
                with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                    if (at := memory.find(content)) >= 0:
                        memory[at] ^= 1
                        return
        raise AssertionError("the object is not in kvd")

    def poison(self):
        """Empties the engine's own cache and fills all of its memory with NaN."""
        self.engine.reset_prefix_cache()
        for tensors in self.engine.worker.space.storage:
            for tensor in tensors.values():
                tensor.fill_(float("nan"))

    def lag(self):
        """Makes steps finish late, as on a GPU, so that the next one is scheduled without the last one's result."""
        launch = self.engine.worker.launch

        def lagging(step):
            pending = launch(step)
            is_done, looks = pending.is_done, itertools.count()
            pending.is_done = lambda: next(looks) >= 2 and is_done()
            return pending

        self.engine.worker.launch = lagging
        return self


def assert_greedy(name, prompt, reply):
    """Its tokens and their logprobs are transformers'."""
    expected = tiny.logits(name, prompt + reply.tokens).log_softmax(-1)[len(prompt) - 1 : -1].max(-1)
    assert reply.tokens == expected.indices.tolist()
    chosen = torch.tensor([entry.chosen for entry in reply.logprobs])
    torch.testing.assert_close(chosen, expected.values, atol=1e-3, rtol=0)


def config_for(model, kvd=None, **settings):
    defaults = {
        "model": str(tiny.checkpoint(model) if isinstance(model, str) else model),
        "device": "cpu",
        "dtype": "float32",
        "max_model_len": 2048,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 64 << 20,
        "kvd_dir": kvd and str(kvd),
        "kv_offloading_bytes": None if kvd else 0,
    }
    return EngineConfig(**defaults | settings)


@contextlib.contextmanager
def running(model, kvd=None, **settings):
    deaths = []
    if settings.get("device") == "cuda":
        gc.collect()  # Destroying an earlier engine's graphs in the middle of a capture would end it.
    engine = Engine(config_for(model, kvd, **settings), on_rank_death=deaths.append)
    try:
        assert not kvd or engine.worker.offload.client.wait_attached(60)
        yield Driver(engine).lag()
    finally:
        engine.close()
    assert not deaths
