"""The tiers below RAM. Each implements `kvd.core.tier.Tier`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvd.settings import Settings
from kvd.tiers.allocator import reuse_large_buffers

if TYPE_CHECKING:
    from kvd.core.tier import Tier


def open_tiers(settings: Settings, wake: Callable[[], None]) -> "list[Tier]":
    """The configured tiers, fastest first. Their threads call `wake` when `poll` has something to do."""
    if settings.remote or settings.compression == "zstd":
        reuse_large_buffers()
    # The imports wait until here, so that a tier's libraries are needed only by those who use it.
    tiers: list[Tier] = []
    try:
        if settings.disks:
            from kvd.tiers.disk.tier import open_disks

            tiers.append(open_disks(settings, wake))
        if settings.remote:
            from kvd.tiers.remote.tier import RemoteTier

            compress = settings.remote_compression == "zstd"
            tiers.append(RemoteTier(settings.remote, compress, settings.remote_timeout_s, settings.max_age_s, wake))
    except BaseException:
        for tier in tiers:
            tier.close()
        raise
    return tiers
