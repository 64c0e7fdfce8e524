"""Finding a model's files, in a folder or on the Hugging Face hub."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any

import msgspec

from inferd.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_JSON_BYTES = 100 << 20
DOWNLOAD_THREADS = 8


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_json(path: Path, kind: Any) -> Any:
    try:
        if (size_bytes := path.stat().st_size) > MAX_JSON_BYTES:
            raise StartupError(f"{path} has {size_bytes:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid: {error}") from error


class ModelFiles:
    """The folder of a model. Of a hub model it fetches only config.json, until `weight_paths` is called."""

    def __init__(self, model: str) -> None:
        self._repository: str | None = None
        if os.path.isdir(model):
            self.folder = Path(model)
        elif os.path.exists(model) or model.startswith(("/", ".", "~")):
            raise StartupError(f"{model!r} is not a folder; a model is a folder with config.json, or a hub name")
        else:
            self._repository = model
            config = download(model, "config.json")
            if config is None:
                raise StartupError(f"{model!r} is no folder, and its config.json is neither cached nor on the hub")
            self.folder = config.parent

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json", dict[str, Any])

    def weight_paths(self) -> list[Path]:
        if not any(self._has(name) for name in (SINGLE_FILE, INDEX_FILE)):
            _ = self._fetch(SINGLE_FILE) or self._fetch(INDEX_FILE)
        if self._has(SINGLE_FILE):
            return [self.folder / SINGLE_FILE]
        index = self.folder / INDEX_FILE
        if not self._has(INDEX_FILE):
            raise StartupError(
                f"found neither {SINGLE_FILE} nor {INDEX_FILE} for {self._repository or self.folder}; "
                "inferd reads safetensors only (--load-format dummy runs without weights)"
            )
        names = sorted(set(read_json(index, _Index).weight_map.values()))
        for name in names:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts or not name.isprintable():
                raise StartupError(f"{index} names the file {name!r}, which is not inside the model's folder")
        with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            missing = [name for name, found in zip(names, pool.map(self._fetch, names), strict=True) if not found]
        if missing:
            raise StartupError(f"{len(missing)} of the {len(names)} files in {index} are missing, first {missing[0]!r}")
        return [self.folder / name for name in names]

    def _has(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def _fetch(self, name: str) -> bool:
        if self._repository and not self._has(name):
            # A snapshot's folder is named for its commit, so the weights are those of the config already read.
            download(self._repository, name, revision=self.folder.name)
        return self._has(name)


def download(repository: str, name: str, revision: str | None = None) -> Path | None:
    """None if the repository lacks the file, or if it is not cached and the hub is out of reach."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise StartupError(f"{repository!r} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(f"{repository!r} is neither a folder nor a model that the hub shows you") from error
    except Exception as error:  # The hub's client passes on whatever its HTTP and storage libraries raise.
        raise StartupError(f"cannot fetch {name} of {repository!r}: {' '.join(str(error).split())}") from error
