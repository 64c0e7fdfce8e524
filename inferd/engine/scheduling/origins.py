"""Which request a cached page came from, as far as forgetting needs to know."""

import time
from dataclasses import dataclass, field

from kvd.client import NO_TENANT


@dataclass(eq=False)
class Origin:
    tenant: int = NO_TENANT
    arrival_s: float = field(default_factory=time.time)
    forgotten: bool = False
    """The request goes on, but nothing of it is published or stored any more."""
