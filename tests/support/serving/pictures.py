"""Image files, tokenizers with the families' tokens for images, and transformers' own processors for them."""

import base64
import io
import json
import types

import msgspec
import numpy as np
from PIL import Image
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from inferd.api.model import TextModel
from inferd.config import EngineConfig
from inferd.engine.messages import ImageSupport
from inferd.images.processing import largest_image_tokens, read_processing
from inferd.text.tokenizer import Tokenizer
from tests.support.serving.scripted import InProcessServer, ScriptedEngine
from tests.support.serving.vocabularies import pretrained

TOKENS = {
    "qwen": {
        "vision_start_token": "<|vision_start|>",
        "image_token": "<|image_pad|>",
        "vision_end_token": "<|vision_end|>",
    },
    "gemma": {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"},
}
# The settings that Qwen3.5 is published with. Gemma's are its processor's defaults.
QWEN_PROCESSOR = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def picture(seed, width=80, height=48):
    """Blocks of random colours, so that any turn or flip shows."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 5, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encoded(image):
    """Of an image, or of a file's bytes."""
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def image_part(image):
    """For a chat completion. A string is the URL itself."""
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def showing(*images, **fields):
    return {"messages": [{"role": "user", "content": list(map(image_part, images))}]} | fields


def seeing_tokenizer(family, plain=None):
    """`plain`, or else the family's small tokenizer, with three more tokens. The image's own comes last."""
    plain, (opening, token, closing) = plain or pretrained(family), TOKENS[family].values()
    backend = Backend.from_str(plain.backend_tokenizer.to_str())
    backend.add_special_tokens([opening, closing, token])
    named = plain.special_tokens_map | {"extra_special_tokens": TOKENS[family]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def token_ids(family, tokenizer):
    """As config.json names them."""
    return {f"{name}_id": tokenizer.convert_tokens_to_ids(text) for name, text in TOKENS[family].items()}


def reference_processor(family, template, plain=None, **kwargs):
    """transformers' processor, with its Pillow back end and without its parts for video and sound."""
    from transformers import Gemma4ImageProcessorPil, Gemma4Processor, Qwen2VLImageProcessorPil, Qwen3VLProcessor

    class ForImages(Qwen3VLProcessor if family == "qwen" else Gemma4Processor):
        def check_argument_for_proper_class(self, name, argument):
            pass

    tokenizer = seeing_tokenizer(family, plain)
    tokenizer.boa_token = tokenizer.eoa_token = ""
    parts = {"tokenizer": tokenizer, "video_processor": types.SimpleNamespace()}
    if family == "qwen":
        parts["image_processor"] = Qwen2VLImageProcessorPil(**json.loads(json.dumps(QWEN_PROCESSOR)) | kwargs)
    else:
        parts |= {"image_processor": Gemma4ImageProcessorPil(**kwargs), "feature_extractor": types.SimpleNamespace()}
    return ForImages(**parts, chat_template=template)


def seeing_server(loop, folder, family, template, kwargs=None, api_keys=(), **settings):
    """A scripted engine that takes images. `kwargs` are those of --mm-processor-kwargs."""
    fields = {"model_type": {"qwen": "qwen3_5", "gemma": "gemma4"}[family], "vision_config": {"patch_size": 16}}
    tokenizer = seeing_tokenizer(family)
    (folder / "config.json").write_text(json.dumps(fields | token_ids(family, tokenizer)))
    trusting = settings.get("trust_request_mm_kwargs", False)
    config = EngineConfig(model=str(folder), mm_processor_kwargs=kwargs or {}, trust_request_mm_kwargs=trusting)
    processing = read_processing(folder, config)
    model = TextModel.load(str(folder), Tokenizer(tokenizer, template), processing=processing)
    support = ImageSupport(
        token_id=processing.token_ids[1],
        token_side_pixels=processing.token_side_pixels,
        max_tokens=min(ScriptedEngine.info.max_model_len, largest_image_tokens(folder, config)),
    )
    engine = ScriptedEngine()
    engine.info = msgspec.structs.replace(engine.info, images=support)
    server = InProcessServer(loop, engine, model, api_keys, **settings)
    server.say("Seen.")
    return server
