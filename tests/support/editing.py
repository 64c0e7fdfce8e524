"""Changes to a copy of a checkpoint."""

import json

from safetensors.torch import load_file, save_file


def rewrite(folder, change):
    """`change` maps the stored tensors to those that replace or join them. None deletes one."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor for name, tensor in (tensors | change(tensors)).items() if tensor is not None}, path)


def reconfigure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
