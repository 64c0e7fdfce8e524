"""Times streamed requests against any OpenAI-compatible server."""

import statistics
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from inferd.bench.errors import BenchError, RefusedError
from kvd.printable import printable

_CONNECT_TIMEOUT_S = 10.0
_SILENCE_TIMEOUT_S = 3600.0


class _Error(msgspec.Struct):
    message: str


class _Failure(msgspec.Struct):
    error: _Error


@dataclass
class Timing:
    """One reply. Times count from the moment of sending, when the body was already encoded."""

    arrivals_s: list[float] = field(default_factory=list)
    """One for each chunk that carried output."""
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    """Only with `return_token_ids`, or from an inferd that has no tokenizer."""
    logprobs: list[float] = field(default_factory=list)
    """Only for a request that asks for them."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cached_by_tier: dict[str, int] = field(default_factory=dict)
    hit_end: str = ""
    """Why inferd's hit was no longer."""

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0]

    @property
    def inter_token_s(self) -> float | None:
        """The mean. None for a reply of one token."""
        return (self.arrivals_s[-1] - self.first_token_s) / (self.output_tokens - 1) if self.output_tokens > 1 else None

    def add(self, chunk: dict[str, Any], arrival_s: float) -> None:
        if "error" in chunk:
            raise BenchError(f"the server failed within a reply: {chunk['error']!r}")
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            self.text += choice.get("text") or delta.get("content") or ""
            self.tokens += choice.get("token_ids") or ()
            scores = choice.get("logprobs") or {}
            self.logprobs += scores.get("token_logprobs") or [entry["logprob"] for entry in scores.get("content") or ()]
            # Some servers send the role at once, before any token.
            if not delta.get("role") or choice.get("finish_reason") or any(v for k, v in delta.items() if k != "role"):
                self.arrivals_s.append(arrival_s)
        if usage := chunk.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            self.prompt_tokens, self.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = details.get("cached_tokens") or 0
            self.cached_by_tier = details.get("cached_tokens_by_tier") or {}
            self.hit_end = (details.get("hit_end") or {}).get("reason", "")


class Endpoint:
    """Use it with `async with`. Replies are greedy and run to their full length."""

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        """`model` defaults to the first that the server lists."""
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    async def __aenter__(self) -> Self:
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=_SILENCE_TIMEOUT_S)
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(headers=self._headers, timeout=timeout, connector=connector)
        try:
            if self.model is None:
                async with self._request("GET", "/v1/models") as response:
                    self.model = msgspec.json.decode(await response.read())["data"][0]["id"]
        except BaseException:
            await self._session.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def complete(self, prompt: list[int], max_tokens: int, into: Timing | None = None, **fields: Any) -> Timing:
        """`into` lets the caller follow the reply while it comes."""
        return await self._stream("/v1/completions", max_tokens, {"prompt": prompt} | fields, into or Timing())

    async def chat(self, messages: list[dict[str, Any]], max_tokens: int, **fields: Any) -> Timing:
        return await self._stream("/v1/chat/completions", max_tokens, {"messages": messages} | fields, Timing())

    async def reset_prefix_cache(self) -> None:
        async with self._request("POST", "/reset_prefix_cache"):
            pass

    async def _stream(self, path: str, max_tokens: int, fields: dict[str, Any], timing: Timing) -> Timing:
        body = {"model": self.model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        data = msgspec.json.encode(body | {"stream_options": {"include_usage": True}} | fields)
        rest = b""
        sent_s = time.perf_counter()
        async with self._request("POST", path, data) as response:
            async for received in response.content.iter_any():
                arrival_s = time.perf_counter() - sent_s
                *lines, rest = (rest + received).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        timing.add(msgspec.json.decode(line[5:]), arrival_s)
            if not timing.arrivals_s:
                raise BenchError(f"{self.url}{path} streamed no tokens")
        return timing

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self.url + path, data=data) as response:
                if response.status != 200:
                    raise (RefusedError if response.status in (429, 503) else BenchError)(
                        f"{self.url}{path} answered {response.status}: {_cause(await response.content.read(4096))}"
                    )
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"cannot use {self.url}{path}: {type(error).__name__}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BenchError(f"{self.url}{path} does not answer in OpenAI's format: {error!r}") from error


def _cause(body: bytes) -> str:
    """The message of an error in OpenAI's shape, or else the start of the body."""
    try:
        text = msgspec.json.decode(body, type=_Failure).error.message
    except (msgspec.DecodeError, UnicodeDecodeError):
        text = body.decode(errors="replace")
    return printable(text[:500])


def percentile_ms(times_s: Sequence[float], percent: int) -> float | None:
    if len(times_s) < 2:
        return 1e3 * times_s[0] if times_s else None
    return 1e3 * statistics.quantiles(times_s, n=100, method="inclusive")[percent - 1]
