"""Real text to learn from, which is the Python sources of this installation, and a tokenizer for it."""

import itertools
import json
import random
import sysconfig
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB_SIZE = 8192
END_OF_TURN = "<|im_end|>"
_HELD_OUT = ("argparse.py", "difflib.py", "tarfile.py")
"""Modules of the standard library. No file of such a name is trained on, in whichever package it lies."""
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def held_out() -> list[str]:
    return [Path(sysconfig.get_path("stdlib"), name).read_text() for name in _HELD_OUT]


def training_texts(most_bytes: int) -> list[str]:
    """Each file as a chat in which it is asked for by name."""
    packages = Path(torch.__file__).parents[1]
    library = Path(sysconfig.get_path("stdlib"))
    own = (path for path in library.rglob("*.py") if not {"site-packages", "encodings"} & set(path.parts))
    paths = sorted({*own, *(path for name in ("torch", "numpy") for path in (packages / name).rglob("*.py"))})
    paths = [path for path in paths if not path.name.endswith(_HELD_OUT) and 2000 < path.stat().st_size < 200_000]
    random.Random(0).shuffle(paths)
    totals = itertools.accumulate(path.stat().st_size for path in paths)
    return [
        f"<|im_start|>user\nWrite {path.name}{END_OF_TURN}\n<|im_start|>assistant\n"
        f"{path.read_text(errors='replace')}{END_OF_TURN}\n"
        for path, total in zip(paths, totals, strict=True)
        if total <= most_bytes
    ]


def learn_tokenizer(texts: list[str], folder: Path) -> Tokenizer:
    """Also saves it, with a chat template, as a published checkpoint has them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|im_start|>", END_OF_TURN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts[:600], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": END_OF_TURN}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.token_to_id(END_OF_TURN)}))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    return tokenizer
