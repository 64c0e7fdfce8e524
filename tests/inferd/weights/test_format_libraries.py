"""Our loaders and the tests' quantisers against the formats' own libraries, which are not dependencies.

`make test` installs those in tests/format-libraries.txt.
"""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from inferd.models.builder import replicated
from inferd.models.shard import Shard
from inferd.weights.checkpoint import Checkpoint
from inferd.weights.files import WeightFiles
from inferd.weights.formats import select_scheme
from tests.support.quantised import fp8_config, gptq_config, nvfp4_config, to_fp8, to_gptq, to_nvfp4

pytestmark = pytest.mark.parametrize("shape", [(256, 256), (128, 384)], ids=["square", "wide"])


LIBRARIES = Path(sys.prefix) / "format-libraries"


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    assert LIBRARIES.is_dir(), "run `make .venv/format-libraries`"
    monkeypatch.syspath_prepend(LIBRARIES)


def random_matrix(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 4, shape[1])


def loaded(folder, config, stored, shape):
    save_file({f"w.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}, folder / "w.safetensors")
    matrix = replicated("w", *shape)
    with Checkpoint(WeightFiles([folder / "w.safetensors"]), torch.device("cpu"), Shard()) as tensors:
        weight = select_scheme(config, None).format_of(matrix).load(tensors, [matrix], torch.float32)
    return weight.dequantise(torch.float32)


def test_nvfp4_packed_by_compressed_tensors(shape, tmp_path):
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, matrix = preset_name_to_scheme("NVFP4", ["Linear"]), random_matrix(shape)
    ours, expected = to_nvfp4(matrix)
    scales = {"weight_scale": ours["weight_scale"].float(), "weight_global_scale": ours["weight_global_scale"]}
    theirs = NVFP4PackedCompressor.compress({"weight": matrix} | scales, scheme)
    config = nvfp4_config(config_groups={"group_0": scheme.model_dump(mode="json")})
    actual = loaded(tmp_path, config, theirs, shape)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
    # The library decompresses to bfloat16.
    torch.testing.assert_close(
        actual, NVFP4PackedCompressor.decompress(theirs, scheme)["weight"].float(), rtol=1e-2, atol=0
    )


def test_gptq_packed_by_auto_gptq(shape, tmp_path):
    # The package's __init__ needs an old transformers. The file with the packer does not.
    path = LIBRARIES / "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py"
    spec = importlib.util.spec_from_file_location("auto_gptq_packer", path)
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))

    ours, expected = to_gptq(random_matrix(shape), group=128, stored_zero=7)
    source = torch.nn.Linear(shape[1], shape[0], bias=False)
    source.weight.data = expected
    theirs, scales = library.QuantLinear(4, 128, shape[1], shape[0], bias=False), ours["scales"].T.float()
    theirs.pack(source, scales, torch.full_like(scales, 8), None)
    assert all(torch.equal(theirs.state_dict()[name], ours[name]) for name in ("qweight", "qzeros", "g_idx"))
    assert torch.equal(loaded(tmp_path, gptq_config(128), theirs.state_dict(), shape), theirs(torch.eye(shape[1])).T)


def test_block_fp8_dequantised_by_compressed_tensors(shape, tmp_path):
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme

    stored, _ = to_fp8(random_matrix(shape), scale_dtype=torch.float32)
    arguments = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).weights
    expected = dequantize(stored["weight"], stored["weight_scale_inv"], args=arguments)
    assert torch.equal(loaded(tmp_path, fp8_config(), stored, shape), expected)
