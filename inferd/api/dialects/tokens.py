"""`/tokenize` and `/detokenize`."""

from inferd.api.core.request import Addressed
from inferd.api.decoding import check_token_ids
from inferd.api.model import TextModel
from inferd.api.wire import Json
from inferd.engine.messages import EngineInfo
from inferd.text.errors import InputError


class TokenizeBody(Addressed, kw_only=True):
    """Has a `prompt`, or else is read again as a chat."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Addressed, kw_only=True):
    tokens: list[int]


def tokenized(body: TokenizeBody, ids: list[int], model: TextModel, engine: EngineInfo) -> Json:
    spellings = list(map(model.need_tokenizer("prompt").spelling, ids)) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": engine.max_model_len, "tokens": ids, "token_strs": spellings}


def detokenized(body: DetokenizeBody, model: TextModel, engine: EngineInfo) -> Json:
    tokenizer = model.need_tokenizer("tokens")
    if len(body.tokens) > engine.max_model_len:
        raise InputError(
            "tokens", f"there are {len(body.tokens)}, and the model's context holds {engine.max_model_len}"
        )
    check_token_ids(body.tokens, max(tokenizer.size, engine.vocab_size), "tokens")
    return {"prompt": tokenizer.decode(body.tokens)}
