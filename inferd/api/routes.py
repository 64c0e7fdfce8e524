"""What each route does, once the model is loaded."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from inferd.api.chat import ChatReply
from inferd.api.completions import CompletionReply
from inferd.api.generation import Generator, Usage
from inferd.api.metrics import Metrics
from inferd.api.model import TextModel
from inferd.api.replies import Json, Reply
from inferd.api.requests.decoding import Body, check_token_ids, decode_body
from inferd.api.requests.messages import template_input
from inferd.api.requests.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from inferd.api.responses import ApiError, json_response
from inferd.engine.client import EngineClient
from inferd.text.errors import InputError

MAX_BODY_BYTES = 16 << 20
MAX_TOKENIZE_CHARS = 4 << 20

T = TypeVar("T")


class Routes:
    def __init__(
        self, engine: EngineClient, model: TextModel, metrics: Metrics, names: Sequence[str], max_queued: int
    ) -> None:
        self._engine = engine
        self._model = model
        self._metrics = metrics
        self._names = names
        self._generator = Generator(engine, model.tokenizer, metrics, max_queued)
        self._created = int(time.time())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody, ChatReply)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody, CompletionReply)

    async def tokenize(self, request: web.Request) -> web.Response:
        return json_response(await _work_on_body(request, self._tokenize))

    async def detokenize(self, request: web.Request) -> web.Response:
        return json_response(await _work_on_body(request, self._detokenize))

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card(name) for name in self._names]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_name(request.match_info["name"])
        return json_response(self._card(request.match_info["name"]))

    async def health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        text = self._metrics.render(await self._engine.stats())
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        await self._engine.reset_prefix_cache()
        return web.Response()

    async def _generate(
        self, request: web.Request, kind: type[Body], prepare: Callable[[Body, TextModel, Any], Reply]
    ) -> web.StreamResponse:
        arrival_s = time.perf_counter()
        self._generator.check_room(1)
        reply = await _work_on_body(
            request, lambda data: prepare(self._read(data, kind), self._model, self._engine.info)
        )
        usage = Usage()
        pieces = self._generator.run(reply.job, usage, arrival_s)
        return await reply.send(request, reply.body.model or self._names[0], pieces, usage)

    def _tokenize(self, data: bytes) -> Json:
        body = self._read(data, TokenizeBody)
        tokenizer = self._model.need_tokenizer("prompt")
        text, special = body.prompt, body.add_special_tokens is not False
        if text is None:
            chat = template_input(self._read(data, ChatBody), self._model)
            text, special = self._model.need_template().render(chat), bool(body.add_special_tokens)
        if len(text) > MAX_TOKENIZE_CHARS:
            problem = f"the text has {len(text)} characters, and the limit is {MAX_TOKENIZE_CHARS}"
            raise InputError("messages" if body.prompt is None else "prompt", problem)
        ids = tokenizer.encode(text, add_special_tokens=special, cache_salt=body.cache_salt or "")
        spellings = list(map(tokenizer.spelling, ids)) if body.return_token_strs else None
        limit = self._engine.info.max_model_len
        return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": spellings}

    def _detokenize(self, data: bytes) -> Json:
        tokens, tokenizer = self._read(data, DetokenizeBody).tokens, self._model.need_tokenizer("tokens")
        if len(tokens) > (limit := self._engine.info.max_model_len):
            raise InputError("tokens", f"there are {len(tokens)}, and the model's context holds {limit}")
        check_token_ids(tokens, max(tokenizer.size, self._engine.info.vocab_size), "tokens")
        return {"prompt": tokenizer.decode(tokens)}

    def _read(self, data: bytes, kind: type[Body]) -> Body:
        body = decode_body(data, kind)
        if body.model:
            self._check_name(body.model)
        return body

    def _check_name(self, name: str) -> None:
        if name not in self._names:
            message = f"the model {name[:200]!r} does not exist; this server has {self._names[0]!r}"
            raise ApiError(404, message, "model_not_found", "model")

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "inferd"}
        return card | {"max_model_len": self._engine.info.max_model_len}


async def _work_on_body(request: web.Request, work: Callable[[bytes], T]) -> T:
    """Tokenising and compiling schemas can take long, so a thread does it while the loop keeps streaming."""
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0)
        data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes", "body_too_large") from None
    except web.RequestPayloadError:
        raise InputError(None, "the body's transfer or content encoding is broken") from None
    return await asyncio.to_thread(work, data)
