"""Joining and leaving the ranks' process group."""

import datetime
import logging
import os
import threading

import torch
import torch.distributed as dist

from inferd.engine.execution.place import Place, ranks_share_a_gpu

log = logging.getLogger("inferd")
JOIN_TIMEOUT = datetime.timedelta(minutes=30)
COMPLAINT_S = 30.0


def join_group(store: dist.Store, place: Place, device: torch.device) -> None:
    """Returns after a first collective. NCCL takes its memory only then, and the plan must see what is left."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_size))
    backend = "nccl" if device.type == "cuda" and not ranks_share_a_gpu() else "gloo"
    joined = threading.Event()
    threading.Thread(target=_complain_until, args=(joined, place, backend), daemon=True).start()
    try:
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=JOIN_TIMEOUT)
        dist.all_reduce(probe := torch.ones(1, device=device))
        probe.item()
    finally:
        joined.set()


def leave_group() -> None:
    """NCCL's group is left to the end of the process: destroying it waits for every CUDA graph that has used it."""
    if dist.get_backend() != "nccl":
        dist.destroy_process_group()


def _complain_until(joined: threading.Event, place: Place, backend: str) -> None:
    advice = " NCCL_DEBUG=INFO shows where it stands; if the cards cannot reach one another, try NCCL_P2P_DISABLE=1."
    while not joined.wait(COMPLAINT_S):
        log.warning(
            "Rank %d of %d still waits for the others in its first %s collective.%s",
            *(place.rank, place.size, backend, advice if backend == "nccl" else ""),
        )
