"""What each route does, once the model is loaded."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from inferd.api.core.generation import Generator
from inferd.api.core.jobs import Job
from inferd.api.core.prepare import chat_tokens, prepare_chat
from inferd.api.core.request import ChatRequest
from inferd.api.core.sending import Reply, send
from inferd.api.decoding import Body, decode_body
from inferd.api.dialects.chat.reply import ChatReply
from inferd.api.dialects.chat.request import ChatBody, read_chat
from inferd.api.dialects.completions.reply import CompletionReply
from inferd.api.dialects.completions.request import CompletionBody, decode_prompts, prepare_completion
from inferd.api.dialects.tokens import DetokenizeBody, TokenizeBody, detokenized, tokenized
from inferd.api.errors import ApiError
from inferd.api.metrics import Metrics
from inferd.api.model import TextModel
from inferd.api.wire import Json, json_response
from inferd.engine.client import EngineClient
from inferd.text.errors import InputError

MAX_BODY_BYTES = 16 << 20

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
        def begin(body: ChatBody) -> Reply:
            return ChatReply(body, self._prepare(read_chat(body)), self._model.need_tokenizer("messages"))

        return await self._generate(request, ChatBody, begin)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        def begin(body: CompletionBody) -> Reply:
            prompts = decode_prompts(body.prompt, self._engine.info.vocab_size)
            job = prepare_completion(body, prompts, self._model, self._engine.info)
            return CompletionReply(body, prompts, job, self._model.tokenizer)

        return await self._generate(request, CompletionBody, begin)

    async def tokenize(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> Json:
            body = self._read(data, TokenizeBody)
            if body.prompt is None:
                ids = chat_tokens(read_chat(self._read(data, ChatBody)), self._model)
            else:
                special = body.add_special_tokens is not False
                ids = self._model.encode_for_counting(body.prompt, "prompt", special, body.cache_salt or "")
            return tokenized(body, ids, self._model, self._engine.info)

        return json_response(await _work_on_body(request, work))

    async def detokenize(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> Json:
            return detokenized(self._read(data, DetokenizeBody), self._model, self._engine.info)

        return json_response(await _work_on_body(request, work))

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
        self, request: web.Request, kind: type[Body], begin: Callable[[Body], Reply]
    ) -> web.StreamResponse:
        """The path of every request that generates."""
        arrival_s = time.perf_counter()
        self._generator.check_room(1)
        reply = await _work_on_body(request, lambda data: begin(self._read(data, kind)))
        return await send(request, reply, self._generator.run(reply.job, reply.usage, arrival_s))

    def _prepare(self, chat: ChatRequest) -> Job:
        return prepare_chat(chat, self._model, self._engine.info)

    def _read(self, data: bytes, kind: type[Body]) -> Body:
        body = decode_body(data, kind)
        body.model = body.model or self._names[0]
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
