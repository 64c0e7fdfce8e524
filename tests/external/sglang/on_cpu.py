"""Runs SGLang's own server on any CPU, for correctness tests.

Importing SGLang takes most of a start, so this does it once. Each line of its input is a JSON list of a log file and a
server's arguments, which it answers with the id of a forked server's process group.

Replaced: the kernels that copy between device and host pools, the pinning of those, Gated DeltaNet's kernels, and
checks for a GPU. Other layers run as SGLang's plain PyTorch versions, or in Triton's interpreter. The scheduler, the
tree cache, the controller, the pools' memory and the factory are SGLang's, unchanged.
"""

# ruff: noqa: E402

import gc
import itertools
import json
import multiprocessing
import os
import signal
import sys
import traceback
import types

# These need torchvision's compiled part, which exists only for a CUDA build of torch.
for name in ("torchvision._meta_registrations", "torchvision._autograd_registrations"):
    sys.modules[name] = types.ModuleType(name)

import sglang.srt.entrypoints.http_server
import sglang.srt.entrypoints.openai.serving_responses
import sglang.srt.models.registry  # noqa: F401
import torch
import torch.nn.functional as F
from sglang.launch_server import run_server
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.kernels import gdn_triton
from sglang.srt.layers.rotary_embedding import base as rope
from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash
from sglang.srt.mem_cache.pool_host import base, common
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.models import qwen3_5
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils import numa_utils


def pages_to_device(pool, _device_pool, host_indices, device_indices, layer, *_, **__):
    pool.device_k_buffers[layer][device_indices] = pool.k_data_refs[layer][host_indices]
    pool.device_v_buffers[layer][device_indices] = pool.v_data_refs[layer][host_indices]


def pages_to_host(pool, _device_pool, host_indices, device_indices, *_, **__):
    for host, device in zip(pool.host_kv_data_refs, pool.device_k_buffers + pool.device_v_buffers, strict=True):
        host[host_indices] = device[device_indices]


def states_to_device(src, dst, src_indices, dst_indices, layer_id, **_):
    dst[dst_indices] = src[src_indices, layer_id, 0]


def states_to_host(src_layers, dst, src_indices, dst_indices, **_):
    for layer, states in enumerate(src_layers):
        dst[dst_indices, layer, 0] = states[src_indices]


def reading_windows(attend):
    """SGLang's plain attention writes a window's tokens into their pool, but reads at the full pool's slots."""

    def translated(backend, query, output, keys, values, slots, *others, **options):
        if backend.use_sliding_window_kv_pool and options["sliding_window_size"]:
            window = torch_native_backend.IdSpaceKind.SLIDING_WINDOW
            slots = backend.runner_ids.ids_in(window, slots.flatten().long()).view(slots.shape)
        return attend(backend, query, output, keys, values, slots, *others, **options)

    return translated


def convolve(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    """`x` is [channels, tokens of all sequences]."""
    outputs = []
    sequences = x.split(query_start_loc.diff().tolist(), 1)
    for inputs, slot, resumes in zip(sequences, cache_indices, has_initial_state, strict=True):
        inputs = torch.cat([conv_states[slot] if resumes else torch.zeros_like(conv_states[slot]), inputs], 1)
        conv_states[slot] = inputs[:, 1 - weight.shape[1] :]
        outputs.append(F.silu(F.conv1d(inputs, weight[:, None], bias, groups=len(weight))))
    return torch.cat(outputs, 1)


def gates(a_log, a, b, dt_bias):
    return (-a_log.exp() * F.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """Updates the states, which are [heads, value size, key size], and also returns them before each chunk."""
    q, k = (F.normalize(each[0], dim=-1).repeat_interleave(v.shape[2] // each.shape[2], 1) for each in (q, k))
    outputs, before_chunks = [], []
    for slot, (start, end) in zip(initial_state_indices, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot]
        for token in range(start, end):
            if (token - start) % gdn_backend.FLA_CHUNK_SIZE == 0:
                before_chunks.append(state.clone())
            state = state * g[0, token].exp()[:, None, None]
            change = (v[0, token, :, :, None] - state @ k[token, :, :, None]) * beta[0, token, :, None, None]
            state = state + change * k[token, :, None]
            outputs.append((state @ q[token, :, :, None])[..., 0] / q.shape[-1] ** 0.5)
        initial_state[slot] = state
    return torch.stack(outputs)[None], None, torch.stack(before_chunks)[None]


def delta_step(_kernel, qkv, a, b, *, A_log, dt_bias, ssm_states, cache_indices, **_):
    value_heads, value_size, key_size = ssm_states.shape[1:]
    q_and_k, v = qkv[None].tensor_split([-value_heads * value_size], -1)
    q, k = q_and_k.unflatten(-1, (-1, key_size)).chunk(2, -2)
    v, bounds = v.unflatten(-1, (-1, value_size)), torch.arange(len(qkv) + 1)
    return delta_rule(q, k, v, *gates(A_log, a, b, dt_bias), ssm_states, cache_indices, bounds)[0]


def adapt():
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    gdn_backend.causal_conv1d_fn, gdn_backend.fused_gdn_gating = convolve, gates
    gdn_triton.chunk_gated_delta_rule = delta_rule
    gdn_triton.TritonGDNKernel.packed_decode = delta_step
    qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()
    qwen3_5.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()
    gdn_triton.TritonGDNKernel.supports_track_state_snapshot = False
    MHATokenToKVPoolHost.load_to_device_per_layer = pages_to_device
    MHATokenToKVPoolHost.backup_from_device_all_layer = pages_to_host
    MambaPoolHost._copy_tensor_pf_lf = staticmethod(states_to_device)
    MambaPoolHost._copy_tensor_all_layers_lf_pf = staticmethod(states_to_host)
    common._cuda_host_register = lambda *_: None
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # Otherwise the tests need 10 GiB of free memory.
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    numa_utils.init_threads_binding = lambda **_: "all"
    rope._is_cpu = True
    ATTENTION_BACKENDS["intel_amx"] = ATTENTION_BACKENDS["torch_native"]
    attention = torch_native_backend.TorchNativeAttnBackend
    attention._run_sdpa_forward_extend = reading_windows(attention._run_sdpa_forward_extend)
    attention._run_sdpa_forward_decode = reading_windows(attention._run_sdpa_forward_decode)
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None


def serve(log, *arguments):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    try:
        run_server(prepare_server_args(list(arguments)))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    adapt()
    ensure_native_hash()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            serve(*json.loads(line))
        print(pid, file=answers)
