"""A sysfs tree of a machine that the tests do not run on."""

from pathlib import Path

GIB = 1 << 30
GPU_ON_NODE_0, GPU_ON_NODE_1, GPU_ON_NO_NODE = "0000:18:00.0", "0000:9a:00.0", "0001:00:00.0"


def two_node_sysfs(root: Path, free_gib=(100, 200)) -> Path:
    """Two sockets, and a third node that has memory but no CPUs, as a GPU's own memory does."""
    files = {"devices/system/node/has_memory": "0-2", "kernel/mm/transparent_hugepage/shmem_enabled": "always [never]"}
    for node, (cpus, gib) in enumerate(zip(["0-3,8-11", "4-7,12-15", ""], [*free_gib, 96], strict=True)):
        files[f"devices/system/node/node{node}/cpulist"] = cpus
        fields = {"MemTotal": 256 << 20, "MemFree": (gib - 1) << 20, "Active(file)": 0, "Inactive(file)": 1 << 20}
        files[f"devices/system/node/node{node}/meminfo"] = "\n".join(
            f"Node {node} {name}: {kib:>12} kB" for name, kib in fields.items()
        )
    for device, node in [(GPU_ON_NODE_0, 0), (GPU_ON_NODE_1, 1), (GPU_ON_NO_NODE, -1)]:
        files[f"bus/pci/devices/{device}/numa_node"] = str(node)
        files[f"bus/pci/devices/{device}/vendor"] = "0x10de"
        files[f"bus/pci/devices/{device}/class"] = "0x030200"
    return _write(root, files)


def control_groups(root: Path, memberships, branch, version, groups) -> Path:
    """A /proc of a machine with 64 GiB available, whose control groups hold these files."""
    files = {
        "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:   {64 * GIB >> 10} kB",
        "proc/self/cgroup": memberships,
        "proc/self/mountinfo": f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"2 1 0:30 {branch} {root}/cgroup rw shared:9 - {version} cgroup rw,memory",
    }
    files |= {f"cgroup/{group}/{name}": text for group, held in groups.items() for name, text in held.items()}
    return _write(root, files) / "proc"


def _write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root
