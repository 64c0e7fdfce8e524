"""Whose an object is. Only hashes of tenants' names reach the daemon.

A label is a uint64 whose halves are the ids of up to two tenants, such as an API key and a `cache_salt`. Either name
reaches the object.
"""

import hashlib
from typing import Any

UNLABELLED = 0
"""The label of an object that may be anybody's, since its writer did not say."""
NO_TENANT = 1
"""The label of an object that is known to be nobody's."""

ID_BITS = 32
_ID_MASK = (1 << ID_BITS) - 1


def tenant_id(name: str) -> int:
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=4, person=b"kvd tenant").digest()
    return max(int.from_bytes(digest, "little"), NO_TENANT + 1)


def tenant_label(*names: str) -> int:
    """The label for objects of these tenants. Empty names are left out."""
    ids = sorted({tenant_id(name) for name in names if name})
    if len(ids) > 2:
        raise ValueError(f"an object can have two tenants, not {len(ids)}")
    return sum(tenant << ID_BITS * place for place, tenant in enumerate(ids)) or NO_TENANT


def halves(labels: Any) -> tuple[Any, Any]:
    """Both halves of a label, or of an array of them. A half that is above `NO_TENANT` is a tenant's id."""
    return labels & _ID_MASK, labels >> ID_BITS


def tenants_of(label: int) -> set[int]:
    return {half for half in halves(label) if half > NO_TENANT}
