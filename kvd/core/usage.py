"""How much each namespace and each tenant holds, in RAM and on disk."""

import numpy as np

from kvd import protocol
from kvd.core.catalog import Catalog
from kvd.core.machine import Machine
from kvd.scope import Scope
from kvd.tenants import halves
from shm.headers import PAGE_BYTES

MAX_LISTED_TENANTS = 1000


def visible_objects(catalog: Catalog) -> np.ndarray:
    """How many visible objects each group has."""
    return catalog.group_rows - np.bincount(catalog.group[catalog.hidden_rows()], minlength=len(catalog.groups))


def list_namespaces(machine: Machine) -> list[protocol.NamespaceInfo]:
    store, known = machine.store, machine.namespaces
    infos = {
        name: protocol.NamespaceInfo(
            name=name,
            model=model,
            objects=0,
            used_bytes=0,
            quota_bytes=store.quota_bytes.get(Scope(name)),
            pinned=name in store.eviction.pinned,
            lookup_blocks=known.lookup_blocks[name],
            hit_blocks=known.hit_blocks[name],
        )
        for name, model in sorted(known.models().items())
    }
    catalog = store.catalog
    for group, objects, rows in zip(catalog.groups, visible_objects(catalog), catalog.group_rows, strict=True):
        infos[group.namespace].objects += int(objects)
        infos[group.namespace].used_bytes += int(rows) * group.pages * PAGE_BYTES
    for group in {group.info for session in machine.sessions.values() for group in session.groups}:
        infos[group.namespace].problem = infos[group.namespace].problem or store.why_no_room(group)
    for catalog in _disk_catalogs(machine):
        for group, objects in zip(catalog.groups, catalog.group_rows.tolist(), strict=True):
            infos[group.namespace].disk_objects += objects
            infos[group.namespace].disk_bytes += objects * group.pages * PAGE_BYTES
    return list(infos.values())


def list_tenants(machine: Machine, only: int | None) -> protocol.Tenants:
    """The largest first. An object with two tenants counts for both."""
    quotas = {scope.tenant: size for scope, size in machine.store.quota_bytes.items() if scope.tenant is not None}
    uses = [_uses(catalog) for catalog in (machine.store.catalog, *_disk_catalogs(machine))]
    ids = np.unique(np.concatenate([np.array([*quotas, only or 0], np.uint64), *(ids for ids, _ in uses)]))
    totals = np.zeros((len(ids), 2, 2), np.int64)  # in RAM and on disk: objects and bytes
    for level, (owners, size_bytes) in enumerate(uses):
        places = np.searchsorted(ids, owners)
        totals[:, min(level, 1), 0] += np.bincount(places, minlength=len(ids))
        totals[:, min(level, 1), 1] += np.bincount(places, size_bytes, len(ids)).astype(np.int64)
    wanted = totals.any(axis=(1, 2)) | np.isin(ids, list(quotas)) if only is None else ids == only
    ids, totals = ids[wanted], totals[wanted]
    order = np.argsort(-totals[:, :, 1].sum(axis=1), kind="stable")[:MAX_LISTED_TENANTS]
    listed = zip(ids[order].tolist(), totals[order].tolist(), strict=True)
    infos = [
        protocol.TenantInfo(tenant, objects, used_bytes, disk_objects, disk_bytes, quotas.get(tenant))
        for tenant, ((objects, used_bytes), (disk_objects, disk_bytes)) in listed
    ]
    return protocol.Tenants(infos, len(ids))


def _uses(catalog: Catalog) -> tuple[np.ndarray, np.ndarray]:
    """An id and a size for each visible object, and again for each that has a second tenant."""
    rows = catalog.visible_rows()
    (first, second), size_bytes = halves(catalog.tenant[rows]), catalog.pages(rows) * PAGE_BYTES
    return np.concatenate([first, second[second > 0]]), np.concatenate([size_bytes, size_bytes[second > 0]])


def _disk_catalogs(machine: Machine) -> list[Catalog]:
    return [tier.catalog for tier in machine.tiers if tier.catalog is not None]
