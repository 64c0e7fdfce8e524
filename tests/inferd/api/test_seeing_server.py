"""From an image's file to the reply: a real server against transformers, cold and after a restart."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.support import seeing
from tests.support.serving.pictures import TOKENS, image_part, picture, reference_processor, seeing_tokenizer, token_ids
from tests.support.serving.server import Kvd, Server

KWARGS = {"max_soft_tokens": 70, "max_pixels": 80_000}
TEMPLATE = "{% for part in messages[0].content %}{{ part.text or 'IMAGE' }}{% endfor %}"


def chat(part, *images):
    return [{"role": "user", "content": [*map(part, images), {"type": "text", "text": "What is in the city? " * 5}]}]


@torch.no_grad()
def reference_logprobs(name, processor, images, reply):
    prompt = processor.apply_chat_template(chat(lambda _: {"type": "image"}, *images), add_generation_prompt=True)
    inputs = processor(images=[images], text=[prompt], add_special_tokens=False, padding=False, return_tensors="pt")
    ids = torch.cat([inputs.pop("input_ids"), torch.tensor([reply])], 1)
    inputs = dict(inputs) | {"attention_mask": None, "mm_token_type_ids": (ids == seeing.IMAGE_TOKEN).int()}
    logits = seeing.reference(name)(ids, use_cache=False, **inputs).logits
    return logits[0, -len(reply) - 1 : -1].log_softmax(-1)[range(len(reply)), reply].tolist()


@pytest.mark.parametrize(("name", "family", "restarts"), [("qwen3_5", "qwen", True), ("gemma4", "gemma", False)])
def test_a_chat_with_images_matches_transformers_and_a_hit_skips_the_tower(tmp_path, name, family, restarts):
    letters = {chr(id): id for id in range(seeing.IMAGE_TOKEN - 2)}
    plain = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(letters, [])))
    template = TEMPLATE.replace("IMAGE", "".join(TOKENS[family].values()) if family == "qwen" else "<|image|>")
    processor, tokenizer = reference_processor(family, template, plain, **KWARGS), seeing_tokenizer(family, plain)
    folder = shutil.copytree(seeing.checkpoint(name), tmp_path / "model")
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | token_ids(family, tokenizer)))
    wide, tall, like_tall = picture(1, 500, 200), picture(2, 90, 130), picture(3, 90, 130)

    def ask(server, *images):
        """The tokens that were cached, and the images that have been encoded so far."""
        answer = server.chat(chat(image_part, *images), 3, logprobs=True, ignore_eos=True)
        logprobs = [each["logprob"] for each in answer.choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(reference_logprobs(name, processor, images, answer.tokens), abs=1e-3)
        server.reset_prefix_cache()
        server.wait_idle()
        return answer.cached_tokens, server.metric("inferd_encoded_images_total")

    with Kvd("--ram", "128M") as kvd:
        flags = ("--kvd", kvd.directory, "--device", "cpu", "--mm-processor-kwargs", json.dumps(KWARGS))
        with Server(folder, *flags) as server:
            assert ask(server, wide, tall) == (0, 2)
            cached, encoded = ask(server, wide, tall)
            assert cached >= 192 and encoded == 2
            cached_of_other, encoded = ask(server, wide, like_tall)
            assert cached_of_other <= 64 and encoded == 3
        if restarts:
            with Server(folder, *flags) as server:
                assert ask(server, wide, tall) == (cached, 0)
