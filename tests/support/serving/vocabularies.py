"""Small tokenizers with the real families' markers, and chat templates for them."""

import functools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.shared import shared_file

VOCAB_SIZE = 400  # Of a model for them: padded, as real ones are.
QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
GEMMA_SPECIAL = [
    *("<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>', "<|tool>", "<tool|>"),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
]
LLAMA_SPECIAL = [
    *("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>")
]
# Each published template, with the tokenizer and the call syntax that go with it.
PUBLISHED = {
    "qwen3": ("qwen", "hermes"),
    "qwen3.5-think": ("qwen", "qwen3_coder"),
    "qwen3.5-nothink": ("qwen", "qwen3_coder"),
    "qwen3.6": ("qwen", "qwen3_coder"),
    "gemma-4-31B-it": ("gemma", "gemma4"),
}
FURTHER_PUBLISHED = {
    "community--Qwen3.8-27B-MLX/chat_template.jinja": ("qwen", "qwen3_coder"),
    "google--gemma-4-E2B-it/chat_template.jinja": ("gemma", "gemma4"),
    "community--Llama-3.1-8B-Instruct-bnb8/tokenizer_config.json": ("llama", "llama3_json"),
}
EVERY_PUBLISHED = PUBLISHED | FURTHER_PUBLISHED
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}"
)
_CORPUS = "the weather in the city is warm and the user asks a question\n\nthe assistant thinks, then calls a function"


def published_template(name):
    text = shared_file(f"models/published/{name}" if "/" in name else f"models/templates/{name}.jinja").read_text()
    return json.loads(text)["chat_template"] if name.endswith(".json") else text


@functools.cache
def pretrained(family):
    """`gemma` has byte fallback. The rest are byte-level: `qwen`, `plain` without its markers, `both`, `llama`."""
    if family == "gemma":
        vocab = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "\n", *map(chr, range(33, 127))]
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("\n", "\n"), ("▁", "a"), ("e", "r")]
        vocab += ["".join(pair) for pair in merges]
        backend = Tokenizer(models.BPE({text: id for id, text in enumerate(vocab)}, merges, byte_fallback=True))
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        backend.add_special_tokens(GEMMA_SPECIAL)
        bos = ("<bos>", backend.token_to_id("<bos>"))
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[bos])
        return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [_CORPUS], trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    )
    if family == "llama":
        backend.add_special_tokens(LLAMA_SPECIAL)
        return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=LLAMA_SPECIAL[0], eos_token="<|eot_id|>")
    backend.add_special_tokens(QWEN_SPECIAL)
    if family == "both":
        backend.add_special_tokens(GEMMA_SPECIAL)
    if family != "plain":
        backend.add_tokens([AddedToken(text, normalized=False) for text in QWEN_PLAIN])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def write_hybrid_model(folder, family, template=None):
    """A tiny Qwen3.5 for `--load-format dummy`, with this family's tokenizer."""
    from tests.support.tiny import CONFIGS

    config = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    text_config = CONFIGS["qwen3_5"] | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 16384}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text_config}))
    pretrained(family).save_pretrained(folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder
