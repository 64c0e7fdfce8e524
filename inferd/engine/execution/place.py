"""Where a rank runs: its number, its machine's ranks and its device."""

import importlib.util
import logging
import os
import sys
from dataclasses import dataclass

import torch

from inferd.config import EngineConfig
from inferd.engine.limits import VERIFIED_TOKENS
from inferd.errors import StartupError
from inferd_kernels.card import OLDEST_CAPABILITY, break_even_tokens
from kvd.cuda_driver import Obstacle, find_driver
from shm.memory import DEFAULT_POOL_SHARE, available_bytes

log = logging.getLogger("inferd")

_DAEMON_BYTES = 256 << 20  # kvd's process, beside its pool
_POOL_BYTES_IN_SHARED_MEMORY = 4 << 30
"""Where the GPU's memory is the host's, a large pool would only take room from the engine's own cache."""


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Place":
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    @property
    def machine_ranks(self) -> range:
        first = self.rank - self.local_rank
        return range(first, first + self.local_size)


def ranks_share_a_gpu() -> bool:
    """For testing the sharded GPU path on one card. NCCL cannot do that, so the ranks use gloo and no graphs."""
    return os.environ.get("INFERD_SHARE_GPU") == "1"


def choose_device(config: EngineConfig, place: Place) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if driver := find_driver():
            obstacle = driver.obstacle() or Obstacle(
                f"torch {torch.__version__} cannot use the {driver}",
                "`python -c 'import torch; torch.cuda.init()'` says why",
            )
            raise StartupError(f"{obstacle.cause}; {obstacle.remedy}. To serve on the CPU, pass --device cpu")
        if config.device == "cuda":
            raise StartupError("--device cuda: there is no NVIDIA driver (in Docker, pass --gpus all)")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if place.local_size > gpus and not ranks_share_a_gpu():
        sizes = ", ".join(str(size) for size in range(1, gpus + 1) if config.tensor_parallel_size % size == 0)
        raise StartupError(
            f"--tensor-parallel-size {config.tensor_parallel_size} puts {place.local_size} ranks on a machine with "
            f"{gpus} GPU(s). The sizes that work here are {sizes}"
        )
    device = torch.device("cuda", 0 if ranks_share_a_gpu() else place.local_rank)
    _check_card(device)
    _check_extras(config)
    # FlashInfer runs ninja, which lies beside this Python even if its environment was never activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    return device


def private_pool_bytes(config: EngineConfig, device: torch.device) -> int | None:
    """None fits the machine."""
    if config.kv_offloading_bytes is None and _shares_host_memory(device):
        return _POOL_BYTES_IN_SHARED_MEMORY
    return config.kv_offloading_bytes


def verified_tokens(device: torch.device) -> int:
    """Real kernels hide their arithmetic behind the weights' reading only well below the nominal break-even."""
    most = 0.6 * break_even_tokens(device) if device.type == "cuda" else VERIFIED_TOKENS[-1]
    return max((tokens for tokens in VERIFIED_TOKENS if tokens <= most), default=VERIFIED_TOKENS[0])


def usable_bytes(config: EngineConfig, place: Place, device: torch.device) -> int:
    """What this rank may take, for weights and all else."""
    if device.type == "cpu":
        return _host_bytes(config, device) // place.local_size
    free, total = torch.cuda.mem_get_info(device)
    if _shares_host_memory(device):
        # One budget for the engine, kvd and all else. CUDA's own figure counts the page cache as taken.
        free = max(0, _host_bytes(config, device) - int(total * (1 - config.gpu_memory_utilization)))
    return min(free, int(total * config.gpu_memory_utilization)) // (place.local_size if ranks_share_a_gpu() else 1)


def _shares_host_memory(device: torch.device) -> bool:
    """As on a DGX Spark."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def _host_bytes(config: EngineConfig, device: torch.device) -> int:
    """What the machine and its control groups have left, once a private kvd has taken its share."""
    available = available_bytes()
    if config.kvd_dir or config.kv_offloading_bytes == 0:
        return available
    taken = (private_pool_bytes(config, device) or available // DEFAULT_POOL_SHARE) + _DAEMON_BYTES
    return available - taken if taken < available else available  # A pool that cannot fit gets its own refusal.


def _check_card(device: torch.device) -> None:
    card = torch.cuda.get_device_properties(device)
    if (card.major, card.minor) < OLDEST_CAPABILITY:
        raise StartupError(
            f"the {card.name} has compute capability {card.major}.{card.minor}, and inferd needs "
            f"{'.'.join(map(str, OLDEST_CAPABILITY))} or later. To serve on the CPU, pass --device cpu"
        )


def _check_extras(config: EngineConfig) -> None:
    extra = f"cu{(torch.version.cuda or '13').partition('.')[0]}"
    remedy = f"install the {extra} extra: pip install '.[{extra}]' in a checkout, or add [{extra}] to the wheel's path"
    if importlib.util.find_spec("cupy") is None and (config.kvd_dir or config.kv_offloading_bytes != 0):
        raise StartupError(f"CuPy is needed on a GPU and is not installed; {remedy}")
    if importlib.util.find_spec("flashinfer") is None and config.attention_backend != "triton":
        log.warning("FlashInfer is not installed, so Triton serves in its place; %s", remedy)
