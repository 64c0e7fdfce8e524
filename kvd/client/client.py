"""The half of the client that copies. It checks the caller's arguments and leaves the work to background threads."""

import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from kvd.client.columns import Columns, Item, as_columns
from kvd.client.copying.cpu import CpuCopier
from kvd.client.copying.job import Copier
from kvd.client.forgetting import OnForget
from kvd.client.groups import Group, Layout, all_below, count_keys
from kvd.client.index import Index
from kvd.client.match import Match
from kvd.client.transfers.loads import Loader, Transfer, Wanted
from kvd.client.transfers.stores import Batch, Storer, Storing, split
from kvd.errors import KvdError
from kvd.tenants import NO_TENANT


def make_copier(layouts: list[Layout]) -> Copier:
    if not any(layout.on_gpu for layout in layouts):
        return CpuCopier()
    if not all(layout.on_gpu for layout in layouts):
        raise ValueError("the groups of one client must all lie on one GPU, or all in host memory")
    try:
        from kvd.client.copying.cuda import CudaCopier
    except ImportError as error:
        raise KvdError(f"copying to a GPU needs CuPy: install the extra cu13, or cu12 on CUDA 12 ({error})") from None
    return CudaCopier(layouts)


class Client(Index):
    """An `Index` that also has the groups' memory, and so loads and stores. Its matches hold a lease.

    Without a daemon, lookups miss and stores are dropped. The ranks of one tensor-parallel engine share one random
    `team`. `after` is the handle of a recorded CUDA event that must pass before the slots are touched.
    """

    _leases = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        namespace: str,
        groups: Sequence[Group],
        *,
        model: str = "",
        team: str | None = None,
        on_forget: OnForget | None = None,
    ) -> None:
        self._layouts = [Layout(index, group, namespace) for index, group in enumerate(groups)]
        hello = self._introduce(directory, namespace, [layout.spec for layout in self._layouts], model, team)
        copier = make_copier(self._layouts)
        hello.node = copier.node
        self._attach(directory, hello, copier, on_forget)
        self._storer = Storer(self._attachment, copier)
        self._attachment.start()
        self._loader = Loader(self._attachment, copier, self._layouts[0])

    def wait_pinned(self, timeout_s: float) -> bool:
        """Wait until all of the pool is ready for copies at full speed. Copies work before that, more slowly."""
        deadline_s = time.monotonic() + timeout_s
        session = self._attachment.wait(timeout_s)
        return session is not None and session.pool.pinned.wait(deadline_s - time.monotonic())

    def load(self, match: Match, slots: Mapping[str, Sequence[tuple[int, int]]], after: int | None = None) -> Transfer:
        """Copy and validate the (block, slot) pairs of each group, from any tier, then release the match."""
        self._check_open()
        wanted = []
        for name, pairs in slots.items():
            layout = self._layouts[self._number(name)]
            if len(pairs):
                columns = np.fromiter(itertools.chain.from_iterable(pairs), np.int64).reshape(len(pairs), 2).T.copy()
                if not all_below(columns[0], len(match.tiers[name])):
                    raise ValueError(f"the match has {len(match.tiers[name])} blocks; {name!r} asks for others")
                wanted.append(Wanted(layout, columns[0], layout.checked_slots(columns[1], len(pairs))))
        return self._loader.load(match, wanted, after)

    def load_keys(self, objects: Sequence[Columns], after: int | None = None) -> Transfer:
        """Copy and validate objects by their keys, from any tier. This counts as no lookup."""
        wanted = []
        for layout, columns in self._with_layouts(objects):
            count = count_keys(columns.keys)
            wanted.append(Wanted(layout, np.arange(count), layout.checked_slots(columns.slots, count, may_skip=True)))
        found = self.lookup({}, loose={columns.group: columns.keys for columns in objects}, count=False)
        return self._loader.load_when_found(found, wanted, after)

    def store(
        self, items: Sequence[Item], after: int | None = None, *, tenant: int = NO_TENANT, urgent: bool = False
    ) -> Future[int]:
        """`store_columns` for single items. The future gives the number of objects that this call made visible."""
        return self.store_columns(as_columns(items), after, tenant=tenant, urgent=urgent).visible

    def store_columns(
        self, objects: Sequence[Columns], after: int | None = None, *, tenant: int = NO_TENANT, urgent: bool = False
    ) -> Storing:
        """Store those of the objects that kvd lacks, in the order of the calls. `tenant` is a `tenant_label`.

        An `urgent` store does not wait for a disk that has fallen behind, which then misses some objects.
        """
        if not 0 <= tenant < 2**64:
            raise ValueError("a tenant is a label from tenant_label")
        batches: list[Batch] = []
        for layout, columns in self._with_layouts(objects):
            if layout.group.writes:
                batches += split(layout, columns, tenant, urgent, first=not batches)
        return self._storer.store({columns.group: count_keys(columns.keys) for columns in objects}, batches, after)

    def close(self) -> None:
        """Finish the stores that were asked for, cut loads short, and detach. All futures are done afterwards."""
        self._closed = True
        self._storer.close()
        super().close()
        self._loader.close()

    def _after_stores(self, action: Callable[[], object]) -> None:
        self._storer.after_stores(action)

    def _with_layouts(self, objects: Sequence[Columns]) -> list[tuple[Layout, Columns]]:
        self._check_open()
        if len({columns.group for columns in objects}) < len(objects):
            raise ValueError("one call takes a group's objects in one Columns")
        pairs = [(self._layouts[self._number(columns.group)], columns) for columns in objects]
        return [(layout, columns) for layout, columns in pairs if len(columns.keys)]
