"""The groups, pins and quotas that the daemon knows, which outlive it together with the header table."""

from collections import Counter
from collections.abc import Callable, Collection

import msgspec

from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import refusal
from kvd.protocol import Count
from shm.headers import GroupInfo

MAX_KNOWN_GROUPS = 4096


class GroupEntry(msgspec.Struct, tag="group"):
    group: GroupInfo


class RuleEntry(msgspec.Struct, tag="rule"):
    namespace: str
    pinned: bool
    quota_bytes: Count | None


Entry = GroupEntry | RuleEntry


class Namespaces:
    def __init__(self, store: RamStore, entries: list[Entry], save: Callable[[list[Entry]], None]) -> None:
        """`save` makes the entries last, or raises OSError."""
        self._store, self._save = store, save
        self.lookup_blocks: Counter[str] = Counter()
        self.hit_blocks: Counter[str] = Counter()
        for entry in entries:
            if isinstance(entry, GroupEntry):
                store.catalog.group_id(entry.group)
            else:
                self._apply(entry)
        self._saved = entries

    def models(self) -> dict[str, str]:
        """The model of every known namespace."""
        ruled = dict.fromkeys([*self._store.eviction.pinned, *self._store.quota_bytes], "")
        return ruled | {group.namespace: group.model for group in self._store.catalog.groups}

    def rule(self, namespace: str) -> RuleEntry:
        if namespace not in self.models():
            raise refusal("not_found", f"there is no namespace {namespace!r}; `kvd ls` lists them")
        return self._rule(namespace)

    def _rule(self, namespace: str) -> RuleEntry:
        return RuleEntry(namespace, namespace in self._store.eviction.pinned, self._store.quota_bytes.get(namespace))

    def set_rule(self, rule: RuleEntry) -> None:
        before = self._rule(rule.namespace)
        self._apply(rule)
        try:
            self._persist()
        except Exception:
            self._apply(before)
            raise

    def _apply(self, rule: RuleEntry) -> None:
        pinned, quotas = self._store.eviction.pinned, self._store.quota_bytes
        (pinned.add if rule.pinned else pinned.discard)(rule.namespace)
        quotas.pop(rule.namespace, None)
        if rule.quota_bytes is not None:
            quotas[rule.namespace] = rule.quota_bytes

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
        self._persist()
        return numbers

    def _persist(self) -> None:
        store = self._store
        entries: list[Entry] = [GroupEntry(group) for group in store.catalog.groups]
        entries += map(self._rule, sorted({*store.eviction.pinned, *store.quota_bytes}))
        if entries != self._saved:
            try:
                self._save(entries)
            except OSError as error:
                raise refusal("failed", f"kvd cannot save its list of groups: {error.strerror}") from None
            self._saved = entries
