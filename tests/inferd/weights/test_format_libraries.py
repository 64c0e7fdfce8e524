"""What each format's own library packs, our loaders read as that library does, and as the tests' quantisers mean it.

`make test` installs the libraries in tests/format-libraries.txt.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import save_file

from inferd.models.builder import replicated
from inferd.models.shard import Shard
from inferd.weights.checkpoint import Checkpoint
from inferd.weights.files import WeightFiles
from inferd.weights.schemes import select_scheme
from tests.support import quantised

pytestmark = pytest.mark.parametrize("shape", [(256, 256), (128, 384)], ids=["square", "wide"])
LIBRARIES = Path(sys.prefix) / "format-libraries"
AUTO_ROUND_STAND_INS = {
    "auto_round": {},
    "auto_round.utils": {"get_packing_device": lambda device=None: torch.device("cpu")},
}


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    assert LIBRARIES.is_dir(), "run `make .venv/format-libraries`"
    monkeypatch.syspath_prepend(LIBRARIES)


@pytest.fixture
def packer(monkeypatch):
    """Imports one file of a library without its packages' __init__, which need GPUs or an old transformers."""

    def stand_in(name, **members):
        vars(module := ModuleType(name)).update(members, __path__=[str(LIBRARIES / name.replace(".", "/"))])
        monkeypatch.setitem(sys.modules, name, module)

    def load(name, stand_ins=None):
        for end in range(1, name.count(".") + 1):
            stand_in(".".join(name.split(".")[:end]))
        for other, members in (stand_ins or {}).items():
            stand_in(other, **members)
        return importlib.import_module(name)

    return load


def random_matrix(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 4, shape[1])


def layer_with(matrix):
    layer = torch.nn.Linear(*matrix.shape[::-1], bias=False)
    layer.weight.data = matrix
    return layer


def loaded(folder, config, stored, shape):
    save_file({f"w.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}, folder / "w.safetensors")
    matrix = replicated("w", *shape)
    with Checkpoint(WeightFiles([folder / "w.safetensors"]), torch.device("cpu"), Shard()) as tensors:
        weight = select_scheme(config, None).format_of(matrix).load(tensors, [matrix], torch.float32)
        tensors.refuse_leftovers(drafts=False)
    return weight.dequantise(torch.float32)


def assert_same_tensors(theirs, ours, *names):
    for name in names:
        assert torch.equal(theirs[name], ours[name]), name


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"])
def test_compressed_tensors(preset, shape, tmp_path):
    from compressed_tensors import compressors
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    scheme, matrix = preset_name_to_scheme(preset, ["Linear"]), random_matrix(shape)
    if preset.startswith("W"):
        packing, compressor = "pack-quantized", compressors.PackedQuantizationCompressor
        settings = scheme.weights.group_size or shape[1], scheme.weights.symmetric, scheme.weights.num_bits
        ours, expected = quantised.to_w4a16(matrix, *settings)
        _, steps, zeros, _ = quantised.round_to_integers(matrix, *settings)
        scales = {"weight_scale": steps.float(), "weight_zero_point": (zeros - 2 ** (settings[2] - 1)).to(torch.int8)}
    elif preset == "NVFP4":
        packing, compressor = "nvfp4-pack-quantized", compressors.NVFP4PackedCompressor
        ours, expected = quantised.to_nvfp4(matrix)
        scales = {"weight_scale": ours["weight_scale"].float(), "weight_global_scale": ours["weight_global_scale"]}
    else:
        packing, compressor = "float-quantized", compressors.FloatQuantizationCompressor
        block = {"FP8": shape, "FP8_DYNAMIC": (1, shape[1]), "FP8_BLOCK": (128, 128)}[preset]
        ours, expected = quantised.to_fp8(matrix, block, torch.float32)
        scales = {"weight_scale": ours["weight_scale_inv"].reshape(1) if preset == "FP8" else ours["weight_scale_inv"]}
    theirs = compressor.compress({"weight": matrix} | scales, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=packing, quantization_status="compressed")
    actual = loaded(tmp_path, config.model_dump(mode="json"), theirs, shape)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
    rounding = 1e-2 if preset == "NVFP4" else 1e-6  # The library decompresses that one to bfloat16.
    torch.testing.assert_close(actual, compressor.decompress(theirs, scheme)["weight"].float(), rtol=rounding, atol=0)
    if preset.startswith("W"):
        assert_same_tensors(theirs, ours, *ours.keys() - {"weight_scale"})


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, True)])
def test_auto_gptq(bits, symmetric, shape, packer, tmp_path):
    library, matrix = packer("auto_gptq.nn_modules.qlinear.qlinear_cuda_old"), random_matrix(shape)
    _, scales, zeros, expected = quantised.round_to_integers(matrix, 128, symmetric, bits)
    theirs = library.QuantLinear(bits, 128, shape[1], shape[0], bias=False)
    theirs.pack(layer_with(expected), scales.float(), zeros.float(), None)
    ours, _ = quantised.to_gptq(matrix, 128, stored_zero=7, symmetric=symmetric, bits=bits)
    assert_same_tensors(theirs.state_dict(), ours, *ours)
    actual = loaded(tmp_path, quantised.gptq_config(128, sym=symmetric, bits=bits), theirs.state_dict(), shape)
    assert torch.equal(actual, expected)
    assert torch.equal(actual.half(), theirs(torch.eye(shape[1])).T.half())


def test_autoawq(shape, packer, tmp_path):
    library = packer("awq.modules.linear.gemm", {"awq.utils.utils": {"get_best_device": lambda: "cpu"}})
    _, scales, zeros, expected = quantised.round_to_integers(random_matrix(shape), 128, symmetric=False)
    theirs = library.WQLinear_GEMM.from_linear(layer_with(expected), 4, 128, scales=scales.T.float(), zeros=zeros.T)
    ours, _ = quantised.to_awq(random_matrix(shape), 128)
    assert_same_tensors(theirs.state_dict(), ours, *ours)
    actual = loaded(tmp_path, quantised.awq_config(128), theirs.state_dict(), shape)
    assert torch.equal(actual, expected)
    assert torch.equal(actual.half(), library.dequantize_gemm(theirs.qweight, theirs.qzeros, theirs.scales, 4, 128).T)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    "packing", ["auto_round", "auto_round:gptqmodel", "auto_round:auto_gptq", "auto_round:auto_awq"]
)
def test_auto_round(packing, symmetric, shape, packer, tmp_path):
    stand_ins = AUTO_ROUND_STAND_INS
    _, scales, zeros, expected = quantised.round_to_integers(random_matrix(shape), 128, symmetric)
    if packing.endswith("awq"):
        library = packer("auto_round.export.export_to_awq.utils", stand_ins)
        theirs = library.WQLinear_GEMM.from_linear(layer_with(expected), 4, 128, scales=scales.T.float(), zeros=zeros.T)
    else:
        library = packer(f"auto_round_extension.torch.qlinear_torch{'_zp' * packing.endswith('auto_gptq')}", stand_ins)
        theirs = library.QuantLinear(4, 128, shape[1], shape[0], bias=False, g_idx=packing.endswith("gptqmodel"))
        theirs.device = "cpu"
        theirs.pack(layer_with(expected), scales.float(), zeros.float(), None)
    config = quantised.auto_round_config(128, sym=symmetric, packing_format=packing)
    assert torch.equal(loaded(tmp_path, config, theirs.state_dict(), shape), expected)


def test_auto_round_in_8_bits(shape, packer, tmp_path):
    _, scales, zeros, expected = quantised.round_to_integers(random_matrix(shape), 128, bits=8)
    library = packer("auto_round_extension.torch.qlinear_torch_zp", AUTO_ROUND_STAND_INS)
    theirs = library.QuantLinear(8, 128, shape[1], shape[0], bias=False)
    theirs.pack(layer_with(expected), scales.float(), zeros.float(), None)
    config = quantised.auto_round_config(128, extra_config={"w": {"bits": 8}})
    assert torch.equal(loaded(tmp_path, config, theirs.state_dict(), shape), expected)


@pytest.fixture
def modelopt(packer):
    stand_ins = {
        "modelopt.torch.quantization.backends.utils": {"fp4_compatible": lambda: False},
        "modelopt.torch.quantization.config": {"QuantizerCfgEntry": dict},
        "modelopt.torch.utils": {"get_unwrapped_name": None, "print_rank_0": None},
        "modelopt.torch.utils.network": {"temporarily_remove_accelerate_hook": None},
        "modelopt.torch.quantization.utils.layerwise_calib": {"LayerActivationCollector": None},
        "modelopt.torch.quantization.utils.shared_input": {},
        "modelopt.torch.quantization.utils.weight_cache": {},
    }
    return lambda name: packer(f"modelopt.torch.quantization.qtensor.{name}", stand_ins)


def test_modelopt_nvfp4(shape, modelopt, tmp_path):
    codes, scales, factor = modelopt("nvfp4_tensor").NVFP4QTensor.quantize(random_matrix(shape), 16)
    stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    actual = loaded(tmp_path, quantised.modelopt_config("NVFP4"), stored, shape)
    expected = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("FP8", {}), ("FP8_PER_CHANNEL_PER_TOKEN", {"axis": 0}), ("FP8_PB_WO", {"block_sizes": {-1: 128, -2: 128}})],
)
def test_modelopt_fp8(algorithm, options, shape, modelopt, tmp_path):
    values, scales = modelopt("fp8_tensor").FP8QTensor.quantize(random_matrix(shape), **options)
    exported = scales[:, None, :, None] if algorithm == "FP8_PB_WO" else scales.squeeze()
    stored = {"weight": values._quantized_data, "weight_scale": exported, "input_scale": torch.tensor(0.1)}
    actual = loaded(tmp_path, quantised.modelopt_config(algorithm), stored, shape)
    assert torch.equal(actual, values.dequantize(scale=scales, block_sizes=options.get("block_sizes")))
