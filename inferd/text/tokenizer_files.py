"""Reads a checkpoint's tokenizer.

tokenizer.json is taken as it stands. transformers rebuilds it from the class that the settings name, and that class
may split text by another rule than the one the model learnt: Qwen3.5 names `Qwen2Tokenizer`, which tears the vowel
signs off Hindi and Thai letters.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from inferd.errors import StartupError
from inferd.weights.files import ModelFiles, read_settings, read_text


@dataclass(frozen=True)
class TokenizerFiles:
    """The fields have the names that a transformers tokenizer gives them, so one of those can stand in."""

    backend_tokenizer: Backend
    special_tokens_map: dict[str, str]
    """The tokens that templates know by name, such as `bos_token`."""
    chat_template: str | None


class _Added(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    added_tokens_decoder: dict[int, _Added] | None = None
    chat_template: str | list[_NamedTemplate] | None = None


def read_tokenizer(source: str) -> TokenizerFiles:
    """`source` is a folder or a hub name. Raises `StartupError`."""
    try:
        return _read(ModelFiles(source).with_tokenizer())
    except StartupError:
        raise
    except Exception as error:  # The tokenizers library raises plain exceptions.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"cannot load a tokenizer from {source!r}: {cause}\n"
            "Name one with --tokenizer, or serve token ids alone with --skip-tokenizer-init."
        ) from error


def _read(folder: Path) -> TokenizerFiles:
    fields = read_settings(folder, "tokenizer_config.json")
    settings = msgspec.convert(fields, _Settings, str_keys=True)
    if settings.added_tokens_decoder is None:
        fields |= read_settings(folder, "special_tokens_map.json")
    if (path := folder / "tokenizer.json").is_file():
        backend, named = Backend.from_str(read_text(path)), _named_tokens(fields)
        _add_declared_tokens(backend, settings.added_tokens_decoder or {}, named)
    else:
        backend, named = _convert(folder)

    template = settings.chat_template
    if (path := folder / "chat_template.jinja").is_file():
        template = read_text(path)
    elif isinstance(template, list):
        template = next((each.template for each in template if each.name == "default"), None)
    return TokenizerFiles(backend, named, template)


def _named_tokens(fields: dict[str, Any]) -> dict[str, str]:
    if isinstance(extra := fields.get("extra_special_tokens"), dict):
        fields = extra | fields
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in fields.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _add_declared_tokens(backend: Backend, declared: dict[int, _Added], named: dict[str, str]) -> None:
    """The settings may declare tokens that tokenizer.json does not list as added. None of its own ids changes."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for id, token in sorted(declared.items()):
        known_id = backend.token_to_id(token.content)
        if token.content not in present and id == (backend.get_vocab_size() if known_id is None else known_id):
            backend.add_tokens([AddedToken(**msgspec.structs.asdict(token))])
            present.add(token.content)
    backend.add_special_tokens([text for text in {*named.values()} - present if backend.token_to_id(text) is not None])


def _convert(folder: Path) -> tuple[Backend, dict[str, str]]:
    """Builds a tokenizer from the older files, such as vocab.json with merges.txt."""
    from transformers import AutoTokenizer

    converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    backend = converted.backend_tokenizer
    # From a folder with a config alone, transformers makes a tokenizer that has no vocabulary.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + 1:
        raise ValueError("it has no tokenizer files")
    return backend, converted.special_tokens_map
