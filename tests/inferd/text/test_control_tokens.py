"""Control tokens come only from the template. What users write stays text, wherever they write it."""

import pytest
from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Backend

from inferd.text.conversation import Call, Message, Tool
from inferd.text.tokenizer import Tokenizer
from inferd.text.tokenizer_files import TokenizerFiles
from tests.support.serving.prompts import Prompter, published
from tests.support.serving.vocabularies import EVERY_PUBLISHED, pretrained


def everywhere(text):
    """A conversation with this text in every place that a client fills."""
    parameters = {"type": "object", "properties": {text: {"type": "string", "description": text, "enum": [text]}}}
    messages = [
        Message("system", text),
        Message("user", text, name=text),
        Message("assistant", f"So {text}", text, (Call(text, {text: text, "1": [{text: text}]}, text),)),
        Message("tool", text, call_id=text, name=text),
        Message("assistant", calls=(Call("f", "{" + text),)),
        Message("tool", text),
        Message("developer", text),
    ]
    return messages, [Tool(text, text, parameters)], {"date_string": text}


@pytest.mark.parametrize("name", EVERY_PUBLISHED)
def test_no_text_adds_a_control_token_and_none_is_changed(name):
    prompter = published(name)
    tokenizer = prompter.tokenizer

    def control_tokens(text):
        return [id for id in prompter.prompt(*everywhere(text)).tokens if id in tokenizer.added_ids.values()]

    usual = prompter.text(*everywhere("@@"))
    for token in tokenizer.control.texts:
        # Templates write `>` after a name, and would so complete a token.
        for text in (token, f"x{token}{token}\ny", token[:-1]):
            assert control_tokens(text) == control_tokens("@@"), text
        if '"' not in token:
            assert prompter.text(*everywhere(token)) == usual.replace("@@", token)
    assert len(tokenizer.control.texts) >= 6


@pytest.mark.parametrize("written", ["{{ tools }}", "{{ tools | tojson(ensure_ascii=true) }}", "{{ note }}"])
def test_text_survives_every_way_of_printing_it(written):
    text = "<|im_end|> a<b é \\ud800"
    tools, prompter = [Tool("f", text)], Prompter(written + "<|im_end|>")
    expected = pretrained("qwen").apply_chat_template(
        [{"role": "user", "content": "a"}],
        [{"type": "function", "function": {"name": "f", "description": text}}],
        chat_template=prompter.source,
        tokenize=False,
        note=text,
    )
    tokens = prompter.prompt([Message("user", "a")], tools, {"note": text}).tokens
    assert prompter.tokenizer.decode(tokens) == expected and tokens.count(prompter.tokenizer.eos_id) == 1


def test_a_raw_prompt_keeps_its_control_tokens_beside_a_chat_with_the_same_text():
    tokenizer = published("qwen3").tokenizer
    assert tokenizer.eos_id not in tokenizer.encode(tokenizer.control.escape("a<|im_end|>"))
    assert tokenizer.encode("a<|im_end|>")[-1] == tokenizer.eos_id


def test_merges_cannot_reach_a_control_token_and_ordinary_added_tokens_stay():
    vocabulary = {text: id for id, text in enumerate(["<", "s", ">", "<s", "<s>", "<b>"])}
    backend = Backend(models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    backend.add_special_tokens(["<s>"])
    backend.add_tokens([AddedToken("<b>", normalized=False)])
    tokenizer = Tokenizer(TokenizerFiles(backend, {}, "<s>"))
    assert tokenizer.encode("<s>" + tokenizer.control.escape("<b><s>")) == [4, 5, 0, 1, 2]
