"""SmolLM2's first published layers, cut small enough to be taken to a machine without a network.

python -m benchmarks.real_weights.smollm2 FOLDER
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 5
PASSAGE_FILE = "passage.json"
_PASSAGE_TOKENS = 4000


@torch.no_grad()
def cut(folder: Path) -> None:
    """The vocabulary keeps the tokens of one passage of Python's language reference, which is saved beside it."""
    text = "\n".join(topics.values())[: 10 * _PASSAGE_TOKENS]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids[:_PASSAGE_TOKENS]
    vocabulary, passage = torch.tensor(ids).unique(return_inverse=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.config.num_hidden_layers, model.config.vocab_size = LAYERS, len(vocabulary)
    small = AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16)
    weights = model.state_dict()
    for name, parameter in small.named_parameters():
        parameter.copy_(weights[name][vocabulary] if "embed_tokens" in name else weights[name])
    small.save_pretrained(folder)
    (folder / PASSAGE_FILE).write_text(json.dumps(passage.tolist()))


if __name__ == "__main__":
    cut(Path(sys.argv[1]))
