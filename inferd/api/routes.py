"""What each route does, once the model is loaded."""

import functools
import time
from collections.abc import Callable

from aiohttp import web

from inferd.api.core.generation import Generator
from inferd.api.core.images import ImageReader
from inferd.api.core.jobs import Job
from inferd.api.core.prepare import chat_tokens, prepare_chat
from inferd.api.core.request import ChatRequest
from inferd.api.core.sending import Reply, send
from inferd.api.decoding import Body, decode_body
from inferd.api.dialects.chat.reply import ChatReply
from inferd.api.dialects.chat.request import ChatBody, read_chat
from inferd.api.dialects.completions.reply import CompletionReply
from inferd.api.dialects.completions.request import CompletionBody, decode_prompts, prepare_completion
from inferd.api.dialects.messages.body import MessagesBody
from inferd.api.dialects.messages.errors import prompt_too_long
from inferd.api.dialects.messages.reply import MessagesReply
from inferd.api.dialects.messages.request import read_messages
from inferd.api.dialects.responses.body import ResponsesBody
from inferd.api.dialects.responses.reply import ResponseReply
from inferd.api.dialects.responses.request import read_response
from inferd.api.dialects.responses.store import Owner, ResponseStore
from inferd.api.dialects.tokens import DetokenizeBody, TokenizeBody, detokenized, tokenized
from inferd.api.encoding import encode_in_steps, encoded_response
from inferd.api.errors import ApiError
from inferd.api.gate.exchange import Exchange, Pending
from inferd.api.model import TextModel
from inferd.api.monitoring.metrics import Metrics
from inferd.api.settings import ServerSettings
from inferd.api.wire import Json, json_response
from inferd.engine.client import EngineClient
from inferd.text.errors import TooLongError


class Routes:
    def __init__(self, engine: EngineClient, model: TextModel, metrics: Metrics, settings: ServerSettings) -> None:
        self._engine = engine
        self._model = model
        self._names = settings.model_names
        self.generator = Generator(engine, model.tokenizer, metrics, settings)
        self._responses = ResponseStore()
        self._images = ImageReader(model, engine.info, settings)
        self._takes_images = self._images.why_none is None
        self._created = int(time.time())
        engine.on_forget.append(lambda scope: self._images.forget())
        engine.on_forget.append(self._responses.forget)
        if tokenizer := model.tokenizer:
            engine.on_forget.append(lambda scope: tokenizer.forget())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        def begin(body: ChatBody) -> Reply | Pending[Reply]:
            return self._begin(
                read_chat(body), lambda job: ChatReply(body, job, self._model.need_tokenizer("messages"))
            )

        return await self._generate(request, ChatBody, begin, self._takes_images)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody, self._begin_completion, takes_images=False)

    async def responses(self, request: web.Request) -> web.StreamResponse:
        def begin(body: ResponsesBody) -> Reply | Pending[Reply]:
            asked = read_response(body, _owner(body.cache_salt), self._responses)
            return self._begin(
                asked.chat, lambda job: ResponseReply(asked, job, self._responses, self._model.need_tokenizer("input"))
            )

        return await self._generate(request, ResponsesBody, begin, self._takes_images)

    async def count_response_tokens(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> bytes | Pending[bytes]:
            body = self._read(data, ResponsesBody)
            chat = read_response(body, _owner(body.cache_salt), self._responses).chat
            return self._count(chat, lambda ids: {"object": "response.input_tokens", "input_tokens": len(ids)})

        return await self._answer_chat(work)

    async def stored_response(self, request: web.Request) -> web.Response:
        owner = _owner(Exchange.current().salt(request.query.get("cache_salt")))
        return await _answer(lambda _: self._responses.response(owner, request.match_info["id"]))

    async def delete_response(self, request: web.Request) -> web.Response:
        owner = _owner(Exchange.current().salt(request.query.get("cache_salt")))
        self._responses.delete(owner, request.match_info["id"])
        return json_response({"id": request.match_info["id"], "object": "response", "deleted": True})

    async def messages(self, request: web.Request) -> web.StreamResponse:
        def begin(body: MessagesBody) -> Reply | Pending[Reply]:
            return self._begin(read_messages(body), lambda job: MessagesReply(body, job))

        try:
            return await self._generate(request, MessagesBody, begin, self._takes_images)
        except TooLongError as error:
            raise prompt_too_long(error) from None

    async def count_message_tokens(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> bytes | Pending[bytes]:
            return self._count(read_messages(self._read(data, MessagesBody)), lambda ids: {"input_tokens": len(ids)})

        return await self._answer_chat(work)

    async def render_chat(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> bytes | Pending[bytes]:
            return self._count(read_chat(self._read(data, ChatBody)), lambda ids: {"token_ids": ids})

        return await self._answer_chat(work)

    async def render_completions(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> list[Json]:
            job = self._begin_completion(self._read(data, CompletionBody)).job
            return [{"token_ids": each.prompt.tolist()} for each in job.requests[:: job.copies]]

        return await _answer(work)

    async def tokenize(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> bytes | Pending[bytes]:
            body = self._read(data, TokenizeBody)
            answer = functools.partial(tokenized, body, model=self._model, engine=self._engine.info)
            if body.prompt is None:
                return self._count(read_chat(self._read(data, ChatBody)), answer)
            Exchange.current().set_images_aside(0)
            special = body.add_special_tokens is not False
            ids = self._model.encode_for_counting(body.prompt, "prompt", special, body.cache_salt or "")
            return encode_in_steps(answer(ids))

        return await self._answer_chat(work)

    async def detokenize(self, request: web.Request) -> web.Response:
        def work(data: bytes) -> Json:
            return detokenized(self._read(data, DetokenizeBody), self._model, self._engine.info)

        return await _answer(work)

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card(name) for name in self._names]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_name(request.match_info["name"])
        return json_response(self._card(request.match_info["name"]))

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        await self._engine.reset_prefix_cache()
        return web.Response()

    async def _generate(
        self,
        request: web.Request,
        kind: type[Body],
        begin: Callable[[Body], Reply | Pending[Reply]],
        takes_images: bool,
    ) -> web.StreamResponse:
        """The path of every request that generates."""
        exchange = Exchange.current()
        self.generator.check_room(1)
        reply = await exchange.prepare(lambda data: begin(self._read(data, kind)), takes_images)
        for each in reply.job.requests:
            each.tenant, each.sent_salt = exchange.tenant_label(each.cache_salt), exchange.sent_salt(each.cache_salt)
        return await send(request, reply, self.generator.run(reply.job, reply.usage, exchange))

    def _begin_completion(self, body: CompletionBody) -> Reply:
        prompts = decode_prompts(body.prompt, self._engine.info)
        job = prepare_completion(body, prompts, self._model, self._engine.info)
        return CompletionReply(body, prompts, job, self._model.tokenizer)

    def _begin(self, chat: ChatRequest, reply: Callable[[Job], Reply]) -> Reply | Pending[Reply]:
        return self._images.then(chat, lambda images: reply(prepare_chat(chat, self._model, self._engine.info, images)))

    def _count(self, chat: ChatRequest, answer: Callable[[list[int]], Json]) -> bytes | Pending[bytes]:
        return self._images.then(chat, lambda images: encode_in_steps(answer(chat_tokens(chat, self._model, images))))

    async def _answer_chat(self, work: Callable[[bytes], bytes | Pending[bytes]]) -> web.Response:
        return encoded_response(await Exchange.current().prepare(work, self._takes_images))

    def _read(self, data: bytes, kind: type[Body]) -> Body:
        body = decode_body(data, kind)
        body.cache_salt = Exchange.current().salt(body.cache_salt)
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


def _owner(salt: str | None) -> Owner:
    exchange = Exchange.current()
    return Owner(exchange.tenant, salt or "", exchange.tenant_label(salt or ""))


async def _answer(work: Callable[[bytes], object]) -> web.Response:
    """For a route that needs no engine. A worker makes the reply from the body, and encodes it too."""
    return encoded_response(await Exchange.current().prepare(lambda data: encode_in_steps(work(data))))
