"""Finds a request's images' sizes and digests, and makes their pixels if the engine asks for them.

The engine asks only for images that no cache covers. So an image that a chat sends again costs one hash of its text,
and is not decoded again, even after a restart.
"""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from inferd.api.core.request import ChatRequest
from inferd.api.decoding import convert
from inferd.api.gate.exchange import Exchange, Pending
from inferd.api.model import TextModel
from inferd.api.settings import ServerSettings
from inferd.engine.messages import EngineInfo, Pixels
from inferd.images import decoding
from inferd.images.fetching import Fetcher
from inferd.images.processing import MediaIoKwargs, Processing, ProcessorKwargs
from inferd.images.sent import SentImage
from inferd.text.errors import InputError
from inferd.text.nesting import check_depth

KNOWN_IMAGES = 1 << 16
_VERSION = 1
"""Of how a file becomes pixels. Raise it when that changes, or prompts will hit what was computed the old way."""
_HASHING_SPEEDUP = 32
"""Beside the other work on a body of the same size."""

T = TypeVar("T")


@dataclass(frozen=True)
class PromptImage:
    rows: int
    columns: int
    digest: bytes
    pixels: Callable[[], Awaitable[Pixels]]


class _Header(NamedTuple):
    file_digest: bytes
    height: int
    width: int
    weight_pixels: int


class ImageReader:
    """Headers are remembered for each `cache_salt`, so timing tells nobody what others have sent."""

    def __init__(self, model: TextModel, engine: EngineInfo, settings: ServerSettings) -> None:
        self.why_none = _why_none(model, engine)
        """Why this server takes no images, if so."""
        self._processing = model.processing
        self._max_tokens = engine.images.max_tokens if engine.images else 0
        self._context_tokens = engine.max_model_len
        self._settings = settings
        self._fetcher = Fetcher(settings.allowed_media_domains, settings.allowed_local_media_path)
        self._headers: OrderedDict[bytes, _Header] = OrderedDict()
        """Only the loop touches them."""

    def then(self, chat: ChatRequest, work: Callable[[list[PromptImage]], T]) -> T | Pending[T]:
        """For a worker. It does the work at once if the chat has no images, and otherwise once they are read."""
        exchange, sizes = Exchange.current(), [len(image.text) for image in chat.images]
        exchange.set_images_aside(sum(sizes[chat.stored_images :]), sum(sizes[: chat.stored_images]))
        if not chat.images:
            return work([])
        processing = self._processing_for(chat)

        async def wait() -> Callable[[], T]:
            return functools.partial(work, await self._read(chat, processing, exchange))

        return Pending(wait)

    def forget(self) -> None:
        self._headers.clear()

    def _processing_for(self, chat: ChatRequest) -> Processing:
        """Refuses all that can be refused without looking at the images."""
        if self.why_none or self._processing is None:
            raise InputError(chat.images[0].place, f"this server takes no images: {self.why_none}", "text_only")
        if len(chat.images) > (most := self._settings.max_images):
            # It begins with vLLM's words, for clients that look for them.
            problem = f"At most {most} image(s) may be provided in one prompt, and this has {len(chat.images)}"
            raise InputError(chat.images[most].place, f"{problem} (--limit-mm-per-prompt)", "too_many_images")
        kwargs, media_io = chat.options.mm_processor_kwargs, chat.options.media_io_kwargs
        if (kwargs or media_io) and not self._settings.trust_request_mm_kwargs:
            field = "mm_processor_kwargs" if kwargs else "media_io_kwargs"
            raise InputError(field, "a request may set this only on a server with --trust-request-mm-kwargs")
        check_depth(kwargs, "mm_processor_kwargs")
        return self._processing.changed(
            convert(kwargs or {}, ProcessorKwargs, "mm_processor_kwargs"),
            convert(media_io or {}, MediaIoKwargs, "media_io_kwargs"),
        )

    async def _read(self, chat: ChatRequest, processing: Processing, exchange: Exchange) -> list[PromptImage]:
        addressed = [image for image in chat.images if image.base64_start is None]
        fetched = await self._fetcher.fetch(addressed, exchange.held.take) if addressed else {}
        files = [
            _File(image, fetched[image.text] if image.base64_start is None else None, exchange) for image in chat.images
        ]
        salt = hashlib.sha256((chat.options.cache_salt or "").encode()).digest()

        def keys() -> list[bytes]:
            """A fetched file is hashed once, however often the chat names it."""
            of_address = {address: b"file" + hashlib.sha256(file).digest() for address, file in fetched.items()}
            return [
                salt + (of_address[each.text] if each.base64_start is None else b"text" + each.text_digest())
                for each in chat.images
            ]

        size_bytes = sum(len(image.text) for image in chat.images) + sum(map(len, fetched.values()))
        keyed = zip(files, await exchange.workers.run(size_bytes // _HASHING_SPEEDUP, keys), strict=True)
        return [self._sized(file, await self._header(file, key), processing) for file, key in keyed]

    def _sized(self, file: "_File", header: _Header, processing: Processing) -> PromptImage:
        try:
            height, width = processing.resized(header.height, header.width)
        except ValueError as error:
            problem = f"the model cannot take an image of {header.width} x {header.height} pixels: {error}"
            raise InputError(file.place, problem, "invalid_image") from None
        rows, columns = height // processing.token_side_pixels, width // processing.token_side_pixels
        # One that the context cannot hold is refused with its prompt, in the words that agents know.
        if self._max_tokens < rows * columns < self._context_tokens:
            problem = f"the image would have {rows * columns} tokens, and this server has room for {self._max_tokens}"
            raise InputError(file.place, f"{problem} (--mm-processor-kwargs)", "image_too_large")
        recipe = (height, width, processing.resample, processing.background, processing.scale_and_shift())
        digest = hashlib.sha256(msgspec.msgpack.encode((_VERSION, header.file_digest, recipe))).digest()
        return PromptImage(rows, columns, digest, functools.partial(file.pixels, header, height, width, processing))

    async def _header(self, file: "_File", key: bytes) -> _Header:
        header = self._headers[key] = self._headers.get(key) or await file.header()
        self._headers.move_to_end(key)
        if len(self._headers) > KNOWN_IMAGES:
            self._headers.popitem(last=False)
        return header


class _File:
    """Each image is a piece of work of its own, so a request with many takes turns with the others."""

    def __init__(self, sent: SentImage, fetched: bytes | None, exchange: Exchange) -> None:
        self.place = sent.place
        self._size_bytes = len(sent.text if fetched is None else fetched)
        self._sent, self._fetched, self._exchange = sent, fetched, exchange

    async def header(self) -> _Header:
        def work() -> _Header:
            file = self._bytes()
            return _Header(hashlib.sha256(file).digest(), *decoding.read_header(file, self.place))

        return await self._exchange.work_on_image(self._size_bytes, work)

    async def pixels(self, header: _Header, height: int, width: int, processing: Processing) -> Pixels:
        def work() -> bytes:
            return decoding.resized_rgb(self._bytes(), self.place, height, width, processing)

        weight = max(header.weight_pixels, height * width, self._size_bytes)
        self._exchange.held.take(size_bytes := height * width * 3)
        try:
            return Pixels(await self._exchange.work_on_image(weight, work), *processing.scale_and_shift())
        finally:
            self._exchange.held.give_back(size_bytes)

    def _bytes(self) -> bytes:
        return self._sent.file() if self._fetched is None else self._fetched


def _why_none(model: TextModel, engine: EngineInfo) -> str | None:
    if engine.images is None:
        return engine.why_no_images
    if model.template is None or not model.template.takes_images:
        return "it has no chat template, or its tokenizer lacks the tokens that config.json names for images"
    return None
