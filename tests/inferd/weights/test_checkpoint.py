"""Reading slices, refusing damaged checkpoints, and the digest of their content."""

import json
import os
import shutil
from queue import SimpleQueue

import pytest
import torch
from safetensors.torch import load_file, save_file

from inferd.errors import StartupError
from inferd.models.shard import Shard
from inferd.weights import staging
from inferd.weights.checkpoint import Checkpoint
from inferd.weights.files import WeightFiles
from inferd.weights.safetensors_file import SafetensorsFile
from inferd.weights.tensors import Stored, normal
from tests.support import tiny
from tests.support.editing import rewrite
from tests.support.model_driver import Driver, source_of

CPU = torch.device("cpu")
UP = "model.language_model.layers.0.mlp.shared_expert.up_proj.weight"
NORM = "model.language_model.norm.weight"
EXPERTS = "model.language_model.layers.0.mlp.experts.gate_up_proj"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.checkpoint("qwen3_5_moe"), tmp_path / "model")


def load(folder, **flags):
    return source_of(folder, **flags).load(CPU, Shard())


def index_of(folder, files):
    (folder / "model.safetensors").rename(folder / "first")
    weight_map = {f"tensor{number}": name for number, name in enumerate(files)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_rank_reads_only_its_rows_in_pieces_that_fit_a_buffer(device, tmp_path, monkeypatch):
    values = torch.randn(100, 40).bfloat16()
    save_file({"w": values}, tmp_path / "file")
    monkeypatch.setattr(staging, "PIECE_BYTES", 7 * 80)
    sizes, read_into = [], SafetensorsFile.read_into
    stored = Stored("w", (100, 40), torch.float32, normal(1), [range(60, 90), range(3, 5)], range(8, 24))
    # The other rank hashes this file.
    with (
        Checkpoint(WeightFiles([tmp_path / "file"]), torch.device(device), Shard(1, 2)) as tensors,
        torch.inference_mode(),
    ):
        monkeypatch.setattr(SafetensorsFile, "read_into", lambda *args: sizes.append(len(args[1])) or read_into(*args))
        assert torch.equal(tensors.read(stored).cpu(), torch.cat([values[60:90], values[3:5]])[:, 8:24].float())
    assert (sum(sizes), max(sizes)) == (32 * 80, 7 * 80)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("piece_rows", [1, 5, 9, 30, 1000])
@pytest.mark.parametrize("columns", [None, range(2, 6)])
def test_experts_of_mixed_types_fill_their_part_of_a_stack_and_no_more(
    device, piece_rows, columns, tmp_path, monkeypatch
):
    values = torch.randn(40, 12, 8).bfloat16()
    save_file({f"{n}.w": v.float() if n in (3, 20, 21) else v for n, v in enumerate(values)}, tmp_path / "file")
    monkeypatch.setattr(staging, "PIECE_BYTES", piece_rows * 32)
    stored = Stored("{}.w", (12, 8), torch.bfloat16, normal(1), [range(5, 12), range(2)], columns, experts=40)
    wanted = torch.cat([values[:, 5:], values[:, :2]], 1)[..., columns or range(8)]
    stack = torch.zeros(40, 11, wanted.shape[-1], dtype=torch.bfloat16, device=device)
    with Checkpoint(WeightFiles([tmp_path / "file"]), torch.device(device), Shard()) as tensors:
        assert torch.equal(tensors.read(stored).cpu(), wanted)
        tensors.read(stored, stack[:, 1:10])
    assert torch.equal(stack.cpu(), torch.nn.functional.pad(wanted, (0, 0, 1, 1)))


@pytest.mark.gpu
def test_a_read_does_not_wait_for_a_busy_gpu_but_a_buffer_waits_for_its_copy(tmp_path, monkeypatch):
    small, large = torch.randn(4, 256), torch.randn(2000, 256)
    save_file({"small": small, "large": large}, tmp_path / "file")
    monkeypatch.setattr(staging, "PIECE_BYTES", 4096)
    stored = [Stored(name, (rows, 256), torch.float32, normal(1)) for name, rows in (("small", 4), ("large", 2000))]
    with Checkpoint(WeightFiles([tmp_path / "file"]), torch.device("cuda"), Shard()) as tensors:
        tensors.read(stored[1])  # The first allocations and launches may wait for the GPU.
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        first = tensors.read(stored[0])
        assert not torch.cuda.current_stream().query()
        second = tensors.read(stored[1])
        assert torch.equal(first.cpu(), small) and torch.equal(second.cpu(), large)


def test_the_head_a_layer_and_the_next_are_read_ahead_once_and_nothing_else_is(tmp_path, monkeypatch):
    names = ["lm_head.weight", *(f"model.layers.{layer}.{leaf}" for layer in (0, 1, 2, 10) for leaf in "ab")]
    names.append("visual.merger.weight")
    save_file({name: torch.full((64,), n, dtype=torch.uint8) for n, name in enumerate(names)}, tmp_path / "file")
    runs, cache = SimpleQueue(), SafetensorsFile.cache
    monkeypatch.setattr(SafetensorsFile, "cache", lambda *args: cache(*args) or runs.put(args[0].read(*args[1:])))
    with Checkpoint(WeightFiles([tmp_path / "file"]), CPU, Shard()) as tensors:
        for name in names[:4]:
            tensors.read(Stored(name, (64,), torch.uint8, normal(1)))
        read = sorted(runs.get(timeout=30) for _ in range(4))
    assert runs.empty() and read == [bytes(64), *(bytes([n] * 64 + [n + 1] * 64) for n in (1, 3, 5))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {UP: None}, rf"lacks the tensor {UP} of shape \[64, 48\]"),
        (lambda old: {UP: old[UP].T.contiguous()}, rf"{UP} in .* has shape \[48, 64\], .* implies \[64, 48\]"),
        (lambda old: {UP: old[UP].to(torch.float8_e4m3fn)}, "up_proj is not stored as float32"),
        (lambda old: {NORM: old[NORM].long()}, rf"{NORM} in .* has type 'I64'"),
        (lambda old: {UP.replace("language_model.", ""): old[UP].clone()}, "stored twice"),
        (lambda old: {UP.replace("weight", "bias"): torch.ones(64)}, "up_proj.bias.*has no use"),
        (lambda old: {UP.replace("layers.0", "layers.4"): torch.ones(1)}, r"layers\.4.*has no use"),
        (lambda old: {EXPERTS: old[EXPERTS].mT.contiguous()}, rf"{EXPERTS} .* \[24, 64\] for each .* \[32, 48\]"),
        (lambda old: {EXPERTS: old[EXPERTS][:5]}, r"lacks the tensor .*experts\.5\.gate_proj"),
        (lambda old: {EXPERTS: old[EXPERTS].repeat(2, 1, 1)}, r"experts\.6\.gate_proj.*has no use"),
        (lambda old: {EXPERTS: old[EXPERTS][0]}, "no stack of experts"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_numbers(change, message, folder):
    rewrite(folder, change)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, 0.5, -1])
def test_a_truncated_file_is_refused_with_both_sizes(kept, folder):
    size = (folder / "model.safetensors").stat().st_size
    kept = int(kept * size) if kept == 0.5 else kept % size
    os.truncate(folder / "model.safetensors", kept)
    with pytest.raises(StartupError, match=rf"truncated: it has {kept:,} bytes and needs \d"):
        load(folder)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"{nonsense", "header .* is not valid"),
        (b'{"w": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]}}', "header .* is not valid"),
        (b'{"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 0]}}', r"0 bytes, which does not fit F32 \[2\]"),
    ],
)
def test_a_broken_header_is_refused(header, message, folder):
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_pointer_or_nothing_in_place_of_weights_is_explained(folder):
    (folder / "model.safetensors").write_text("version of a pointer\noid sha256:0\n")
    with pytest.raises(StartupError, match="git lfs pull"):
        load(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="safetensors only"):
        load(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["first", "second"], "1 of the 2 files .* are missing, first 'second'"),
        (["../model/first"], "not inside the model's folder"),
        (["first", "."], "are missing"),
        ([], "lacks the tensor"),
    ],
)
def test_a_bad_index_is_refused(files, message, folder):
    index_of(folder, files)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_an_index_adds_an_mtp_file_to_the_main_one_without_changing_the_digest(folder):
    expected = Driver(folder, num_speculative_tokens=1).mtp_logits(tiny.prompt(0, 12), 4)
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    head = {name: tensor for name, tensor in stored.items() if name.startswith("mtp.")}
    rewrite(folder, lambda old: dict.fromkeys(head))
    digest = load(folder).weights_digest

    save_file(head, folder / "model_mtp.safetensors")
    file_of = dict.fromkeys(stored, "model.safetensors") | dict.fromkeys(head, "model_mtp.safetensors")
    file_of["model.visual.other"] = "model_visual.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    driver = Driver(folder, num_speculative_tokens=1)
    assert torch.equal(driver.mtp_logits(tiny.prompt(0, 12), 4), expected)
    (folder / "model_mtp.safetensors").unlink()
    assert driver.model.weights_digest == load(folder).weights_digest == digest


def test_a_file_beside_the_main_one_counts_in_the_digest_if_it_holds_the_text_model(folder):
    norm, digests = load_file(folder / "model.safetensors")[NORM].clone(), set()
    rewrite(folder, lambda old: {NORM: None})
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {UP: "model.safetensors", NORM: "b"}})
    )
    for factor in (1, 2):
        save_file({NORM: norm * factor}, folder / "b")
        digests.add(load(folder).weights_digest)
    assert len(digests) == 2


def test_an_index_that_is_left_over_from_shards_is_ignored(folder):
    digest = load(folder).weights_digest
    (folder / "model.safetensors.index.json").write_text('\ufeff{"weight_map": {"lm_head.weight": "gone"}}')
    assert load(folder).weights_digest == digest


def test_an_absent_mtp_head_matters_only_with_drafts(folder):
    rewrite(folder, lambda old: {name: None for name in old if name.startswith("mtp.")})
    assert load(folder).mtp is None
    with pytest.raises(StartupError, match=r"declares an MTP head, but the checkpoint has no mtp\.\*"):
        load(folder, num_speculative_tokens=1)


def test_the_digest_follows_the_content_alone(folder):
    digest = load(tiny.checkpoint("qwen3_5_moe")).weights_digest
    assert load(folder, num_speculative_tokens=2).weights_digest == digest
    index_of(folder, ["first"])
    assert load(folder).weights_digest == digest
    status, data = (folder / "first").stat(), bytearray((folder / "first").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "first").write_bytes(data)
    os.utime(folder / "first", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(folder).weights_digest != digest


def test_a_file_that_changes_during_loading_gets_no_digest(folder):
    with Checkpoint(WeightFiles([folder / "model.safetensors"]), CPU, Shard()) as tensors:
        with open(folder / "model.safetensors", "ab") as file:
            file.write(b" ")
        with pytest.raises(StartupError, match="changed while it was being loaded"):
            tensors.digest()


def test_loading_shows_progress(folder, capsys):
    load(folder)
    assert "Loading weights: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("name", tiny.NAMES)
def test_dummy_weights_repeat_and_answer_by_context(name, tmp_path):
    shutil.copy(tiny.checkpoint(name) / "config.json", tmp_path)
    first, second = (Driver(tmp_path, load_format="dummy") for _ in range(2))
    tokens = tiny.prompt(0, 200)
    logits = first.logits(tokens, [200])[-1]
    assert first.model.weights_digest == second.model.weights_digest
    assert torch.equal(second.logits(tokens, [200])[-1], logits)
    assert (first.logits(tiny.prompt(1, 64) + tokens[64:], [200])[-1] - logits).abs().max() > 0.1
