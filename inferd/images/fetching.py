"""Gets the images that a request gives by address, from the domains and the folder that the flags allow."""

import asyncio
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import aiohttp
from yarl import URL

from inferd.images.sent import MAX_FILE_BYTES, MAX_IMAGES_BYTES, SentImage, file_too_large
from inferd.text.errors import InputError

FETCH_S = 20.0
"""For all images of a request."""
MAX_REDIRECTS = 5
REQUEST_FETCHES = 4
SERVER_FETCHES = 32
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "inferd", "Accept": "image/*, */*;q=0.1", "Accept-Encoding": "identity"}

Count = Callable[[int], None]
"""Is told of bytes as they arrive, and may refuse them by raising."""


class Fetcher:
    """It sends no cookies, and takes neither proxies nor passwords from the environment."""

    def __init__(self, domains: Iterable[str], folder: str | None) -> None:
        self._domains = frozenset(domains)
        self._folder = Path(folder).resolve() if folder else None
        self._turns = asyncio.Semaphore(SERVER_FETCHES)

    async def fetch(self, images: Sequence[SentImage], hold: Count) -> dict[str, bytes]:
        """The files by their addresses. Nothing is fetched unless all of them are allowed."""
        by_address = {image.text: image for image in reversed(images)}
        wanted = iter([(image, self._allowed(image)) for image in by_address.values()])
        files: dict[str, bytes] = {}
        total_bytes = 0

        async def fetch_some(session: aiohttp.ClientSession) -> None:
            for image, url in wanted:

                def count(size_bytes: int, place: str = image.place) -> None:
                    nonlocal total_bytes
                    if (total_bytes := total_bytes + size_bytes) > MAX_IMAGES_BYTES:
                        problem = f"a request's fetched images may have {MAX_IMAGES_BYTES >> 20} MiB together"
                        raise InputError(place, problem, "image_too_large")
                    hold(size_bytes)

                try:
                    async with asyncio.timeout_at(deadline_s), self._turns:
                        files[image.text] = await self._fetch(session, url, image.place, count)
                except TimeoutError:
                    raise _failed(image.place, f"a request's images may take {FETCH_S:g} s together") from None

        deadline_s = asyncio.get_running_loop().time() + FETCH_S
        async with aiohttp.ClientSession(
            headers=_HEADERS, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
        ) as session:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(REQUEST_FETCHES):
                        tasks.create_task(fetch_some(session))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return files

    def _allowed(self, image: SentImage) -> URL:
        try:
            url = URL(image.text)
        except ValueError:
            raise _refused(image.place, "this is not a valid address") from None
        if url.scheme != "file":
            self._check_domain(url, image.place, "the address")
        elif self._folder is None:
            raise _refused(image.place, "this server reads no files, since it lacks --allowed-local-media-path")
        return url

    def _check_domain(self, url: URL, place: str, subject: str) -> None:
        if url.scheme not in ("http", "https"):
            raise _refused(place, f"{subject} has the scheme {url.scheme[:20]!r}, and not http or https")
        if not self._domains:
            raise _refused(place, "this server fetches nothing, since it lacks --allowed-media-domains")
        if url.raw_host not in self._domains:
            host = (url.raw_host or "")[:100]
            raise _refused(place, f"{subject} is at {host!r}, which is not among --allowed-media-domains")

    async def _fetch(self, session: aiohttp.ClientSession, url: URL, place: str, count: Count) -> bytes:
        if url.scheme == "file":
            file = await asyncio.to_thread(self._read, url, place)
            count(len(file))
            return file
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _body(response, place, count)
                    url = url.join(URL(response.headers["Location"]))
                self._check_domain(url, place, "a redirect's address")
        except (aiohttp.ClientError, ValueError) as error:
            # Its text may quote what the other side sent.
            raise _failed(place, f"the request to {url.raw_host} failed ({type(error).__name__})") from None
        raise _failed(place, f"it is redirected over {MAX_REDIRECTS} times")

    def _read(self, url: URL, place: str) -> bytes:
        """The error is the same whether or not a file outside the folder exists."""
        try:
            path = Path(os.path.realpath(url.path))
            if url.raw_host not in (None, "localhost") or self._folder not in path.parents:
                raise _refused(place, "the file is not within --allowed-local-media-path")
            if not stat.S_ISREG(path.stat().st_mode):
                raise _failed(place, "it is not a regular file")
            with path.open("rb") as opened:
                file = opened.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise _failed(place, getattr(error, "strerror", None) or "its path is not valid") from None
        if len(file) > MAX_FILE_BYTES:
            raise file_too_large(place)
        return file


async def _body(response: aiohttp.ClientResponse, place: str, count: Count) -> bytes:
    if response.status != 200:
        raise _failed(place, f"{response.url.raw_host} answered with status {response.status}")
    chunks, size_bytes = [], 0
    async for chunk in response.content.iter_any():
        if max(size_bytes := size_bytes + len(chunk), response.content_length or 0) > MAX_FILE_BYTES:
            raise file_too_large(place)
        count(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _refused(place: str, problem: str) -> InputError:
    return InputError(place, f"{problem}; send the image itself, in base64", "image_url_not_allowed")


def _failed(place: str, cause: str) -> InputError:
    return InputError(place, f"the image cannot be fetched: {cause}", "image_not_fetched")
