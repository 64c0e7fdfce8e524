"""A set of objects that an operator can name: what an eviction, a quota or an age limit applies to."""

from typing import Any

import msgspec

from kvd.tenants import UNLABELLED, halves
from shm.headers import Header, stored_at_s


class Scope(msgspec.Struct, frozen=True, omit_defaults=True):
    """The objects that meet all of the conditions that are given."""

    namespace: str | None = None
    tenant: int | None = None  # an id
    or_unlabelled: bool = False  # beside the tenant's objects, those that may be anybody's
    stored_before_s: int | None = None  # Unix time

    def has_namespace(self, namespace: str) -> bool:
        return self.namespace in (None, namespace)

    def has(self, labels: Any, times_s: Any) -> Any:
        """Whether an object of a fitting namespace is in it, given its label and its time. Takes arrays as well."""
        inside: Any = True
        if self.tenant is not None:
            low, high = halves(labels)
            inside = (low == self.tenant) | (high == self.tenant) | (self.or_unlabelled & (labels == UNLABELLED))
        if self.stored_before_s is not None:
            inside &= times_s < self.stored_before_s
        return inside

    def covers(self, header: Header) -> bool:
        return self.has_namespace(header.group.namespace) and self.has(header.tenant, stored_at_s(header.generation))


EVERYTHING = Scope()
