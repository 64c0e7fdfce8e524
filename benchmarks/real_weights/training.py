"""Trains a small Qwen3.5 with its MTP head, from transformers' modules, and saves it in the published layout."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

from benchmarks.real_weights import corpus

DRAFTS = 3
_HIDDEN, _LAYERS = 512, 8
_TEXT_CONFIG: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": corpus.VOCAB_SIZE,
    "hidden_size": _HIDDEN,
    "intermediate_size": 2048,
    "num_hidden_layers": _LAYERS,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (_LAYERS // 4),
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "max_position_embeddings": 16_384,
    "mtp_num_hidden_layers": 1,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
CONFIG = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "text_config": _TEXT_CONFIG}
_LEARNING_RATE = 3e-3
_LONG_SHARE = 0.15
"""So much of the time, at the end, goes to sequences as long as those that are served."""
_DRAFT_LOSS_WEIGHT = 0.2


class MtpHead(nn.Module):
    """Its parameters have the names of the published `mtp.*` tensors."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Qwen3_5RMSNorm(_HIDDEN) for _ in range(3))
        self.fc = nn.Linear(2 * _HIDDEN, _HIDDEN, bias=False)
        self.layers = nn.ModuleList([Qwen3_5DecoderLayer(config, _LAYERS - 1)])

    def forward(self, embedded: Tensor, hidden: Tensor, cos_sin: tuple[Tensor, Tensor]) -> Tensor:
        pair = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1)
        return self.norm(self.layers[0](self.fc(pair).float(), position_embeddings=cos_sin))


def train(folder: Path, device: str, seconds: float, context_tokens: int) -> dict[str, float]:
    """Returns figures of the run. On a CPU, which only tries this script out, text and batches are tiny."""
    text_bytes, short_batch, long_batch = (40 << 20, (16, 2048), (3, context_tokens))
    if device == "cpu":
        text_bytes, short_batch, long_batch = 1 << 20, (1, 128), (1, 256)
    texts = corpus.training_texts(text_bytes)
    encodings = corpus.learn_tokenizer(texts, folder).encode_batch_fast(texts)
    stream = torch.from_numpy(np.concatenate([encoding.ids for encoding in encodings])).to(device)

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    model = _blank_model().to(device)
    head = MtpHead(model.config).to(device)
    _give_long_memories(model)
    optimisers = _optimisers(model, head)
    steps, tokens, started_s = 0, 0, time.monotonic()
    while (done := (time.monotonic() - started_s) / seconds) < 1:
        rows, length = long_batch if done > 1 - _LONG_SHARE else short_batch
        starts = torch.randint(len(stream) - length - DRAFTS - 1, (rows, 1), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            losses = _losses(model, head, stream[starts + torch.arange(length + DRAFTS + 1, device=device)])
        (losses[0] + _DRAFT_LOSS_WEIGHT * losses[1:].sum()).backward()
        nn.utils.clip_grad_norm_([*model.parameters(), *head.parameters()], 1.0)
        steps, tokens = steps + 1, tokens + rows * length
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(steps / 20, 1, 2 * (1 - done))
            optimiser.step()
            optimiser.zero_grad()
        if steps % 50 == 1:
            print(
                f"step {steps}: loss of the model and each draft {losses.detach().cpu().numpy().round(2)}", flush=True
            )
    torch.set_float32_matmul_precision("highest")
    _save(model, head, folder)
    parameters = sum(parameter.numel() for module in (model, head) for parameter in module.parameters())
    return {"parameters": parameters, "steps": steps, "tokens": tokens, "corpus_tokens": len(stream)}


def reference(folder: Path) -> nn.Module:
    """transformers' model with the saved weights, in float32."""
    model, stored = _blank_model(), load_file(folder / "model-00001-of-00002.safetensors")
    model.load_state_dict({name.replace(".language_model.", "."): tensor for name, tensor in stored.items()})
    return model.eval()


def _blank_model() -> Any:
    config = AutoConfig.for_model(**json.loads(json.dumps(_TEXT_CONFIG)))
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


@torch.no_grad()
def _give_long_memories(model: nn.Module) -> None:
    """As transformers starts them, states fade within a token or two, and a wrong snapshot would hardly show."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.logspace(-3.5, -0.5, len(parameter)).log())


def _optimisers(model: nn.Module, head: nn.Module) -> list[torch.optim.Optimizer]:
    """Muon learns far more than Adam in a few hundred steps, but is meant for the layers' matrices alone."""
    matrices, others = [], []
    for name, parameter in (*model.named_parameters(), *head.named_parameters()):
        is_matrix = parameter.ndim == 2 and min(parameter.shape) >= 128 and "layers." in name
        (matrices if is_matrix else others).append(parameter)
    return [
        torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0),
    ]


def _losses(model: Any, head: MtpHead, tokens: Tensor) -> Tensor:
    """Of the model, and then of each draft, which starts from the hidden states of the one before."""
    length = tokens.shape[1] - DRAFTS - 1
    hidden = model.model(tokens[:, :length], use_cache=False).last_hidden_state
    cos_sin = model.model.rotary_emb(hidden, torch.arange(length, device=tokens.device).expand(3, 1, -1))
    losses = []
    for depth in range(DRAFTS + 1):
        if depth:
            hidden = head(model.model.embed_tokens(tokens[:, depth : depth + length]), hidden, cos_sin)
        targets = tokens[:, depth + 1 : depth + 1 + length]
        losses.append(functional.cross_entropy(model.lm_head(hidden).flatten(0, 1), targets.flatten()))
    return torch.stack(losses)


def _save(model: nn.Module, head: nn.Module, folder: Path) -> None:
    shards = [
        {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in model.state_dict().items()},
        {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()},
    ]
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensor.bfloat16().cpu() for name, tensor in shard.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=1))
