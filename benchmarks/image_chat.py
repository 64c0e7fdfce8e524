"""A chat with screenshots for a model of random weights, with a made-up tokenizer and template to go with it."""

import base64
import io
import json
import random
import re
from pathlib import Path
from typing import Any

import aiohttp
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers

SCREEN = (1920, 1080)
_WORDS = 1000
# The tokens before an image, in its place and after it, by id; then what a template writes for an image.
_GEMMA = {255_999: "<|image>", 258_880: "<|image|>", 258_882: "<image|>"}, "<|image|>"
_QWEN = (
    {248_053: "<|vision_start|>", 248_056: "<|image_pad|>", 248_054: "<|vision_end|>"},
    "<|vision_start|><|image_pad|><|vision_end|>",
)
_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }} {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant {% endif %}"
)


def write_tokenizer(folder: Path) -> None:
    """For the config.json that is there. Each id is a word, so a reply's text tells its tokens."""
    config = json.loads((folder / "config.json").read_text())
    markers, written = _GEMMA if config["model_type"].startswith("gemma") else _QWEN
    special = markers | {1: "<turn>", 2: "<end>"}
    words = {special.get(token, f"w{token}"): token for token in range(config["text_config"]["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("IMAGE", written))


def messages(images: int) -> list[dict[str, Any]]:
    """It ends a few words after its last image, as an agent's does."""
    chat: list[dict[str, Any]] = []
    for _ in range(images):
        image = {"type": "image_url", "image_url": {"url": _screenshot()}}
        chat.append({"role": "assistant", "content": _words(40)})
        chat.append({"role": "user", "content": [image, {"type": "text", "text": _words(3)}]})
    return [{"role": "user", "content": _words(100)}, *chat]


async def encoded_images(url: str) -> int:
    """How often the server's vision tower has run."""
    async with aiohttp.ClientSession() as session, session.get(f"{url}/metrics") as response:
        (count,) = re.findall(r"^inferd_encoded_images_total\S* (\S+)", await response.text(), re.MULTILINE)
    return int(float(count))


def _words(count: int) -> str:
    return " ".join(f"w{token}" for token in random.choices(range(3, _WORDS), k=count))


def _screenshot() -> str:
    image, file = Image.new("RGB", SCREEN, "white"), io.BytesIO()
    draw = ImageDraw.Draw(image)
    for _ in range(300):
        x, y = (random.randrange(side) for side in SCREEN)
        draw.rectangle((x, y, x + 200, y + 30), tuple(random.randbytes(3)))
        draw.text((x, y), _words(6), "black")
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
