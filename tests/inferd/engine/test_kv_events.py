"""An index that is built from the KV events agrees with real lookups."""

import json
import random
import subprocess
import sys
import tempfile
from collections import Counter

import msgspec
import pytest

from inferd.config import KvEvents
from inferd.engine.kv_events.ledger import MEDIA, Block, Ledger
from inferd.engine.kv_events.wire import Sockets, as_event
from inferd.engine.messages import packed
from inferd.errors import StartupError
from inferd.flags.values import NoEffect, kv_events
from inferd.models.cache_groups import BLOCK_TOKENS, AttentionGroup, StateGroup
from kvd.client import chain_keys, root_key
from tests.support.serving.router import TOPIC, Index, Router, replay
from tests.support.serving.server import Kvd, Server, wait_for
from tests.support.serving.vocabularies import VOCAB_SIZE, write_hybrid_model

GROUPS = [AttentionGroup("attention", 1, 1, 1, 8, 1.0), StateGroup("state", 1, 1, 1, 8, 8, 4)]
TIERS = {"GPU": "gpu", "CPU": "ram", "STORAGE": "disk"}


@pytest.mark.parametrize("seed", range(5))
def test_the_ledger_tells_all_that_can_be_reached_and_nothing_that_is_gone(seed):
    rng, ledger, index, tree, truth = random.Random(seed), Ledger(lead=0), Index(), {}, set()
    for _ in range(12):
        salt, tokens, parent = rng.choice(["", "salt"]), (), None
        for number in range(rng.randint(1, 6)):
            own, parent = [rng.randrange(2)] * BLOCK_TOKENS, parent or root_key(salt=salt)
            tokens, key = (*tokens, *own), chain_keys(parent, own)
            tree[key], parent = (Block(number, parent, packed(own).tobytes(), salt, 1), (salt, *tokens)), key

    def is_reachable(key):
        block = tree[key][0]
        has_pages = any((key, 0, medium) in truth for medium in range(3))
        return has_pages and key in ledger.blocks and (not block.number or is_reachable(block.parent))

    for _ in range(400):
        for key in rng.sample(sorted(tree), 4):
            place, present = (rng.randrange(2), rng.randrange(3)), rng.random() < 0.4
            ledger.move(*place, [key], present)
            (truth.add if present else truth.discard)((key, *place))
            if rng.random() < 0.7:
                ledger.name(key, tree[key][0])
            elif rng.random() < 0.1:
                ledger.unname([key])
        if rng.random() < 0.02:
            ledger.doubt_kvd(len(GROUPS))
            truth = {entry for entry in truth if MEDIA[entry[2]] == "GPU"}
        elif rng.random() < 0.02:
            ledger.start_over()
            index.apply({"type": "AllBlocksCleared"})
        elif rng.random() < 0.2:
            ledger.end_doubt()
        for news in ledger.news():
            index.apply(as_event(news, GROUPS))
        for key, (_, prefix) in tree.items():
            real = {(group, MEDIA[medium]) for other, group, medium in truth if other == key}
            told = index.places.get(prefix, set())
            assert told == real if is_reachable(key) else told <= real
    ledger.end_doubt()
    for key, group, medium in truth:
        ledger.move(group, medium, [key], False)
    ledger.news()
    assert not any(value for value in vars(ledger).values() if isinstance(value, dict | set))


def test_the_flag_is_read_as_vllm_reads_it_but_listens_on_loopback():
    assert kv_events('{"enable_kv_cache_events": "True", "publisher": "zmq"}').endpoint == "tcp://lo:5557"
    for text in ('{"topic": "a"}', '{"enable_kv_cache_events": true, "publisher": "null"}'):
        with pytest.raises(NoEffect):
            kv_events(text)
    with pytest.raises(ValueError, match="end_point"):
        kv_events('{"enable_kv_cache_events": true, "end_point": "tcp://*:1"}')
    sockets = Sockets(KvEvents(endpoint="tcp://lo:0"))
    address = sockets._live.last_endpoint.decode()
    assert address.startswith("tcp://127.0.0.1:")
    for endpoint, cause in [(address.replace("127.0.0.1", "lo"), "in use"), ("5557", "Invalid argument")]:
        with pytest.raises(StartupError, match=cause):
            Sockets(KvEvents(endpoint=endpoint))
    sockets.close()


def predicted(index, prompt, salt):
    """The cached tokens by tier, for a hybrid model whose first group has its pages and whose second its state."""

    def medium(group, blocks):
        return index.medium(group, prompt[: blocks * BLOCK_TOKENS], salt)

    pages = []
    while len(pages) < (len(prompt) - 1) // BLOCK_TOKENS and medium(0, len(pages) + 1):
        pages.append(medium(0, len(pages) + 1))
    while pages and not medium(1, len(pages)):
        pages.pop()
    if pages:
        pages[-1] = max(pages[-1], medium(1, len(pages)), key=MEDIA.index)
    return {TIERS[name]: count * BLOCK_TOKENS for name, count in Counter(pages).items()}


def test_an_index_agrees_with_lookups_after_stores_evictions_and_restarts(tmp_path):
    rng, folder = random.Random(0), write_hybrid_model(tmp_path, "qwen")
    shared = rng.choices(range(VOCAB_SIZE), k=130)
    prompts = [shared + rng.choices(range(VOCAB_SIZE), k=100) for _ in range(3)]
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as sockets,
        Kvd("--ram", "32M", "--disk", tmp_path / "disk", "--disk-size", "64M") as kvd,
        Router(endpoint := f"ipc://{sockets}/live") as router,
    ):
        events = {"enable_kv_cache_events": True, "endpoint": endpoint, "topic": TOPIC, "buffer_steps": 4}
        events["replay_endpoint"] = f"ipc://{sockets}/replay"
        flags = ["--load-format=dummy", "--skip-tokenizer-init", "--kvd", kvd.directory, "--max-model-len", 1024]
        flags += ["--always-load-hits"]
        flags += ["--kv-cache-memory-bytes", "2M", "--max-num-seqs", 2, "--kv-events-config", json.dumps(events)]

        def check(prompt, tiers, salt="", router=router):
            """The index comes to say this of the prompt, and then the server does."""
            wait_for(lambda: predicted(router.read(), prompt, salt) == tiers)
            assert server.complete(prompt, 1, cache_salt=salt).tiers == tiers

        def command(*words):
            return subprocess.check_output([sys.executable, "-m", "kvd", *words, "--dir", kvd.directory])

        def fill_the_device():
            while router.read().medium(0, prompts[0][:BLOCK_TOKENS]) == "GPU":
                server.complete(rng.choices(range(VOCAB_SIZE), k=1000), 1)

        with Server(folder, *flags) as server:
            check(prompts[0], {})
            check(prompts[0], {"gpu": 192})
            check(prompts[0], {}, "salt")
            check(prompts[0], {"gpu": 192}, "salt")
            server.complete(prompts[1], 1)
            fill_the_device()
            check(prompts[0], {"ram": 192})
            check(prompts[1], {"gpu": 128, "ram": 64})
            check(prompts[0], {"ram": 192}, "salt")
            evicted = json.loads(command("evict", "--tenant", "salt", "--json"))
            assert (evicted["engines"], evicted["other_engines"]) == (1, 0)
            check(prompts[0], {}, "salt")
            server.reset_prefix_cache()
            command("flush")
            command("evict", "--all", "--ram-only")
            check(prompts[0], {"disk": 192})
            server.reset_prefix_cache()
            wait_for(lambda: predicted(router.read(), prompts[0], "") == {"ram": 192})
            kvd.restart()
            wait_for(lambda: kvd.status().clients == 2)
            check(prompts[0], {"ram": 192})
            server.kill()
        with Server(folder, *flags) as server:
            check(prompts[0], {"ram": 192})
            check(prompts[1], {"gpu": 128, "disk": 64})
            with Router(endpoint) as late:
                check(prompts[1], {"gpu": 128, "ram": 64}, router=late)  # A state that was loaded stays in kvd alone.
            router.read()
            last = router.numbers[-1]
            assert replay(events["replay_endpoint"], last)[0] == (last, router.payloads[-1])
            # The first batches are no longer kept, so a router that asks for them is given a new beginning.
            assert last >= 4 and replay(events["replay_endpoint"], 0)[0][0] > 0
            seen = len(router.numbers)
            wait_for(lambda: router.read() and 0 in router.numbers[seen:])
            check(prompts[1], {"gpu": 128, "ram": 64})
            assert msgspec.msgpack.decode(router.payloads[router.numbers.index(0, seen)])[1:] == [
                [{"type": "AllBlocksCleared"}],
                0,
            ]
        wait_for(lambda: not router.read().places)
        assert "Traceback" not in server.log
