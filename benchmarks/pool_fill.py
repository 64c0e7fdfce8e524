"""How much of a full pool holds payload, and how large its pieces stay, under objects of mixed real sizes.

Run as `python -m benchmarks.pool_fill`. It drives the daemon's core, and no memory stands behind the pool.
"""

import argparse
import random

import numpy as np

from kvd import protocol
from kvd.protocol import GroupSpec
from tests.support.daemon.core_rig import Rig, RigSpeaker
from tests.support.daemon.wire import reserve_request

MODELS = {
    "Qwen3.5-27B": [
        GroupSpec("kv", "paged", 4 << 20, 4),
        GroupSpec("state", "state", 153_944_064, 16),
        GroupSpec("drafts", "optional", 272_384, 4),
    ],
    "Qwen3.6-35B": [GroupSpec("kv", "paged", 1_310_720, 2), GroupSpec("state", "state", 64_389_120, 16)],
    "Gemma-4-31B": [GroupSpec("kv", "paged", 5 << 20, 4), GroupSpec("window", "window", 50 << 20, 16, 16)],
    "SmolLM2": [GroupSpec("kv", "paged", 1_474_560, 3)],
    "smallest": [GroupSpec("kv", "paged", 6000)],
    "largest": [GroupSpec("kv", "paged", 4 << 20), GroupSpec("state", "state", 1 << 30)],
}


def store(speaker: RigSpeaker, keys: list[bytes], group: int, blocks: list[int]) -> np.ndarray:
    """The lengths of the copies that the batch needs, neighbours merged."""
    objects = speaker.ask(reserve_request(group, keys, blocks)).objects
    if not objects.indices:
        return np.empty(0, np.int64)
    checksums = bytes(2 * len(objects.indices) * speaker.groups[group].parts)
    speaker.ask(protocol.Commit(speaker.last_request, 0, checksums))
    _, starts, lengths = np.frombuffer(objects.extents, np.int64).reshape(-1, 3).T
    return np.add.reduceat(lengths, np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + lengths[:-1])))


def measure(pool_bytes: int, turnovers: int) -> tuple[float, float, float, float]:
    """Payload share (lowest and mean), and the share of the bytes in copies of at least 1 and 4 MiB."""
    rig, rng = Rig(pool_bytes // 4096, payload=False), random.Random(0)
    speakers = [rig.client(groups, name) for name, groups in MODELS.items()]
    chats: list[tuple[RigSpeaker, list[bytes]]] = []
    shares, copies = [], []
    while (stored := rig.store.counters["stored_bytes"] / pool_bytes) < turnovers:
        if len(chats) < 4 or rng.random() < 0.4:
            chats.append((rng.choices(speakers, [8, 8, 2, 4, 4, 1])[0], []))
        speaker, keys = chats[-1 - min(int(rng.expovariate(1 / 10)), len(chats) - 1)]
        if len(keys) < 2048:
            keys += [rng.randbytes(16) for _ in range(1 + min(int(rng.lognormvariate(3, 1.3)), 512))]
        start = speaker.lookup(keys).fork
        for group, spec in enumerate(speaker.groups):
            first = {"state": len(keys) - 1, "window": max(len(keys) - spec.window_blocks, 0)}.get(spec.kind, start)
            for chunk in range(first, len(keys), 128):
                lengths = store(speaker, keys, group, list(range(chunk, min(chunk + 128, len(keys)))))
                copies += [lengths] if stored > turnovers / 2 else []
        rig.advance(0.01)  # a quiet moment, in which kvd frees room ahead
        if stored > 1.5:
            shares.append(speaker.status().payload_bytes / pool_bytes)
    rig.audit(idle=True)
    lengths = np.concatenate(copies)
    in_large = [lengths[lengths >= least].sum() / lengths.sum() for least in (1 << 20, 4 << 20)]
    return min(shares), float(np.mean(shares)), in_large[0], in_large[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gib", type=int, nargs="*", default=[16, 64, 512])
    parser.add_argument("--turnovers", type=int, default=12, help="how many times the pool's size is written")
    options = parser.parse_args()
    print(f"{'pool':>10}{'payload, lowest':>18}{'mean':>8}{'in copies >= 1 MiB':>21}{'>= 4 MiB':>10}")
    for gib in options.gib:
        lowest, mean, medium, large = measure(gib << 30, options.turnovers)
        print(f"{gib:>6} GiB{lowest:>18.1%}{mean:>8.1%}{medium:>21.1%}{large:>10.1%}", flush=True)


if __name__ == "__main__":
    main()
