"""Finds and checks the tensors that a model asks for, and cuts this rank's slices of them into pieces to read."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from threading import Event
from typing import Self

import torch

from inferd.errors import StartupError
from inferd.models.shard import Shard
from inferd.weights.digests import sha256
from inferd.weights.files import WeightFiles
from inferd.weights.names import canonical, part_of
from inferd.weights.page_cache import LayerPrefetcher
from inferd.weights.safetensors_file import DTYPES, Entry, SafetensorsFile, Span
from inferd.weights.staging import PIECE_BYTES, READ_THREADS, Piece, Staging, piece_bytes
from inferd.weights.tensors import Stored

MAX_EXPERTS = 4096
_CONVERTIBLE = {torch.float32, torch.float16, torch.bfloat16}
_REDUNDANT = re.compile(
    r"""
    # Rope tables, which follow from the config.
    .*\.rotary_emb\.\w+
    # Calibrated ranges of activations. Ours are not rounded, or are scaled by their own size.
    | .*\.(input_(scale|global_scale|zero_point)|activation_scale|(q|prob)_(scale|zero_point))
    # Calibrated ranges of keys and values, which only a rounded cache needs, and which it can do without.
    | .*\.(k|v|kv)_(scale|zero_point) | .*_proj\.(k|v)_bias
    # A packed matrix's shape, which follows from the config.
    | .*\.weight_shape
    """,
    re.VERBOSE,
)
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Checkpoint:
    """A context manager. The files are hashed in the background from the start, each by one of the ranks."""

    def __init__(self, files: WeightFiles, device: torch.device, shard: Shard) -> None:
        self.device = device
        self._shard = shard
        self._used: set[str] = set()
        with ExitStack() as stack:
            self._files = []
            self._entries: dict[str, Entry] = {}
            self._modules: dict[str, list[str]] = {}
            for path in (*files.identifying, *files.others):
                self._files.append(file := SafetensorsFile(path))
                stack.callback(file.close)
                for entry in file.entries():
                    self._add(entry)
            # Several ranks keep the disk busy between them, and a machine may need only its own ranks' rows.
            self._prefetcher = LayerPrefetcher(self._entries if shard.size == 1 else {})
            stack.callback(self._prefetcher.close)
            hashers = stack.enter_context(ThreadPoolExecutor(len(os.sched_getaffinity(0)), "hash"))
            cancelled = Event()
            stack.callback(cancelled.set)
            own = self._files[shard.rank : len(files.identifying) : shard.size]
            self._hashes = [hashers.submit(sha256, file, cancelled) for file in own]
            self._staging = Staging(device)
            stack.callback(self._staging.close)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def has(self, name: str) -> bool:
        return canonical(name.format(0)) in self._entries

    def has_module(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self._entries)

    def is_packed(self, module: str) -> bool:
        """Whether a matrix is stored in some other way than as plain numbers."""
        module = canonical(module)
        weight = self._entries.get(f"{module}.weight")
        return module in self._modules and (weight is None or DTYPES.get(weight.dtype) not in _CONVERTIBLE)

    def has_own_head(self, embedding: str) -> bool:
        """For a config that ties the head to the embedding. As in transformers, either may stand for both."""
        if "lm_head.weight" in self._entries and canonical(embedding) not in self._modules:
            self._entries[f"{canonical(embedding)}.weight"] = self._entries.pop("lm_head.weight")
            self._modules["lm_head"].remove("weight")
        self.pass_over("lm_head", copy_of=embedding)
        leaves = set(self._modules.get("lm_head", ())) - {"bias"}
        return any(f"lm_head.{leaf}" not in self._used for leaf in leaves)

    def pass_over(self, module: str, copy_of: str | None = None) -> None:
        for leaf in self._modules.get(canonical(module), ()):
            name = canonical(f"{module}.{leaf}")
            if copy_of is None or _are_equal(self._entries[name], self._entries.get(canonical(f"{copy_of}.{leaf}"))):
                self._used.add(name)

    def read(self, stored: Stored, out: torch.Tensor | None = None) -> torch.Tensor:
        names = [stored.name.format(expert) for expert in range(stored.experts)] or [stored.name]
        self._prefetcher.note_read(canonical(names[0]))
        entries = [self._entry(name, stored) for name in names]
        self._used.update(map(canonical, names))
        if out is None:
            out = torch.empty(stored.local_shape, dtype=stored.dtype, device=self.device)
        height, width = math.prod(entries[0].shape[:1]), math.prod(entries[0].shape[1:])
        rows, columns = stored.rows or [range(height)], stored.columns or range(width)
        self._staging.carry(_pieces(entries, rows, columns, out.view(len(entries), -1, len(columns))))
        return out

    def digest(self) -> str:
        of_ranks = self._shard.gather_objects([future.result() for future in self._hashes])
        for file in self._files:
            file.check_unchanged()
        return hashlib.sha256(" ".join(sorted(one for digests in of_ranks for one in digests)).encode()).hexdigest()

    def refuse_leftovers(self, drafts: bool) -> None:
        """A tensor that was neither read nor is known to be redundant means that the config describes another model."""
        for name in self._entries:
            if name in self._used or part_of(name) not in ("text", "mtp" if drafts else "text"):
                continue
            adds_nothing = name.endswith((".bias", ".weight_zero_point")) and _is_zero(self._entries[name])
            if not (adds_nothing or _REDUNDANT.fullmatch(name)):
                raise StartupError(f"the checkpoint holds {name!r}, for which config.json's model has no use")

    def _add(self, entry: Entry) -> None:
        for name, part in _as_separate_tensors(entry):
            if (other := self._entries.setdefault(canonical(name), part)) is not part:
                raise StartupError(f"the tensor {name!r} is stored twice, in {other.file.path} and {entry.file.path}")
            module, _, leaf = canonical(name).rpartition(".")
            self._modules.setdefault(module, []).append(leaf)

    def _entry(self, name: str, stored: Stored) -> Entry:
        entry = self._entries.get(canonical(name))
        if entry is None:
            raise StartupError(f"the checkpoint lacks the tensor {name} of shape {list(stored.shape)}")
        where = f"the tensor {entry.name} in {entry.file.path}"
        # Writers disagree on the axes of length 1 in scales.
        if [size for size in entry.shape if size != 1] != [size for size in stored.shape if size != 1]:
            each = "" if canonical(entry.name) == canonical(name) else " for each expert's projection"
            raise StartupError(
                f"{where} has shape {list(entry.shape)}{each}, but config.json implies {list(stored.shape)}"
            )
        # A tensor that is read whole may be cut anywhere, which keeps a stack of tables within the limit for rows.
        is_whole_stack = len(stored.shape) > 2 and stored.rows is None and stored.columns is None
        shape = (math.prod(stored.shape[:-1]), stored.shape[-1]) if is_whole_stack else stored.shape
        entry, dtype = replace(entry, shape=shape), DTYPES.get(entry.dtype)
        if dtype != stored.dtype and not {dtype, stored.dtype} <= _CONVERTIBLE:
            raise StartupError(f"{where} has type {entry.dtype!r}, but config.json implies {stored.dtype}")
        if _row_bytes(entry) > PIECE_BYTES:
            raise StartupError(f"{where} has rows of {_row_bytes(entry):,} bytes, and the limit is {PIECE_BYTES:,}")
        return entry


def _values(entry: Entry) -> Iterator[torch.Tensor]:
    """A tensor's values, in flat pieces of one length whatever their type."""
    dtype, count, step = DTYPES[entry.dtype], math.prod(entry.shape), PIECE_BYTES // 8
    for start in range(0, count, step):
        piece = torch.empty(min(step, count - start) * dtype.itemsize, dtype=torch.uint8)
        entry.file.read_into(piece.numpy().data, entry.offset_bytes + start * dtype.itemsize)
        yield piece.view(dtype)


def _are_equal(first: Entry, second: Entry | None) -> bool:
    if second is None or first.shape != second.shape or not {first.dtype, second.dtype} <= DTYPES.keys():
        return False
    pairs = zip(_values(first), _values(second), strict=True)
    return all(torch.equal(a, b) if a.dtype == b.dtype else torch.equal(a.double(), b.double()) for a, b in pairs)


def _is_zero(entry: Entry) -> bool:
    return entry.dtype in DTYPES and not any(piece.float().any() for piece in _values(entry))


def _row_bytes(entry: Entry) -> int:
    return math.prod(entry.shape[1:]) * DTYPES[entry.dtype].itemsize


def _span(entry: Entry, rows: range) -> Span:
    """Whole rows even for a few columns: the disk reads whole pages anyway, and the ranks share them."""
    row_bytes = _row_bytes(entry)
    return Span(entry.file, entry.offset_bytes + rows.start * row_bytes, len(rows) * row_bytes)


def _pieces(entries: Sequence[Entry], rows: Sequence[range], columns: range, out: torch.Tensor) -> Iterator[Piece]:
    """`out` has a matrix for each entry. Large matrices are cut, and small ones share a piece and so a copy."""
    first, height = 0, out.shape[1]
    for type_name, group in itertools.groupby(entries, lambda entry: entry.dtype):
        alike, dtype = list(group), DTYPES[type_name]
        row_bytes = _row_bytes(alike[0])
        step = max(1, piece_bytes(len(alike) * height * row_bytes) // row_bytes)
        matrices, first = out[first : first + len(alike)], first + len(alike)
        if count := min(step // height, -(-len(alike) // READ_THREADS)):
            for start in range(0, len(alike), count):
                spans = [_span(entry, run) for entry in alike[start : start + count] for run in rows]
                yield Piece(spans, dtype, columns, matrices[start : start + count])
            continue
        cuts = [run[start : start + step] for run in rows for start in range(0, len(run), step)]
        for entry, matrix in zip(alike, matrices, strict=True):
            for cut, target in zip(cuts, matrix.split([*map(len, cuts)]), strict=True):
                yield Piece([_span(entry, cut)], dtype, columns, target)


def _as_separate_tensors(entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Lists a tensor that stacks all experts as the per-expert tensors of the other layout."""
    module, _, leaf = entry.name.rpartition(".")
    leaf, scales, rest = leaf.partition("_scale_inv")  # transformers stacks the scales of FP8 experts too.
    if rest or not (module.endswith(".experts") and leaf in _FUSED_EXPERTS and entry.dtype in DTYPES):
        yield entry.name, entry
        return
    projections = _FUSED_EXPERTS[leaf]
    if len(entry.shape) != 3 or entry.shape[1] % len(projections) or 0 in entry.shape or entry.shape[0] > MAX_EXPERTS:
        raise StartupError(f"the tensor {entry.name!r} has shape {list(entry.shape)}, which is no stack of experts")
    shape = (entry.shape[1] // len(projections), entry.shape[2])
    offset_bytes = entry.offset_bytes
    for expert in range(entry.shape[0]):
        for projection in projections:
            yield (
                f"{module}.{expert}.{projection}.weight{scales}",
                Entry(entry.file, entry.name, entry.dtype, shape, offset_bytes),
            )
            offset_bytes += math.prod(shape) * DTYPES[entry.dtype].itemsize
