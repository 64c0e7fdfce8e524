"""A bare speaker of kvd's protocol, for tests of the daemon that leave the client library out."""

import hashlib
import itertools
import mmap
import secrets
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import zmq

from kvd import protocol
from kvd.protocol import Envelope, GroupSpec
from kvd.tenants import NO_TENANT
from shm.checksum import object_checksums
from shm.locks import FileLock

ROOT = Path(__file__).resolve().parents[3]
KV = GroupSpec("kv", "paged", 16384, parts=2)
STATE = GroupSpec("state", "state", 40000, parts=2)


def chain(name, blocks, shared=()):
    """Block keys that continue those in `shared`."""
    return [*shared, *(hashlib.md5(f"{name}/{block}".encode()).digest() for block in range(len(shared), blocks))]


def object_key(namespace, spec, key):
    return bytes(a ^ b for a, b in zip(key, protocol.group_tag(namespace, spec), strict=True))


def content(key, size_bytes):
    """The only right bytes for an object key."""
    return hashlib.shake_128(key).digest(size_bytes)


def unpack(objects):
    """(index, generation, checksums, extents) for each object."""
    indices = np.frombuffer(objects.indices, np.int32).tolist()
    generations = np.frombuffer(objects.generations, np.uint64).tolist()
    extents = iter(np.frombuffer(objects.extents, np.int64).reshape(-1, 3).tolist())
    width = len(objects.checksums) // max(len(indices), 1)
    return [
        (index, generations[at], objects.checksums[at * width : (at + 1) * width], [*itertools.islice(extents, count)])
        for at, (index, count) in enumerate(zip(indices, np.frombuffer(objects.extent_counts, np.int32), strict=True))
    ]


def reserve_request(group, keys, blocks, priority=0, tenant=NO_TENANT):
    parents = [keys[block - 1] if block else bytes(16) for block in blocks]
    chosen = b"".join(keys[block] for block in blocks)
    numbers = np.array(blocks, np.int32).tobytes()
    return protocol.Reserve(group, chosen, b"".join(parents), numbers, bytes([priority] * len(blocks)), tenant)


def read_extents(memory, extents):
    return b"".join(memory[segment][offset : offset + size] for segment, offset, size in extents)


def write_extents(memory, extents, data, start=0, stop=None):
    """Write `data[start:stop]` to its place in an object."""
    at, stop = 0, len(data) if stop is None else stop
    for segment, offset, size in extents:
        low, high = max(start, at), min(stop, at + size)
        if low < high:
            memory[segment][offset + low - at : offset + high - at] = data[low:high]
        at += size


class Speaker:
    """Subclasses give `send(body) -> id`, `wait(id) -> reply` and `memory`."""

    def __init__(self, groups, namespace, team, node):
        self.groups, self.namespace, self.node = list(groups), namespace, node
        self.client, self.team = secrets.randbits(63), team or secrets.randbits(63)
        self.epoch, self.last_request = 0, 0
        self.tenant = NO_TENANT  # the label of its stores

    def ask(self, body):
        return self.wait(self.send(body))

    def hello(self):
        welcome = self.ask(protocol.Hello(self.namespace, self.groups, self.team, "a model", self.node))
        assert isinstance(welcome, protocol.Welcome), welcome
        return welcome

    def reserve(self, keys, blocks=None, group=0, priority=0):
        """The request's id, and (block, generation, extents) for each reserved object."""
        blocks = list(range(len(keys)) if blocks is None else blocks)
        reply = self.ask(reserve_request(group, keys, blocks, priority, self.tenant))
        assert isinstance(reply, protocol.Reserved), reply
        return self.last_request, [(blocks[at], made, extents) for at, made, _, extents in unpack(reply.objects)]

    def write(self, keys, reserved, group=0, parts=None):
        """Fill these parts of reserved objects, and return their checksums."""
        spec = self.groups[group]
        parts, part_bytes = parts or range(spec.parts), spec.object_bytes // spec.parts
        sums = b""
        for block, generation, extents in reserved:
            key = object_key(self.namespace, spec, keys[block])
            data = content(key, spec.object_bytes)
            write_extents(self.memory, extents, data, parts.start * part_bytes, parts.stop * part_bytes)
            sums += object_checksums(key, generation, spec.parts, [data])[parts.start : parts.stop].tobytes()
        return sums

    def put(self, keys, blocks=None, group=0, priority=0, parts=None):
        """Returns how many objects became visible."""
        request, reserved = self.reserve(keys, blocks, group, priority)
        if not reserved:
            return 0
        sums = self.write(keys, reserved, group, parts)
        return self.ask(protocol.Commit(request, parts.start if parts else 0, sums)).visible

    def lookup(self, keys, held=(), release=True):
        found = self.ask(protocol.Lookup(b"".join(keys), list(held)))
        assert isinstance(found, protocol.Found), found
        if release:
            self.ask(protocol.Release([self.last_request]))
        return found

    def positions(self, keys, held=()):
        return np.frombuffer(self.lookup(keys, held).positions, np.int32).tolist()

    def present(self, keys, group=0):
        """The blocks that RAM has."""
        return [block for block, tier in enumerate(self.lookup(keys).tiers[group]) if tier == protocol.RAM]

    def check(self, keys, objects, group=0):
        """The indices of the leased objects that pass validation, and of those that fail. Wrong bytes must fail."""
        spec, good, bad = self.groups[group], [], []
        for index, generation, checksums, extents in unpack(objects):
            key, data = object_key(self.namespace, spec, keys[index]), read_extents(self.memory, extents)
            valid = object_checksums(key, generation, spec.parts, [data]).tobytes() == checksums
            assert not valid or data == content(key, spec.object_bytes), "wrong bytes passed validation"
            (good if valid else bad).append(index)
        return good, bad

    def get(self, keys, group=0):
        """The indices of the keys whose right bytes can be had."""
        fetched = self.ask(protocol.Fetch(group, b"".join(keys)))
        request = self.last_request
        good, bad = self.check(keys, fetched.leased, group)
        self.ask(protocol.Release([request]))
        assert not bad
        return good

    def status(self):
        return self.ask(protocol.GetStatus())


class SocketSpeaker(Speaker):
    """Raises TimeoutError if the daemon does not answer."""

    def __init__(self, directory, groups=(KV,), namespace="space", team=None, node=-1, timeout_s=120, attach=True):
        super().__init__(groups, namespace, team, node)
        self.directory, self.timeout_s = Path(directory), timeout_s
        self.socket = self.lock = None
        self.connect()
        if attach:
            self.attach()

    def connect(self):
        if self.socket:
            self.socket.close()
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.reconnect_ivl = 0, 10
        self.socket.connect(protocol.endpoint(self.directory))

    def attach(self):
        self.lock = self.lock or FileLock(protocol.client_lock_path(self.directory, self.team, self.client))
        self.memory = []
        for segment in self.hello().segments:
            with open(self.directory / segment.name, "r+b") as file:
                self.memory.append(memoryview(mmap.mmap(file.fileno(), segment.size_bytes)))

    def send(self, body):
        self.last_request += 1
        self._greeting = isinstance(body, protocol.Hello)
        self.socket.send(protocol.encode(Envelope(self.epoch, self.client, self.last_request), body))
        return self.last_request

    def receive(self):
        if not self.socket.poll(self.timeout_s * 1000):
            raise TimeoutError("kvd does not answer")
        return protocol.decode_reply(self.socket.recv())

    def wait(self, request):
        while (answer := self.receive())[0].request != request:
            pass
        if self._greeting:
            self.epoch = answer[0].epoch
        return answer[1]

    def close(self):
        self.socket.close()
        if self.lock:
            self.lock.close()


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


class DaemonProcess:
    """`kvd serve`, started and waited for. Its output goes to `log`."""

    def __init__(self, directory, *flags, ram="8M", wait=True, **popen):
        self.directory, self.log = Path(directory), Path(f"{directory}.log")
        self.command = [sys.executable, "-m", "kvd", "serve", "--dir", str(directory), *flags]
        self.command += ["--ram", str(ram)] if ram else []
        self.popen = popen
        self.start(wait)

    def start(self, wait=True):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, cwd=ROOT, stdout=log, stderr=log, **self.popen)
        if wait:
            wait_until(self._answers, 200)

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.ask(protocol.GetStatus(), timeout_s=0.5)
        except TimeoutError:
            return None

    def ask(self, body, timeout_s=60):
        speaker = SocketSpeaker(self.directory, timeout_s=timeout_s, attach=False)
        try:
            return speaker.ask(body)
        finally:
            speaker.close()

    def status(self):
        return self.ask(protocol.GetStatus())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.log.unlink(missing_ok=True)
