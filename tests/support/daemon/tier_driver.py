"""Drives a tier as the daemon's core does, with objects whose bytes follow from their names."""

import hashlib
import itertools
import threading
import time
from collections import Counter
from typing import NamedTuple

import numpy as np

from kvd.core.catalog import as_keys
from kvd.core.tier import Gauged, Lost, Progressed, Stalled
from kvd.scope import Scope
from kvd.settings import Settings
from kvd.tiers import open_tiers
from kvd.tiers.disk.objects import page_buffer
from kvd.tiers.stored import window
from shm.checksum import object_checksums
from shm.headers import PAGE_BYTES, GroupInfo, Header


def digest(*fields):
    return hashlib.blake2b(repr(fields).encode(), digest_size=16).digest()


def make_group(object_bytes, name="kv", *, kind="paged", namespace="model", parts=2, lead=None, hybrid=False):
    tag = digest(namespace, name, object_bytes)
    return GroupInfo(tag, namespace, "a model", name, kind, object_bytes, parts, lead.tag if lead else tag, hybrid)


def pool_buffers(group):
    """Room for an object, in two extents if it has the pages for it."""
    memory, cut = page_buffer(group.pages), group.pages // 3 * PAGE_BYTES
    return [memory[:cut], memory[cut:]] if cut else [memory]


def bfloat16_bytes(seed, size_bytes):
    values = np.random.default_rng(seed).standard_normal(min(size_bytes, 1_000_006) // 2, np.float32)
    return np.resize((values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8), size_bytes)


class Object(NamedTuple):
    header: Header
    buffers: list[memoryview]

    @property
    def content(self):
        return b"".join(window(self.buffers, 0, self.header.group.object_bytes))


def make_object(group, chat=0, block=0, generation=1, data=None, tenant=0):
    key, parent = ((as_keys(digest(chat, b)) ^ as_keys(group.tag)).tobytes() for b in (block, block - 1))
    if data is None:
        data = bfloat16_bytes([chat, block, generation], group.object_bytes)
    buffers = pool_buffers(group)
    checksums = object_checksums(key, generation, group.parts, [data], window(buffers, 0, group.object_bytes))
    return Object(Header(group, key, parent, generation, block, 0, checksums.tobytes(), tenant=tenant), buffers)


def make_chain(group, blocks, chat=0, generation=1):
    return [make_object(group, chat, block, generation) for block in range(blocks)]


def keys_of(objects):
    return as_keys(b"".join(item.header.key for item in objects))


class Driver:
    def __init__(self, **settings):
        self._woken = threading.Event()
        [self.tier] = open_tiers(Settings(**settings), self._woken.set)
        self._tickets = itertools.count()
        self.events, self.stalled, self.rates = {}, set(), []
        self.progress_bytes = Counter()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tier.close()

    def until(self, condition, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while True:
            self._woken.clear()
            for event in self.tier.poll(time.monotonic()):
                if isinstance(event, Gauged):
                    self.rates.append(event.bytes_per_s)
                if isinstance(event, Lost | Gauged):
                    continue
                assert event.ticket not in self.events, "a ticket has one final event"
                if isinstance(event, Stalled):
                    self.stalled.add(event.ticket)
                elif isinstance(event, Progressed):
                    self.progress_bytes[event.ticket] += event.size_bytes
                else:
                    self.events[event.ticket] = event
            if condition():
                return
            assert time.monotonic() < deadline, "the condition never held"
            self._woken.wait(0.02)

    def start(self, method, *arguments):
        ticket = next(self._tickets)
        method(ticket, *arguments)
        return ticket

    def result(self, ticket):
        if ticket not in self.events:
            self.until(lambda: ticket in self.events)
        return self.events[ticket]

    def write(self, objects):
        """The set of outcomes."""
        tickets = []
        for item in objects:
            if not self.tier.can_write():
                self.until(self.tier.can_write)
            tickets.append(self.start(self.tier.write, *item))
        return {self.result(ticket).outcome for ticket in tickets}

    def find(self, objects):
        ticket = next(self._tickets)
        present = self.tier.find(ticket, keys_of(objects))
        return (self.result(ticket).present if present is None else present).tolist()

    def read(self, objects):
        """Which objects arrived. What arrives must be exactly what was written."""
        targets = [pool_buffers(item.header.group) for item in objects]
        pairs = list(zip(objects, targets, strict=True))
        tickets = [self.start(self.tier.read, item.header.group, item.header.key, target) for item, target in pairs]
        headers = [self.result(ticket).header for ticket in tickets]
        for header, (item, target) in zip(headers, pairs, strict=True):
            assert header is None or (header == item.header and Object(header, target).content == item.content)
        return [header is not None for header in headers]

    def sync(self):
        return self.result(self.start(self.tier.sync)).ok

    def erase(self, **scope):
        return self.result(self.start(self.tier.erase, Scope(**scope)))

    def scrub(self):
        """The numbers of objects checked and found bad."""
        cursor, checked, bad = 0, 0, 0
        while cursor is not None:
            event = self.result(self.start(self.tier.scrub, cursor))
            cursor, checked, bad = event.cursor, checked + event.checked, bad + event.bad
        return checked, bad

    def counter(self, name):
        return self.tier.counters()[name]
