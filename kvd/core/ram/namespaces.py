"""The groups, pins and quotas that the daemon knows. They last with the pool, and on each disk through a reboot."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import msgspec

from kvd.core.ram.entries import Entry, GroupEntry, Rule, decode_entries, encode_entries
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import refusal
from kvd.core.tier import Tier
from kvd.scope import EVERYTHING, Scope
from kvd.settings import Presets
from shm.headers import GroupInfo

MAX_KNOWN_GROUPS = 4096
MAX_RULES = 4096


class Namespaces:
    def __init__(
        self,
        store: RamStore,
        entries: list[Entry],
        save: Callable[[list[Entry]], None],
        tiers: Sequence[Tier] = (),
        presets: Presets | None = None,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        """`entries` are the pool's. `save` makes new ones last, or raises OSError."""
        self._store, self._save, self._tiers = store, save, tiers
        self._presets, self._wall_clock = presets or Presets(), wall_clock
        self.lookup_blocks: Counter[str] = Counter()
        self.hit_blocks: Counter[str] = Counter()
        self._rules: dict[Scope, Rule] = {}  # those that commands have set
        self._saved = entries
        for entry in entries:
            if isinstance(entry, GroupEntry):
                store.catalog.group_id(entry.group)
        on_disks = [entry for tier in tiers for data in tier.saved_groups() for entry in decode_entries(data)[0]]
        for entry in [*entries, *on_disks]:
            self._merge(entry)
        self._share(self._entries(self._rules))

    def _merge(self, entry: Entry) -> None:
        catalog = self._store.catalog
        if isinstance(entry, GroupEntry):
            if catalog.find_group(entry.group.tag) is None and len(catalog.groups) < MAX_KNOWN_GROUPS:
                catalog.group_id(entry.group)
        elif entry.scope != EVERYTHING and entry.changed_ms > self._rules.setdefault(entry.scope, entry).changed_ms:
            self._rules[entry.scope] = entry

    def models(self) -> dict[str, str]:
        """The model of every known namespace, or "" where that is not known."""
        names = [rule.namespace for rule in self._rules.values() if rule.namespace and not rule.lifted]
        for tier in self._tiers:
            if tier.catalog is not None:
                names += [group.namespace for group in tier.catalog.groups]
        return dict.fromkeys(names, "") | {group.namespace: group.model for group in self._store.catalog.groups}

    def check_known(self, namespace: str) -> None:
        if namespace not in self.models():
            raise refusal("not_found", f"there is no namespace {namespace!r}; `kvd ls` lists them")

    def set_pin(self, namespace: str, pinned: bool) -> None:
        self.check_known(namespace)
        if not pinned and namespace in self._preset_rules()[0]:
            raise refusal("failed", f"kvd's settings pin {namespace!r}; change them, and restart kvd")
        self._change(Scope(namespace), pinned=pinned)

    def set_quota(self, scope: Scope, quota_bytes: int | None) -> None:
        if scope.namespace is not None:
            self.check_known(scope.namespace)
        if self._preset_rules()[1].get(scope, quota_bytes) != quota_bytes:
            raise refusal("failed", "kvd's settings give this quota; change them, and restart kvd")
        self._change(scope, quota_bytes=quota_bytes)

    def _change(self, scope: Scope, **changes: bool | int | None) -> None:
        rules = dict(self._rules)
        old = rules.pop(scope, Rule(scope.namespace, tenant=scope.tenant))
        if len(rules) >= MAX_RULES:
            if not (lifted := [rule for rule in rules.values() if rule.lifted]):
                raise refusal("limit", f"kvd keeps pins and quotas for {MAX_RULES} namespaces and tenants; lift one")
            del rules[min(lifted, key=lambda rule: rule.changed_ms).scope]
        changed_ms = max(int(1000 * self._wall_clock()), old.changed_ms + 1)
        rules[scope] = msgspec.structs.replace(old, changed_ms=changed_ms, **changes)
        self._persist(rules)

    def register(self, groups: list[GroupInfo], in_use: Collection[int]) -> list[int]:
        """The groups' numbers. At the limit, a new group takes the place of one without objects or clients."""
        catalog = self._store.catalog
        keep = {*in_use, *(catalog.find_group(group.tag) for group in groups)}
        numbers = []
        for group in groups:
            if catalog.find_group(group.tag) is None and len(catalog.groups) >= MAX_KNOWN_GROUPS:
                unused = (number for number, rows in enumerate(catalog.group_rows) if not rows and number not in keep)
                if (number := next(unused, None)) is None:
                    raise refusal("limit", f"kvd holds objects of {MAX_KNOWN_GROUPS} groups; `kvd evict` a namespace")
                for counter in (self.lookup_blocks, self.hit_blocks):
                    del counter[catalog.groups[number].namespace]
                catalog.replace_group(number, group)
            numbers.append(catalog.group_id(group))
            keep.add(numbers[-1])
        self._persist(self._rules)
        return numbers

    def _entries(self, rules: dict[Scope, Rule]) -> list[Entry]:
        return [*map(GroupEntry, self._store.catalog.groups), *rules.values()]

    def _persist(self, rules: dict[Scope, Rule]) -> None:
        if (entries := self._entries(rules)) != self._saved:
            try:
                self._save(entries)
            except OSError as error:
                raise refusal("failed", f"kvd cannot save its list of groups: {error.strerror}") from None
            self._saved, self._rules = entries, rules
            self._share(entries)

    def _share(self, entries: list[Entry]) -> None:
        """Puts the rules into force in every tier, and has the disks keep the entries."""
        pinned, quotas = self._preset_rules()
        pinned |= {rule.namespace for rule in self._rules.values() if rule.pinned and rule.namespace}
        commanded = {scope: rule.quota_bytes for scope, rule in self._rules.items() if rule.quota_bytes is not None}
        for tier in self._tiers:
            if entries:
                tier.save_groups(encode_entries(entries))
            for namespace in pinned ^ self._store.eviction.pinned:
                tier.pin(namespace, namespace in pinned)
        self._store.eviction.pinned = pinned
        self._store.set_quotas(commanded | quotas)

    def _preset_rules(self) -> tuple[set[str], dict[Scope, int]]:
        """The settings' pins and quotas. A model's name stands for each of its namespaces."""
        presets, models = self._presets, self.models()
        pinned = {name for name, model in models.items() if name in presets.pins or model in presets.pins}
        quotas = {Scope(tenant=tenant): size_bytes for tenant, size_bytes in presets.tenant_quotas.items()}
        for name, model in models.items():
            if (size_bytes := presets.quotas.get(name, presets.quotas.get(model))) is not None:
                quotas[Scope(name)] = size_bytes
        return pinned, quotas
