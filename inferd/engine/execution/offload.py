"""One rank's side of kvd: it loads and stores its own parts of each object."""

import os
import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from inferd.engine.commands import (
    CancelLoad,
    Done,
    Load,
    Lookup,
    Prefetch,
    Release,
    Store,
    Supersede,
    TierReport,
    Touch,
    TransferCommand,
)
from inferd.engine.execution.place import Place
from inferd.engine.execution.workspace import Workspace
from inferd.models.cache_groups import heads_of_rank
from kvd.client import KEY_BYTES, Client, Columns, Group, Item, Match, Transfer

Answered = Lookup | Prefetch | Load | Store


def kvd_groups(space: Workspace, place: Place) -> list[Group]:
    groups = []
    for group, tensors in zip(space.plan.spec.groups, space.storage, strict=True):
        on_machine = [heads_of_rank(group.parts, rank, place.size) for rank in place.machine_ranks]
        own, first, stop = on_machine[place.local_rank], on_machine[0].start, on_machine[-1].stop
        views = space.plan.layout.part_views(group, tensors)
        groups.append(
            Group(
                # A machine that holds only some of the heads stores objects of a kind of their own.
                group.name if stop - first == group.parts else f"{group.name}:{first}-{stop}",
                group.kind,
                [view if view.is_cuda else view.numpy() for view in views],
                window_blocks=group.window_blocks,
                parts=stop - first,
                first_part=own.start - first,
                writes=on_machine.index(own) == place.local_rank,
            )
        )
    return groups


class Offload:
    """Only the rank that `leads` on its machine looks up, so that a hit counts once. The others load by key."""

    def __init__(
        self, client: Client, names: list[str], leads: bool, event_of_step: Callable[[int], torch.cuda.Event | None]
    ) -> None:
        self.client = client
        self.under_way = 0
        self._names = names
        self._leads = leads
        self._event_of_step = event_of_step
        self._matches: dict[int, Match | bytes] = {}
        """By lookup: its match or, on a rank that did not ask, its chain."""
        self._loads: dict[int, Transfer] = {}
        self._prefetches: dict[int, Future[int]] = {}
        self._finished: queue.SimpleQueue[tuple[Answered, Future, object]] = queue.SimpleQueue()
        self.bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        """A descriptor that is readable when `poll` has an answer."""
        weakref.finalize(self, os.close, self.bell)

    def start(self, command: TransferCommand) -> None:
        names = self._names
        match command:
            case Lookup(chain=chain) if not self._leads:
                unasked: Future[bytes] = Future()
                unasked.set_result(chain)
                self._watch(command, unasked)
            case Lookup(chain=chain, held=held):
                ranges = {names[index]: [range(*span) for span in spans] for index, spans in enumerate(held)}
                found = self.client.lookup(chain, ranges, count=command.counts, remote=command.asks_remote)
                self._watch(command, found)
            case Prefetch(keys=columns):
                wanted = dict(zip(names, columns, strict=True)) if self._leads else {}
                self._prefetches[command.id] = self.client.prefetch(wanted, command.for_s)
                self._watch(command, self._prefetches[command.id])
            case Release(lookup=lookup):
                if isinstance(match := self._matches.pop(lookup), Match):
                    match.release()
            case Load(lookup=lookup, units=units):
                event = self._event_of_step(command.after_step)
                slots = {name: pairs for name, pairs in zip(names, units, strict=True) if pairs}
                transfer = self._loads[command.id] = self._load(self._matches.pop(lookup), slots, _handle(event))
                self._watch(command, transfer.future, event)
            case CancelLoad(load=load) if load in self._loads:
                self._loads[load].cancel()
            case CancelLoad(load=load) if load in self._prefetches:
                self._prefetches[load].cancel()
            case Store(items=stored):
                event = self._event_of_step(command.after_step)
                items = [Item(names[s.group], s.block, s.key, s.parent, s.unit, s.priority) for s in stored]
                visible = self.client.store(items, _handle(event), tenant=command.tenant, urgent=command.is_urgent)
                self._watch(command, visible, event)
            case Supersede(group=group, keys=keys):
                self.client.supersede(names[group], keys)
            case Touch(group=group, keys=keys) if self._leads:
                self.client.touch({names[group]: b"".join(keys)})

    def report(self, now_s: float) -> TierReport:
        client = self.client
        missing_bytes = {id: transfer.missing_bytes for id, transfer in self._loads.items()}
        return TierReport(
            now_s, client.speeds, client.speeds_at_s, client.ram_bytes, client.object_bytes, missing_bytes
        )

    def poll(self) -> list[Done]:
        answers = []
        while not self._finished.empty():
            command, future, _ = self._finished.get()
            os.eventfd_read(self.bell)
            self.under_way -= 1
            if isinstance(command, Prefetch):
                del self._prefetches[command.id]
                answers.append(Done(command.id))
                continue
            done, result = Done(command.id), future.result()
            if isinstance(command, Lookup):
                self._matches[command.id] = result
                done.abstains = not self._leads
                if self._leads and self.client.attached:
                    done.tiers = [result.tiers[name] for name in self._names]
            elif isinstance(command, Load):
                del self._loads[command.id]
                done.failed = [(self._names.index(name), block) for name, block in result]
                if not self._leads:
                    done.failed = [(group, command.units[group][row][0]) for group, row in done.failed]
            answers.append(done)
        return answers

    def _load(self, found: Match | bytes, slots: dict[str, list[tuple[int, int]]], after: int | None) -> Transfer:
        if isinstance(found, Match):
            return self.client.load(found, slots, after)
        objects = []
        for name, pairs in slots.items():
            keys = b"".join(found[block * KEY_BYTES : (block + 1) * KEY_BYTES] for block, _ in pairs)
            objects.append(Columns(name, keys, [slot for _, slot in pairs]))
        return self.client.load_keys(objects, after)

    def _watch(self, command: Answered, future: Future[Any], kept_alive: object = None) -> None:
        def finished(_: Future[Any]) -> None:
            self._finished.put((command, future, kept_alive))
            os.eventfd_write(self.bell, 1)

        self.under_way += 1
        future.add_done_callback(finished)


def _handle(event: torch.cuda.Event | None) -> int | None:
    return None if event is None else event.cuda_event
