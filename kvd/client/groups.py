"""An engine's cache groups, and where each byte of their objects lies in the engine's memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numba
import numpy as np

from kvd import protocol

VECTOR_BYTES = 16
MAX_RUNS = 1 << 20


@dataclass(frozen=True, eq=False)
class Group:
    """One kind of object that the engine caches, and the memory that holds it.

    `arrays` are views of bytes shaped [slots, local parts, ...], from numpy, torch or CuPy. Part p of slot s
    is `a[s, p]` in C order, for each array in turn. A tensor-parallel rank holds the parts from
    `first_part` on, out of `parts`; a replica of another rank's parts sets `writes` to False. An object, which
    has `block_tokens`, may be spread over several slots.
    """

    name: str
    kind: protocol.Kind
    arrays: Sequence[Any]
    window_blocks: int = 0
    parts: int | None = None
    first_part: int = 0
    writes: bool = True
    block_tokens: int = 64
    slots_per_object: int = 1


class _View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_gpu: bool


def _view(array: Any) -> _View:
    on_gpu = hasattr(array, "__cuda_array_interface__")
    if not on_gpu and not hasattr(array, "__array_interface__") and hasattr(array, "numpy"):
        array = array.numpy()  # of a torch tensor in host memory, and a view
    interface = array.__cuda_array_interface__ if on_gpu else getattr(array, "__array_interface__", None)
    if interface is None or interface["typestr"][1:] not in ("u1", "i1") or interface["data"][1]:
        raise ValueError("arrays must be writable uint8 or int8 views, from numpy, torch or CuPy")
    shape = tuple(interface["shape"])
    if len(shape) < 3 or 0 in shape:
        raise ValueError(f"arrays must be shaped [slots, parts, ..., bytes], not {list(shape)}")
    strides = interface.get("strides") or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # The stride of an axis of length 1 is never used, and libraries report anything for it.
    strides = tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))
    return _View(interface["data"][0], shape, strides, on_gpu)


def _runs(view: _View) -> np.ndarray:
    """The contiguous runs of one array's share of a part: rows of size, address, slot stride and part stride."""
    axes = [axis for axis in zip(view.shape[2:], view.strides[2:], strict=True) if axis[0] > 1]
    run_bytes = 1
    while axes and axes[-1][1] == run_bytes:
        run_bytes *= axes.pop()[0]
    steps = (view.address, run_bytes, *view.strides[:2], *(stride for _, stride in axes))
    if any(step % VECTOR_BYTES for step in steps):
        raise ValueError(
            f"an array of shape {list(view.shape)} and strides {list(view.strides)} does not consist of "
            f"contiguous runs whose sizes and addresses are multiples of {VECTOR_BYTES} bytes"
        )
    if math.prod(length for length, _ in axes) > MAX_RUNS:
        raise ValueError(f"an array of shape {list(view.shape)} has more than {MAX_RUNS} separate runs in a part")
    addresses = np.array([view.address], np.int64)
    for length, stride in axes:
        addresses = np.add.outer(addresses, np.arange(length) * stride).ravel()
    runs = np.tile(np.array([run_bytes, 0, *view.strides[:2]], np.int64), (len(addresses), 1))
    runs[:, 1] = addresses
    return runs


@numba.njit("boolean(int64[:], int64)", cache=True)
def all_below(numbers: Any, limit: int) -> bool:
    """And none negative. With cold caches this is several times as fast as numpy's minimum and maximum."""
    inside = True
    for number in numbers:
        inside &= 0 <= number < limit
    return inside


def integers(values: Any, complaint: str) -> np.ndarray:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iub":
        raise ValueError(complaint)
    return array.astype(np.int64)  # a copy, which the caller cannot change under a transfer


def count_keys(keys: bytes) -> int:
    if len(keys) % protocol.KEY_BYTES:
        raise ValueError(f"{len(keys)} bytes are not whole keys of {protocol.KEY_BYTES} bytes")
    return len(keys) // protocol.KEY_BYTES


def check_window(kind: protocol.Kind, window_blocks: int) -> None:
    if (kind == "window") != (window_blocks > 0):
        raise ValueError("window groups need window_blocks, and others take none")


class Layout:
    """A checked `Group`, in the form that the copiers read.

    Its parts are the daemon's: where an object has several slots, each slot's share of a group's part is one.
    """

    def __init__(self, index: int, group: Group, namespace: str) -> None:
        self.index = index
        self.group = group  # This also keeps the memory alive.
        try:
            views = [_view(array) for array in group.arrays]
            if len({(view.shape[:2], view.on_gpu) for view in views}) != 1:
                raise ValueError("it needs arrays that agree in their slots, parts and device")
            runs = np.concatenate([_runs(view) for view in views])
            self.on_gpu = views[0].on_gpu
            self.slots, self.slots_per_object = views[0].shape[0], group.slots_per_object
            self.local_parts = views[0].shape[1] * self.slots_per_object
            self.first_part = group.first_part * self.slots_per_object
            self.part_bytes = int(runs[:, 0].sum())
            self.local_bytes = self.part_bytes * self.local_parts
            self.spec = self._spec()
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"cache group {group.name!r}: {error}") from None
        self.runs = np.column_stack([runs[:, 0].cumsum(), runs])
        """A row for each run of a part: where it ends in the part, size, address, slot stride and part stride."""
        self.tag = np.frombuffer(protocol.group_tag(namespace, self.spec), np.uint64).copy()

    def _spec(self) -> protocol.GroupSpec:
        group = self.group
        if self.slots_per_object < 1:
            raise ValueError("an object needs at least one slot")
        own = self.local_parts // self.slots_per_object
        parts = own if group.parts is None else group.parts
        if not 0 <= group.first_part <= parts - own:
            raise ValueError(f"{own} parts from part {group.first_part} on are not among its {parts}")
        check_window(group.kind, group.window_blocks)
        parts *= self.slots_per_object
        sizes = self.part_bytes * parts, parts, group.window_blocks, group.block_tokens
        spec = protocol.GroupSpec(group.name, group.kind, *sizes)
        return msgspec.convert(msgspec.structs.asdict(spec), protocol.GroupSpec)

    def checked_slots(self, given: Any, objects: int, may_skip: bool = False) -> np.ndarray:
        """int64 [objects, slots per object]."""
        slots = integers(given, "slots must be integers of at most 64 bits").ravel()
        if len(slots) != objects * self.slots_per_object:
            raise ValueError(
                f"cache group {self.spec.name!r} needs {objects * self.slots_per_object} slots; got {len(slots)}"
            )
        if not all_below(slots[slots != -1] if may_skip else slots, self.slots):
            raise ValueError(
                f"cache group {self.spec.name!r} has {self.slots} slots; got slots {slots.min()} to {slots.max()}"
            )
        return slots.reshape(objects, self.slots_per_object)
