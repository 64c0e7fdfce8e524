"""Compiles inferd's kernels for a GPU that is not here, and checks that each fits that GPU.

    python -m tests.cards.compile_for CAPABILITY [CASE ...] [--all] [--verbose] [--only PATTERN] [--flags JSON]

The engine's own warm-up runs on meta tensors that claim to lie on that GPU, so every tiling, warp count and stage count
is the product's own choice. Triton compiles each launch down to a cubin, and nothing runs. It prints a line for each
kernel that fails to compile or to fit, or whose machine code has a known race, and then exits with 1. cuDNN, cuBLAS and
FlashInfer are not checked.
"""

import argparse
import contextlib
import io
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
import torch.distributed as dist
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks import shapes
from inferd.config import EngineConfig
from inferd.engine.execution.decode import Decoder
from inferd.engine.execution.warm_up import warm_up
from inferd.engine.execution.workspace import Workspace
from inferd.engine.planning import make_plan
from inferd.models.loading import open_model
from inferd.models.shard import Shard
from inferd_kernels.card import SHARED_KIB
from tests.cards.races import overwritten_operands

ROOT = Path(__file__).resolve().parents[2]
# Those of a typical card of each capability.
MULTIPROCESSORS = {80: 108, 86: 82, 89: 128, 90: 78, 100: 148, 120: 170, 121: 48}
TENSOR_MEMORY_COLUMNS = 512
GRID_LIMITS = (2**31 - 1, 65535, 65535)
SPILL_BYTES = 256
"""A larger stack frame is reported, but is no failure."""
CUDA = torch.device("cuda", 0)

_SHORT = {"max_model_len": 2048, "max_num_seqs": 512}
_GEMMA = {"tensor_parallel_size": 4, "max_model_len": 131072}
# A shape of benchmarks/shapes.py, and the engine's settings.
CASES = {
    "gemma-fp8": ("Gemma-4-31B", _GEMMA | {"quantization": "fp8"}),
    "qwen3.6-mtp": ("Qwen3.6-35B-A3B-FP8", {"tensor_parallel_size": 4, "num_speculative_tokens": 3}),
    "122b-gptq": ("Qwen3.5-122B-A10B-GPTQ-Int4", _SHORT),
    "122b-nvfp4": ("Qwen3.5-122B-A10B-NVFP4", _SHORT),
    "gemma-fp8-kv": ("Gemma-4-31B", _GEMMA | {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 16384}),
    "27b-w4a16": ("Qwen3.5-27B-W4A16-asymmetric", {"tensor_parallel_size": 4}),
    "27b-groups-of-128": ("Qwen3.5-27B-W4A16", _SHORT),
    "qwen3-32b": ("Qwen3-32B", {"tensor_parallel_size": 8}),
    "qwen3.5-27b": ("Qwen3.5-27B", {"tensor_parallel_size": 8}),
}


class PretendCuda(TorchFunctionMode):
    """Makes meta tensors where CUDA tensors are asked for, and has them say that they lie on the GPU."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        on_gpu = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if name == "__get__" and on_gpu and function.__self__.__name__ in ("device", "is_cuda"):
            return CUDA if function.__self__.__name__ == "device" else True
        if name == "data_ptr" and on_gpu:
            return (1 << 20) + args[0].storage_offset() * args[0].element_size()
        if name == "as_tensor" and hasattr(args[0], "__cuda_array_interface__"):
            return torch.empty(args[0].__cuda_array_interface__["shape"], dtype=torch.uint8, device="meta")
        if name == "pin_memory":
            return args[0]
        if name == "to" and on_gpu and "cpu" in args[1:]:
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if name == "_scaled_dot_product_cudnn_attention":
            return torch.empty_like(args[0]), args[0].new_empty((*args[0].shape[:3], 1), dtype=torch.float32)
        kwargs.pop("pin_memory", None)
        args = [self._placed(value) for value in args]
        return function(*args, **{key: self._placed(value) for key, value in kwargs.items()})

    @staticmethod
    def _placed(value):
        return torch.device("meta") if isinstance(value, torch.device) and value.type == "cuda" else value


class Compiler:
    """Stands in for Triton's launches. Unless `everything`, matrices that differ only in size are compiled once."""

    def __init__(self, capability: int, everything: bool, verbose: bool, only: str) -> None:
        self.room = SHARED_KIB[divmod(capability, 10)] << 10
        self.case, self.failures, self.compiled = "", 0, 0
        self._everything, self._verbose, self._only, self._seen = everything, verbose, only, set()
        self._run = JITFunction.run

    def launch(self, kernel, *args, grid, warmup, **options) -> None:
        named = dict(zip(kernel.arg_names, args, strict=False))
        constants = {p.name: named.get(p.name) for p in kernel.params if p.is_constexpr}
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
            self.fail(f"{kernel.__name__}: the grid {grid} is too large")
        types = tuple(value.dtype if isinstance(value, torch.Tensor) else value is None for value in args)
        alike = {name: self._alike(value, constants) for name, value in constants.items()}
        if (key := (kernel.fn, types, repr(alike), repr(options))) in self._seen:
            return
        self._seen.add(key)
        label = f"{kernel.fn.__module__.removeprefix('inferd_kernels.')}.{kernel.__name__} {constants} {options}"
        if any(dtype == torch.uint8 for dtype in types):
            label += " (FP8 pages)"
        if not re.search(self._only, label):
            return
        started = time.process_time()
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # A failure of ptxas prints the whole PTX.
                binary = self._run(kernel, *args, grid=grid, warmup=True, **options)
        except Exception as error:
            return self.fail(f"{label}: does not compile: {' '.join(str(error.__cause__ or error).split())[-300:]}")
        self.compiled += 1
        shared, columns = binary.metadata.shared, getattr(binary.metadata, "tmem_size", 0) or 0
        registers, stack = _usage(binary.asm["cubin"])
        usage = f"{shared} bytes shared, {registers} registers, {stack} bytes spilled"
        if shared > self.room:
            self.fail(f"{label}: needs {shared} bytes of shared memory, and a block has {self.room}")
        elif columns > TENSOR_MEMORY_COLUMNS:
            self.fail(f"{label}: needs {columns} columns of tensor memory")
        elif "wgmma" in binary.asm["ptx"] and (races := overwritten_operands(_dump(binary.asm["cubin"], "-sass"))):
            self.fail(f"{label}: overwrites the operand of a running product, as with {min(races)}")
        elif stack > SPILL_BYTES:
            print(f"spills {self.case} {label}: {usage}", flush=True)
        elif self._verbose:
            print(f"ok {self.case} {label}: {usage}, {time.process_time() - started:.1f} s", flush=True)

    def fail(self, message: str) -> None:
        self.failures += 1
        print(f"FAIL {self.case} {message}", flush=True)

    def _alike(self, value, constants):
        if self._everything or type(value).__name__ != "Layout" or "TILING" not in constants:
            return value
        step = constants["TILING"].words
        return value.kind, value.span, value.block_inputs % step == 0, value.words % step == 0, value.words > step


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _usage(cubin: bytes) -> tuple[int, int]:
    found = re.search(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "--dump-resource-usage"))
    return (int(found[1]), int(found[2])) if found else (-1, -1)


def pretend(capability: int, compiler: Compiler) -> None:
    (major, minor), multiprocessors = divmod(capability, 10), MULTIPROCESSORS[capability]
    properties = {"max_shared_mem": compiler.room, "multiprocessor_count": multiprocessors}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )
    )
    JITFunction.run = lambda kernel, *args, **options: compiler.launch(kernel, *args, **options)
    card = SimpleNamespace(major=major, minor=minor, multi_processor_count=multiprocessors)
    card.shared_memory_per_block_optin = compiler.room
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda._lazy_init = lambda: None
    for name in ("synchronize", "Event", "Stream", "stream", "CUDAGraph", "graph_pool_handle"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.version.cuda = "13.0"
    torch.nn.functional.scaled_mm = lambda x, w, *_, output_dtype: x.new_empty(len(x), w.shape[1], dtype=output_dtype)
    for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast"):
        setattr(dist, name, lambda *_args, **_options: None)


def _cut_layers(text: dict) -> None:
    """Keeps the first layers, up to one of each kind. Where later ones share KV, all stay."""
    if not text.get("num_kv_shared_layers"):
        kinds = text.get("layer_types") or []
        text["num_hidden_layers"] = max(map(kinds.index, kinds), default=0) + 1
        del kinds[text["num_hidden_layers"] :]


def run_case(name: str, settings: dict) -> None:
    if name in CASES:
        shape, own_settings = CASES[name]
        description = shapes.config(shape, tower="text_config" in shapes.SHAPES[shape])
    else:
        description, own_settings = msgspec.json.decode(Path(name).read_bytes()), {}
    _cut_layers(description.get("text_config", description))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(msgspec.json.encode(description))
        config = EngineConfig(model=folder, load_format="dummy", **own_settings | settings)
        source = open_model(config, "cuda")
    plan = make_plan(config, source, "cuda", 40 << 30)
    with contextlib.redirect_stderr(io.StringIO()):  # The progress bar.
        model = source.load("meta", Shard(0, config.tensor_parallel_size))
    with PretendCuda(), torch.inference_mode():
        space = Workspace(model, plan, CUDA, config.attention_backend)
        decoder = Decoder(space)
        warm_up(space, decoder, graphs=True)


def compile_copy_kernel(capability: int, compiler: Compiler) -> None:
    if shutil.which("nvcc") is None:
        return print("copy.cu is skipped, since there is no nvcc")
    constants = ["-DSTEP=3ULL", "-DMULTIPLIER=5ULL", "-DWARP_BYTES=4096"]
    source = ROOT / "kvd/client/copying/copy.cu"
    with tempfile.TemporaryDirectory() as folder:
        command = ["nvcc", "-cubin", f"-arch=sm_{capability}", *constants, str(source), "-o", f"{folder}/copy.cubin"]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        compiler.fail(f"does not compile: {' '.join(result.stderr.split())[:300]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capability", type=lambda text: int(re.sub(r"\D", "", text)), choices=MULTIPROCESSORS)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"a config.json, or of {', '.join(CASES)} (the default)"
    )
    parser.add_argument("--all", action="store_true", help="compile every matrix size, not one for each tiling")
    parser.add_argument("--verbose", action="store_true", help="also print the kernels that fit")
    parser.add_argument("--only", default="", help="compile only the kernels whose line matches this pattern")
    parser.add_argument("--flags", type=msgspec.json.decode, default={}, help="fields of EngineConfig, as JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    compiler = Compiler(arguments.capability, arguments.all, arguments.verbose, arguments.only)
    pretend(arguments.capability, compiler)
    for compiler.case in arguments.cases or CASES:
        try:
            run_case(compiler.case, arguments.flags)
        except Exception:
            compiler.fail(f"the warm-up raised:\n{traceback.format_exc()}")
    if not compiler.compiled:
        compiler.fail("no kernel was compiled; see --only, and unset TRITON_INTERPRET")
    if not arguments.only:
        compiler.case = "copy.cu"
        compile_copy_kernel(arguments.capability, compiler)
    print(f"sm_{arguments.capability}: {compiler.compiled} kernels compiled, {compiler.failures} failures")
    return int(compiler.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
