"""A sysfs tree of a machine that the tests do not run on."""

from pathlib import Path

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
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root
