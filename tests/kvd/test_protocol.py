"""The protocol's parser and checks, fuzzed: whatever arrives gets one reply and leaves the daemon sound."""

import random
import re
import typing

import msgspec
import pytest

from kvd import protocol
from kvd.core.admin import COUNTERS
from kvd.core.forgetting import erasures
from kvd.protocol import Envelope, GroupSpec, ProtocolError
from tests.support.daemon.core_rig import Rig
from tests.support.daemon.wire import KV, ROOT, STATE, chain, reserve_request

KEYS = chain("chat", 3)
CHAIN = b"".join(KEYS)
REQUESTS = [
    protocol.Hello("space", [KV, STATE], 1),
    protocol.Lookup(CHAIN, [[(0, 1)], []]),
    protocol.Lookup(chains=[CHAIN, 0], loose=[b"", KEYS[0]], lease=False),
    protocol.Touch(1, CHAIN, 1.5),
    protocol.Watch(0, 1),
    protocol.Fetch(0, CHAIN),
    reserve_request(0, KEYS, [0, 1, 2]),
    reserve_request(1, KEYS, [2]),
    protocol.Commit(0, 0, bytes(48)),
    protocol.Release([1, 2]),
    protocol.Invalid(0, CHAIN, bytes(24)),
    protocol.Supersede(1, CHAIN),
    protocol.Evict("space"),
    protocol.EvictTenant(7),
    protocol.SetTenantQuota(7, 1 << 16),
    protocol.ListTenants(),
    protocol.Forgotten(1),
    protocol.Pin("space"),
    protocol.SetQuota("space", 1 << 20),
    protocol.Verify(),
    protocol.Flush(),
]
ODD_VALUES = [None, True, -1, 0, 1, 2, 8, 255, 1 << 30, 2**63 - 1, 2**64 - 1, 1.5, "", "window", "\0\x1b", [], [[]], {}]
ODD_VALUES += [b"", b"\xff" * 3, b"\xff" * 12, b"\x7f" * 12, bytes(16), bytes(48), KEYS[0] * 3]


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[place] = mutated(value[place], rng)
        return value
    alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]
    return rng.choice(alike if alike and rng.random() < 0.8 else ODD_VALUES)


def test_fuzzed_requests_each_get_one_reply_and_leak_nothing(monkeypatch):
    monkeypatch.setattr(erasures, "PATIENCE_S", 0)  # for the reservations that this client leaves open
    rng, rig, served = random.Random(0), Rig(pages=64), 0
    client = rig.client([KV, STATE])
    for request in range(2, 6000):
        body = msgspec.msgpack.decode(msgspec.msgpack.encode(rng.choice(REQUESTS)))
        if body["type"] == "Commit":
            body["reservation"] = max(rig.machine.sessions[client.client].reservations, default=0)
        head = protocol.encode(Envelope(client.epoch, client.client, request), protocol.Ping())[:32]
        payload = bytearray(msgspec.msgpack.encode(mutated(body, rng) if rng.random() < 0.6 else body))
        if rng.random() < 0.2:
            payload[rng.randrange(len(payload))] = rng.randrange(256)
        try:
            envelope, message = protocol.decode_request(head + payload[: rng.choice([None] * 20 + [3, 11])])
        except ProtocolError as error:
            assert error.error.code == "malformed" and error.envelope.request == request
            continue
        rig.deliver(envelope, message)
        reply = client.wait(request)
        assert protocol.decode_reply(protocol.encode(envelope, reply)) == (envelope, reply)
        assert all(isinstance(notice, protocol.Forget) for _, notice in rig.machine.outbox)
        rig.machine.outbox.clear()
        served += not isinstance(reply, protocol.Error)
    client.die()
    rig.audit(idle=True)
    assert served > 2000 and rig.store.counters["stored_objects"] > 20


@pytest.mark.parametrize(
    "groups",
    [[KV, KV], [GroupSpec("kv", "paged", 12)], [GroupSpec("w", "window", 64)], [GroupSpec("d", "optional", 64)]],
)
def test_groups_that_make_no_sense_are_refused(groups):
    assert Rig().client().ask(protocol.Hello("space", groups, 1)).code == "malformed"


def test_deep_nesting_in_an_unknown_field_is_an_error():
    frame = protocol.encode(Envelope(0, 0, 1), protocol.Ping())[:32] + b"\x82\xa4type\xa4Ping\xa1x" + b"\x91" * 10**6
    with pytest.raises(ProtocolError):
        protocol.decode_request(frame)


def test_the_wire_and_the_keys_of_stored_objects_never_change():
    frame = protocol.encode(Envelope(1, 2, 3), protocol.Release([4]))
    envelope = b"kvd\0\1\0\0\0" + b"".join(number.to_bytes(8, "little") for number in (1, 2, 3))
    assert frame == envelope + b"\x82\xa4type\xa7Release\xa8requests\x91\x04"
    assert protocol.group_tag("space", KV).hex() == "33bb79f2545dd1d1204b6e20aa0b1977"


def test_the_specification_names_every_message_field_and_counter():
    words = set(re.findall(r"\w+", (ROOT / "docs/protocol.md").read_text()))
    messages = [*typing.get_args(protocol.Request), *typing.get_args(protocol.Reply), protocol.Objects, GroupSpec]
    names = {name for message in messages for name in (message.__name__, *message.__struct_fields__)}
    assert (names | set(COUNTERS)) - words == set()
