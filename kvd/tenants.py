"""Whose an object is. Only hashes of tenants' names reach the daemon.

A label is a uint64 whose halves are the ids of up to two tenants, such as an API key and a `cache_salt`. Either name
reaches the object.
"""

import hashlib
import re
from typing import Any

UNLABELLED = 0
"""The label of an object that may be anybody's, since its writer did not say."""
NO_TENANT = 1
"""The label of an object that is known to be nobody's."""

ID_BITS = 32
_ID_MASK = (1 << ID_BITS) - 1


def tenant_id(name: str) -> int:
    """An API key has the same id as the name under which inferd logs it, which is the start of its SHA-256."""
    logged_key = re.fullmatch(r"key-([0-9a-f]{16})", name)
    digest = logged_key[1] if logged_key else hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return max(int(digest[: ID_BITS // 4], 16), NO_TENANT + 1)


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
