"""What a watcher has been told is what lookups find."""

import random

import pytest

from kvd import protocol
from kvd.core import feed
from kvd.protocol import DISK, KEY_BYTES, NOWHERE, RAM
from tests.support.daemon.core_rig import DiskRig
from tests.support.daemon.wire import KV, STATE, chain


class Watcher:
    def __init__(self, client):
        self.client, self.request, self.held, self.resets = client, protocol.Watch(), set(), 0

    def read(self):
        """Returns whether it is up to date."""
        answer = self.client.ask(self.request)
        self.request = protocol.Watch(answer.since, answer.listing)
        if answer.is_reset:
            self.held, self.resets = set(), self.resets + 1
        for change in answer.changes:
            keys = [change.keys[at : at + KEY_BYTES] for at in range(0, len(change.keys), KEY_BYTES)]
            named = {(change.group, change.tier, key) for key in keys}
            self.held = self.held | named if change.present else self.held - named
        return answer.is_current

    def tiers(self, group, keys):
        return bytes(next((tier for tier in (RAM, DISK) if (group, tier, key) in self.held), NOWHERE) for key in keys)


@pytest.mark.parametrize("kept_keys", [150, 1 << 18])
def test_a_watcher_agrees_with_lookups_though_it_reads_amid_stores_and_evictions(monkeypatch, kept_keys):
    monkeypatch.setattr(feed, "KEPT_KEYS", kept_keys)
    monkeypatch.setattr(feed, "KEYS_AT_ONCE", 20)
    rig, rng = DiskRig(pages=128), random.Random(0)
    ours, other = rig.client([KV, STATE]), rig.client([KV, STATE], "another")
    watcher, chains, seen = Watcher(rig.client([KV, STATE])), [], set()
    for step in range(150):
        chains.append(keys := chain(step, rng.randint(1, 12)))
        writer = rng.choice([ours, ours, other])
        writer.put(keys)
        writer.put(keys, [len(keys) - 1], group=1)
        rig.advance(0.01)
        if step == 100:
            rig.operator().send(protocol.Evict("space"))
        for _ in range(rng.choice([0, 0, 3]) * (step > 20)):
            watcher.read()
        if step % 30 == 29:
            for _ in range(20):
                rig.advance(0.01)
            while not watcher.read():
                pass
            for keys in chains:
                found = ours.ask(protocol.Lookup(b"".join(keys), lease=False, count=False)).tiers
                assert [watcher.tiers(group, keys) for group in range(2)] == found
                seen |= set(found[0])
    assert seen == {NOWHERE, RAM, DISK} and (watcher.resets > 1) == (kept_keys == 150)
