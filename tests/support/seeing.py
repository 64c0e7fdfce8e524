"""Tiny random checkpoints with vision towers, prompts with images, and transformers as their reference."""

import copy
import functools
import hashlib
import json
import re
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from inferd.engine.messages import GivePixels, ImageSpan, Pixels, Sampling
from tests.support import tiny

IMAGE_TOKEN = tiny.VOCAB_SIZE - 1

_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 2,
    "num_position_embeddings": 25,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_GEMMA_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
_REAL_HEADS = {"hidden_size": 144, "head_dim": 72}
_MUTUAL = {"use_bidirectional_attention": "vision", "pad_token_id": 0}
_TEXT_AND_TOWER = {
    "qwen3_5": (tiny.CONFIGS["qwen3_5"], _QWEN_TOWER),
    "qwen3_5_moe": (tiny.CONFIGS["qwen3_5_moe"], _QWEN_TOWER),
    "gemma4": (tiny.CONFIGS["gemma4"] | _MUTUAL, _GEMMA_TOWER | {"standardize": True}),
    "gemma4_e": (tiny.CONFIGS["gemma4_e"] | {"pad_token_id": 3}, _GEMMA_TOWER | {"use_clipped_linears": True}),
    "gemma4_unified": (
        tiny.CONFIGS["gemma4"] | _MUTUAL | {"model_type": "gemma4_unified_text"},
        {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 280},
    ),
    "qwen3_5_wide": (tiny.CONFIGS["qwen3_5_wide"], _QWEN_TOWER | {"hidden_size": 144}),
    "gemma4_wide": (tiny.CONFIGS["gemma4_wide"] | _MUTUAL, _GEMMA_TOWER | _REAL_HEADS | {"standardize": True}),
}
WIDE_NAMES = [name for name in _TEXT_AND_TOWER if name.endswith("_wide")]
NAMES = [name for name in _TEXT_AND_TOWER if name not in WIDE_NAMES]


def _published(name):
    """The 12B's checkpoint has other names than transformers' modules."""
    name = name.replace("embed_vision.multimodal_embedder", "embed_vision")
    return re.sub(r"embed_vision\.(patch_|pos_)", r"vision_embedder.\1", name)


def _blank_model(config):
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.random.fork_rng(devices=[]):
        settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
        return AutoModelForImageTextToText.from_config(settings, dtype=torch.float32).eval()


def _tower_values(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith(("_min", "_max")):
        return (1.5 + 0.2 * noise) * (1 if name.endswith("_max") else -1)
    if name.endswith("bias") or "pos_embed" in name or "position_embedding" in name:
        return 0.3 * noise
    if len(shape) == 1:
        return (1 + 0.2 * noise) * (2 / shape[0] ** 0.5 if "q_norm" in name else 1)
    return noise / shape[1:].numel() ** 0.5


def add_tower(name, folder, image_token=IMAGE_TOKEN, seed=0):
    """Gives the checkpoint in `folder`, which `tiny.write_published` wrote, the tower of that family."""
    config, tower = json.loads((folder / "config.json").read_text()), _TEXT_AND_TOWER[name][1]
    if name.startswith("qwen"):
        tower = tower | {"out_hidden_size": config["text_config"]["hidden_size"]}
    config |= {"vision_config": tower, "image_token_id": image_token}
    stored = {key: value for key, value in load_file(folder / "model.safetensors").items() if "unused" not in key}
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, config["text_config"]["dtype"])
    for key, blank in sorted(_blank_model(config).state_dict().items()):
        if "vis" in key:
            stored[_published(key)] = _tower_values(key, blank.shape, generator).to(dtype)
    save_file({key: value.clone() for key, value in stored.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))


@functools.cache
def checkpoint(name):
    def write(folder):
        text = _TEXT_AND_TOWER[name][0]
        tiny.write_published(text, tiny.random_weights(text), folder)
        add_tower(name, folder)

    return tiny.made_once(f"seeing_{name}", __file__, write)


@functools.cache
def reference(name):
    model = _blank_model(json.loads((checkpoint(name) / "config.json").read_text()))
    stored = load_file(checkpoint(name) / "model.safetensors")
    stored.setdefault("lm_head.weight", stored["model.language_model.embed_tokens.weight"])
    model.load_state_dict({key: stored[_published(key)] for key in model.state_dict()})
    return model.requires_grad_(False)


@dataclass(frozen=True)
class Image:
    """Noise of so many tokens each way."""

    seed: int
    rows: int
    columns: int

    def rgb(self, name):
        side = 32 if name.startswith("qwen") else 48
        return np.random.default_rng(self.seed).integers(
            256, size=(self.rows * side, self.columns * side, 3), dtype="u1"
        )

    def pixels(self, name):
        scale, shift = (2 / 255, -1.0) if name.startswith("qwen") else (1 / 255, 0.0)
        return Pixels(self.rgb(name).tobytes(), (scale,) * 3, (shift,) * 3)


class Prompt:
    """From images, lists of tokens, and lengths of random text."""

    def __init__(self, *parts):
        self.parts, self.tokens, self.spans, self.images = parts, [], [], []
        for part in parts:
            if isinstance(part, Image):
                digest = hashlib.sha256(str(part.seed).encode()).digest()
                self.spans.append(ImageSpan(len(self.tokens), part.rows, part.columns, digest))
                self.images.append(part)
                self.tokens += [IMAGE_TOKEN] * self.spans[-1].tokens
            else:
                self.tokens += part if isinstance(part, list) else [t % IMAGE_TOKEN for t in tiny.prompt(part, part)]


def _processed(name, images):
    """By transformers' processors, but for the 12B, whose own needs torchvision."""
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    arrays = [image.rgb(name) for image in images]
    if name.startswith("qwen"):
        processor = Qwen2VLImageProcessorPil(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        return dict(processor(arrays, do_resize=False, return_tensors="pt"))
    counts = [image.rows * image.columns for image in images]
    if name != "gemma4_unified":
        inputs = Gemma4ImageProcessorPil()(arrays, do_resize=False, return_tensors="pt")
        return {key: inputs[key][:, : 9 * max(counts)] for key in ("pixel_values", "image_position_ids")}
    pixels, places = torch.zeros(len(images), max(counts), 3 * 48 * 48), torch.full((len(images), max(counts), 2), -1)
    for index, (image, array) in enumerate(zip(images, arrays, strict=True)):
        for token, (y, x) in enumerate(np.ndindex(image.rows, image.columns)):
            pixels[index, token] = torch.tensor(array[48 * y : 48 * y + 48, 48 * x : 48 * x + 48]).flatten() / 255
            places[index, token] = torch.tensor([x, y])
    return {"pixel_values": pixels, "image_position_ids": places}


@torch.no_grad()
def _forward(name, tokens, images):
    model, ids = reference(name), torch.tensor([tokens])
    inputs = {"mm_token_type_ids": (ids == IMAGE_TOKEN).int()} | (_processed(name, images) if images else {})
    if name == "gemma4_unified":
        # Left alone, its forward pass lets an image's tokens see each other in global layers too. These are the masks
        # that it generates with when they are made ahead, and vLLM's.
        blank = torch.zeros(1, len(tokens), 1)
        masks = model.create_masks_for_generate(model.config, blank, None, None, None, inputs["mm_token_type_ids"])
        inputs["attention_mask"] = masks
    return model(ids, use_cache=False, **inputs).logits[0].log_softmax(-1)


_logprobs = functools.cache(_forward)


def logprobs(name, prompt, reply=()):
    """transformers' [len(prompt) + len(reply), vocabulary], from one pass."""
    return _logprobs(name, (*prompt.tokens, *reply), tuple(prompt.images))


@torch.no_grad()
def draft_logits(name, prompt, reply):
    """The MTP head's, from transformers' layer, embeddings and rope. Row j - 1 guesses the token after token j."""
    model, seen = reference(name), {}
    text, stored = model.model.language_model, load_file(checkpoint(name) / "model.safetensors")
    with (
        text.layers[0].register_forward_pre_hook(lambda _, x, named: seen.update(named, x=x[0]), with_kwargs=True),
        text.norm.register_forward_hook(lambda _, __, hidden: seen.update(hidden=hidden)),
    ):
        _forward(name, (*prompt.tokens, *reply), prompt.images)

    def loaded(module, prefix):
        module = copy.deepcopy(module)
        module.load_state_dict({key: stored[f"mtp.{prefix}.{key}"] for key in module.state_dict()})
        return module

    embedded = loaded(text.norm, "pre_fc_norm_embedding")(seen["x"][:, 1:])
    x = torch.cat([embedded, loaded(text.norm, "pre_fc_norm_hidden")(seen["hidden"][:, :-1])], -1)
    rope = [table[:, 1:] for table in seen["position_embeddings"]]
    x = loaded(text.layers[-1], "layers.0")(x @ stored["mtp.fc.weight"].T, position_embeddings=rope)
    return model.lm_head(loaded(text.norm, "norm")(x))[0]


class Viewer:
    """Stands in for the server, which gives the pixels that the engine asks for."""

    def __init__(self, name, driver):
        self.name, self.driver, self.prompts, self.asked = name, driver, {}, []
        driver.engine.on_want_pixels = self.give

    def give(self, wanted):
        self.asked.append(image := self.prompts[wanted.id].images[wanted.image])
        self.driver.engine.give_pixels(GivePixels(wanted.id, wanted.image, image.pixels(self.name)))

    def submit(self, prompt, count, **settings):
        settings = {
            "images": prompt.spans,
            "sampling": Sampling(logit_bias={IMAGE_TOKEN: -100}),
            "logprobs": 3,
        } | settings
        self.prompts[request_id := self.driver.submit(prompt.tokens, count, **settings)] = prompt
        return request_id

    def checked(self, request_id, tolerance=1e-3):
        prompt, reply = self.prompts[request_id], self.driver.replies[request_id]
        assert reply.finish == "length"
        expected = logprobs(self.name, prompt, reply.tokens)[len(prompt.tokens) - 1 : -1]
        for got, token, row in zip(reply.logprobs, reply.tokens, expected, strict=True):
            values = torch.tensor([got.chosen, *got.top_values])
            torch.testing.assert_close(values, row[[token, *got.top_tokens]], atol=tolerance, rtol=0)
            assert row[token] >= row[:IMAGE_TOKEN].max() - tolerance
        return reply

    def ask(self, prompt, count=6, tolerance=1e-3, **settings):
        """The reply, which is checked against transformers, and the images that the tower was given for it."""
        self.asked, before = [], self.driver.engine.stats().encoded_images
        request_id = self.submit(prompt, count, **settings)
        self.driver.drain()
        assert self.driver.engine.stats().encoded_images - before == len(self.asked)
        return self.checked(request_id, tolerance), sorted(self.asked, key=prompt.images.index)
