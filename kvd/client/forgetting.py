"""The daemon's word that objects are being erased, so that the engine's own copies must go as well."""

import time
from collections.abc import Callable

from kvd.scope import Scope


class Forgetting:
    def __init__(self, scope: Scope, confirm: Callable[[], None]) -> None:
        self.scope = scope
        self._confirm = confirm

    @property
    def is_by_age(self) -> bool:
        """Whether it only enforces the daemon's max-age. Such ones come regularly, and nobody waits for them."""
        return self.scope.stored_before_s is not None

    def covers(self, tenant: int, since_s: float | None = None) -> bool:
        """Whether to drop what has this label, and has been kept since this Unix time (by default, now)."""
        return bool(self.scope.has(tenant, time.time() if since_s is None else since_s))

    def done(self) -> None:
        """Call it, from any thread, once nothing that it covers can be hit or will be passed to a store."""
        self._confirm()


OnForget = Callable[[Forgetting], None]
