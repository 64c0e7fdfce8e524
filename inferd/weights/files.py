"""Finding a model's files, in a folder or on the Hugging Face hub."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Self

import msgspec

from inferd.config import EngineConfig
from inferd.errors import StartupError
from inferd.weights.names import part_of

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_JSON_BYTES = 100 << 20
DOWNLOAD_THREADS = 8
_SETTINGS_FILES = (
    *("config.json", "hf_quant_config.json", "generation_config.json"),
    *("processor_config.json", "preprocessor_config.json"),
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "config.json")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_text(path: Path) -> str:
    try:
        if (size_bytes := path.stat().st_size) > MAX_JSON_BYTES:
            raise StartupError(f"{path} has {size_bytes:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path, kind: Any) -> Any:
    text = read_text(path)
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        # msgspec names a byte, which no editor shows.
        cause, found, offset = str(error).removesuffix(")").rpartition("(byte ")
        line = text.encode().count(b"\n", 0, int(offset)) + 1 if found and offset.isdigit() else None
        raise StartupError(f"{path} is not valid: {f'{cause}(line {line})' if line else error}") from error


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """A JSON file that a model may lack, in which case it is empty."""
    return read_json(folder / name, dict[str, Any]) if os.path.isfile(folder / name) else {}


@dataclass(frozen=True)
class WeightFiles:
    identifying: list[Path]
    """The files whose content identifies the model in cache keys."""
    others: list[Path] = field(default_factory=list)
    """Further files that are read and not hashed, such as one with the MTP head, which changes no answer."""


class ModelFiles:
    """The folder of a model. A hub model's files all come from one commit, and are fetched when they are asked for."""

    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self._name, self._snapshot = name, None
        if os.path.isdir(name):
            self.folder = Path(name)
        elif os.path.exists(name) or name.startswith(("/", ".", "~")):
            raise StartupError(f"{name!r} is not a folder; a model is a folder with config.json, or a hub name")
        else:
            from inferd.weights.hub import Snapshot  # The hub's client is slow to import.

            self._snapshot = Snapshot(name, revision, download_dir)
            self.folder = self._snapshot.folder
        self.commit = self._snapshot.commit if self._snapshot else None

    @classmethod
    def of_model(cls, config: EngineConfig) -> Self:
        return cls(config.model, config.revision, config.download_dir)

    @classmethod
    def of_tokenizer(cls, config: EngineConfig) -> Self:
        name = config.tokenizer or config.model
        return cls(
            name, config.tokenizer_revision or (config.revision if name == config.model else None), config.download_dir
        )

    def with_settings(self) -> Path:
        """The folder, with the config, the sampling defaults and the settings for images in it."""
        self._fetch(_SETTINGS_FILES)
        return self.folder

    def with_tokenizer(self) -> Path:
        """The folder, with the tokenizer and the chat template in it."""
        if "tokenizer.json" in self._fetch(_TOKENIZER_FILES):
            self._fetch(_OLDER_TOKENIZER_FILES)
        return self.folder

    def weights(self, drafts: bool) -> WeightFiles:
        """`drafts` asks for the MTP head too."""
        file_of = self._index()
        identifying, drafting = set(file_of.values()), set[str]()
        if SINGLE_FILE in identifying:
            # Files beside the main one hold towers or an MTP head, which must neither be needed nor change the keys.
            identifying = {SINGLE_FILE} | {file for name, file in file_of.items() if part_of(name) == "text"}
            drafting = {file for name, file in file_of.items() if drafts and part_of(name) == "mtp"} - identifying
        elif not self._fetch([SINGLE_FILE]):
            identifying = {SINGLE_FILE}  # As in transformers, an index that does not list it is a leftover.
        elif not self._has(INDEX_FILE):
            raise StartupError(
                f"found neither {SINGLE_FILE} nor {INDEX_FILE} for {self._name}{self._offline_remark()}; "
                "inferd reads safetensors only (--load-format dummy runs without weights)"
            )
        self._require(sorted(identifying | drafting))
        if self._snapshot and not self._snapshot.is_remembered:
            self.with_settings()
            self.with_tokenizer()
            self._snapshot.remember()
        return WeightFiles(*([self.folder / name for name in sorted(part)] for part in (identifying, drafting)))

    def of_tower(self, files: WeightFiles) -> list[Path]:
        """The files with tensors of the vision tower that are not among those that identify the model."""
        if SINGLE_FILE not in (file_of := self._index()).values():
            return []
        names = {file for name, file in file_of.items() if part_of(name) == "vision"}
        further = sorted(name for name in names if self.folder / name not in files.identifying)
        self._require(further)
        return [self.folder / name for name in further]

    def _index(self) -> dict[str, str]:
        """Each tensor's file. A model may have no index."""
        return {} if self._fetch([INDEX_FILE]) else read_json(self.folder / INDEX_FILE, _Index).weight_map

    def _require(self, names: list[str]) -> None:
        index = self.folder / INDEX_FILE
        for name in names:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts or not name.isprintable():
                raise StartupError(f"{index} names the file {name!r}, which is not inside the model's folder")
        if missing := self._fetch(names):
            raise StartupError(
                f"{len(missing)} of the {len(names)} files in {index} are missing, first {missing[0]!r}"
                + self._offline_remark()
            )

    def _has(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def _fetch(self, names: Iterable[str]) -> list[str]:
        """Returns the names that the model lacks."""
        absent = [name for name in names if not self._has(name)]
        if self._snapshot:
            with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
                list(pool.map(self._snapshot.fetch, absent))
        return [name for name in absent if not self._has(name)]

    def _offline_remark(self) -> str:
        if not (self._snapshot and self._snapshot.offline_cause):
            return ""
        others = sorted({path.parent.name for path in self.folder.parent.glob("*/*.safetensors")} - {self.commit})
        remedy = f"; --revision can name another cached commit: {', '.join(others)}" if others else ""
        return f" (only the cached commit {self.commit} was searched, since {self._snapshot.offline_cause}{remedy})"
