"""Finding the folder from which an engine has loaded a model."""

from pathlib import Path

from kvd.client import KvdError

_FIRST_FILES = ("model.safetensors", "consolidated.safetensors", "pytorch_model.bin")


def model_folder(model: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """A local path as it is, and for a hub's name the snapshot that is on this machine. Nothing is downloaded."""
    if Path(model).exists():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    for name in (*_FIRST_FILES, *(f"{name}.index.json" for name in _FIRST_FILES), "config.json"):
        if isinstance(path := try_to_load_from_cache(model, name, download_dir, revision), str):
            return Path(path).parent
    raise KvdError(f"cannot find the weights of {model!r}, whose content kvd's keys must cover; give their folder")
