"""A hybrid model's chat, through real servers, from one machine's cache to another's and across a reboot."""

import contextlib
import random

from kvd import protocol
from kvd.admin import Admin
from tests.support.daemon.valkey_servers import Cluster
from tests.support.serving.server import Kvd, Server, wait_for
from tests.support.tiny import checkpoint, greedy

MODEL = "qwen3_5"
REPLY_TOKENS = 6


class Machine:
    def __init__(self, stack, *flags):
        self.kvd = stack.enter_context(Kvd("--ram", "32M", "--remote-timeout", "20", *flags))
        self.engine = stack.enter_context(
            Server(checkpoint(MODEL), "--skip-tokenizer-init", "--kvd", self.kvd.directory, "--always-load-hits")
        )
        wait_for(lambda: (status := self.kvd.status()).clients and all(tier.healthy for tier in status.tiers))

    def forget(self):
        """Leaves the chat in the tiers below RAM alone."""
        self.engine.reset_prefix_cache()
        with Admin(self.kvd.directory) as admin:
            admin.ask(protocol.Flush(), protocol.Ok)
            admin.ask(protocol.Evict(ram_only=True), protocol.Evicted)

    def answer(self, prompt):
        """The cached tokens by tier. The reply must be that of transformers."""
        answer = self.engine.complete(prompt, REPLY_TOKENS)
        assert answer.tokens == greedy(MODEL, prompt, REPLY_TOKENS)
        return answer.tiers


def test_a_chat_moves_over_a_cluster_outlives_a_reboot_and_stays_right_when_the_cluster_fails(tmp_path):
    rng = random.Random(0)
    first = rng.choices(range(256), k=1300)
    second = [*first, *greedy(MODEL, first, REPLY_TOKENS), *rng.choices(range(256), k=200)]
    disk = "--disk", tmp_path / "disk", "--disk-size", "64M"
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(Cluster(tmp_path, password="secret")))
        with contextlib.ExitStack() as until_reboot:
            here = Machine(until_reboot, *disk, "--remote", cluster.nodes[0].url)
            assert here.answer(first) == {}
            here.forget()

        there = Machine(stack, "--remote", cluster.nodes[1].url)
        assert there.answer(second) == {"remote": 1280}
        there.forget()

        here = Machine(stack, *disk, "--remote", cluster.nodes[0].url)
        assert here.answer(second) == {"disk": 1280, "remote": 192}

        for node in cluster.nodes:
            for name in list(node.client.scan_iter()):
                node.client.setrange(name, node.client.strlen(name) // 2, b"damage")
        assert there.answer(second) == {}
        assert there.kvd.status().counters["remote_corrupt_objects"] > 0
        there.forget()
        assert there.answer(second) == {"remote": 1472}

        there.forget()
        max(cluster.nodes, key=lambda node: node.client.dbsize()).close()
        assert there.answer(second).get("remote", 0) < 1472
        wait_for(lambda: there.kvd.status().counters["remote_disconnects"] > 0)
