import json

import pytest
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend

from inferd.errors import StartupError
from inferd.text.checkpoint import read_generation
from inferd.text.grammars.grammar import Grammar
from inferd.text.grammars.matcher import GrammarCompiler
from inferd.text.tokenizer import Tokenizer
from tests.support.serving.vocabularies import PLAIN_TEMPLATE, QWEN_SPECIAL, VOCAB_SIZE, pretrained
from tests.support.shared import shared_file

HINDI, THAI = "नमस्ते दुनिया, मौसम कैसा है", "สวัสดีครับ วันนี้อากาศดี"
TEXTS = [HINDI, THAI, " it's 12345 <|im_end|>  é\n"]
WORDS_WITH_MARKS = r" ?[\p{L}\p{M}]+|\p{N}|\s+|."


def write_tokenizer(folder, model_type, settings):
    """A vocabulary whose words keep their vowel signs, as Qwen3.5's do."""
    backend = Backend(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS_WITH_MARKS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([HINDI, THAI], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(QWEN_SPECIAL)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return backend


@pytest.mark.parametrize(
    ("model_type", "named_class"),
    [
        *((kind, "Qwen2Tokenizer") for kind in ("qwen3", "qwen3_5", "qwen3_5_text", "qwen3_5_moe_text")),
        ("gemma4", "GemmaTokenizer"),
        ("llama", "LlamaTokenizer"),
        ("llama", "GPT2Tokenizer"),
    ],
)
def test_ids_are_those_of_tokenizer_json_whatever_class_the_settings_name(tmp_path, model_type, named_class):
    backend = write_tokenizer(tmp_path, model_type, {"tokenizer_class": named_class, "eos_token": "<|im_end|>"})
    tokenizer = Tokenizer.load(str(tmp_path))
    assert [tokenizer.encode(text) for text in TEXTS] == [backend.encode(text).ids for text in TEXTS]
    assert [len(tokenizer.encode(text)) for text in (HINDI, THAI)] == [6, 2]
    assert (tokenizer.size, tokenizer.eos_id) == (backend.get_vocab_size(), backend.token_to_id("<|im_end|>"))


@pytest.mark.parametrize(
    ("repository", "eos"),
    [
        ("Qwen--Qwen3.5-35B-A3B", "<|im_end|>"),
        ("community--Qwen3.8-27B-MLX", "<|im_end|>"),
        ("community--Llama-3.1-8B-Instruct-bnb8", "<|eot_id|>"),
        ("google--gemma-4-E2B-it", "<eos>"),
    ],
)
def test_published_settings_name_their_tokens_and_change_no_ids(tmp_path, repository, eos):
    settings = json.loads(shared_file(f"models/published/{repository}/tokenizer_config.json").read_text())
    backend = write_tokenizer(tmp_path, "any", settings)
    tokenizer = Tokenizer.load(str(tmp_path))
    assert [tokenizer.encode(text) for text in TEXTS] == [backend.encode(text).ids for text in TEXTS]
    assert (tokenizer.named_tokens["eos_token"], tokenizer.chat_template) == (eos, settings.get("chat_template"))


def test_tokens_that_only_the_settings_declare_get_their_declared_ids(tmp_path):
    size = write_tokenizer(tmp_path, "qwen3", {}).get_vocab_size()
    declared = {size: {"content": "<think>"}, size + 1: {"content": "<end>", "special": True}}
    templates = [{"name": "rag", "template": "other"}, {"name": "default", "template": "usual"}]
    settings = {"added_tokens_decoder": declared, "eos_token": {"content": "<end>"}, "chat_template": templates}
    write_tokenizer(tmp_path, "qwen3", settings)
    tokenizer = Tokenizer.load(str(tmp_path))
    assert tokenizer.encode("<think><end>") == [size, size + 1]
    assert (tokenizer.eos_id, tokenizer.special_ids & set(declared)) == (size + 1, {size + 1})
    assert tokenizer.chat_template == "usual"


def test_a_tokenizer_in_the_older_files_is_converted(tmp_path):
    pretrained("plain").backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert Tokenizer.load(str(tmp_path)).encode("the weather") == pretrained("plain").encode("the weather")


def test_a_folder_without_a_tokenizer_names_the_flags(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(StartupError, match="--skip-tokenizer-init"):
        Tokenizer.load(str(tmp_path))


def test_files_saved_on_windows_read_the_same(tmp_path):
    pretrained("qwen").save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    (tmp_path / "generation_config.json").write_text('{"top_k": 20}')
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    tokenizer = Tokenizer.load(str(tmp_path))
    assert (tokenizer.chat_template, tokenizer.eos_id) == (PLAIN_TEMPLATE, pretrained("qwen").eos_token_id)
    assert read_generation(str(tmp_path), {})[0].top_k == 20
    assert GrammarCompiler(str(tmp_path), VOCAB_SIZE).matcher(Grammar('start: "a"'), []).masks([]).any()


def test_a_template_in_another_encoding_is_refused_by_name(tmp_path):
    pretrained("qwen").save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(PLAIN_TEMPLATE, encoding="utf-16")
    with pytest.raises(StartupError, match=r"chat_template\.jinja is not UTF-8"):
        Tokenizer.load(str(tmp_path))
