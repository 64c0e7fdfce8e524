"""An image's address is followed only where the flags allow it. All hosts here are one server on loopback."""

import asyncio
import json
import os

import pytest
from aiohttp import web

from inferd.images import fetching
from tests.support.serving.pictures import picture, saved, seeing_server, showing
from tests.support.serving.server import wait_for
from tests.support.serving.vocabularies import TOOL_TEMPLATE

CHAT = "/v1/chat/completions"
FILE = saved(picture(1))


class Host:
    """It is allowed as 127.0.0.1, and not as localhost."""

    def __init__(self):
        self.asked, self.file = [], FILE

    async def start(self):
        self.runner = web.ServerRunner(web.Server(self._answer, handler_cancellation=True))
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.port = self.runner.addresses[0][1]
        self.url, self.forbidden = f"http://127.0.0.1:{self.port}", f"http://localhost:{self.port}"

    async def _answer(self, request):
        self.asked.append(request.path)
        match request.path:
            case "/image":
                return web.Response(body=self.file, content_type="text/plain")
            case "/moved":
                return web.Response(status=302, headers={"Location": request.query.get("to", "/moved")})
            case "/endless" | "/slow":
                await (response := web.StreamResponse()).prepare(request)
                while True:
                    await response.write(bytes(1 if request.path == "/slow" else 10_000))
                    await asyncio.sleep(0.01)
            case "/cut":
                await (response := web.StreamResponse(headers={"Content-Length": "999"})).prepare(request)
                request.transport.close()
                return response
        return web.Response(status=404, text="a secret")


@pytest.fixture
def host(loop):
    loop.run((host := Host()).start())
    yield host
    loop.run(host.runner.cleanup())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def server(loop, tmp_path_factory, folder):
    allowed = {"allowed_media_domains": ("127.0.0.1",), "allowed_local_media_path": str(folder)}
    with seeing_server(loop, tmp_path_factory.mktemp("model"), "qwen", TOOL_TEMPLATE, **allowed) as server:
        yield server
        wait_for(lambda: not server.app.commons.held.held_bytes)


def digests(server, *images):
    server.post(CHAT, showing(*images))
    return [span.digest for span in server.engine.requests[-1].images]


def refused(server, *urls):
    status, data = server.request(CHAT, showing(*urls))
    assert status == 400 and b"secret" not in data, data
    return json.loads(data)["error"]["message"]


def test_nothing_is_fetched_or_read_by_default(loop, tmp_path, host):
    (tmp_path / "a.png").write_bytes(FILE)
    with seeing_server(loop, tmp_path, "qwen", TOOL_TEMPLATE) as server:
        assert "lacks --allowed-media-domains" in refused(server, f"{host.url}/image")
        assert "lacks --allowed-local-media-path" in refused(server, (tmp_path / "a.png").as_uri())
    assert not host.asked


def test_an_image_is_known_by_its_content_and_not_by_its_address(server, host):
    url = f"{host.url}/image"
    (digest,) = set(digests(server, FILE, url, url, f"{host.url}/moved?to=image"))
    assert sorted(host.asked) == ["/image", "/image", "/moved"]
    host.file = saved(picture(2))
    assert digests(server, url) == digests(server, host.file) != [digest]


def test_another_host_is_not_asked_however_it_is_named(server, host, folder):
    for url in (f"{host.forbidden}/image", f"http://127.0.0.1@localhost:{host.port}/image"):
        assert "content[1]: the address is at 'localhost'" in refused(server, f"{host.url}/image", url)
    assert "the scheme 'ftp'" in refused(server, f"ftp://127.0.0.1:{host.port}/image")
    assert "not a valid address" in refused(server, "http://[/")
    assert not host.asked
    (folder / "a.png").write_bytes(FILE)
    for target in (f"{host.forbidden}/image", f"//localhost:{host.port}/image", (folder / "a.png").as_uri()):
        assert "a redirect's address" in refused(server, f"{host.url}/moved?to={target}")
    assert set(host.asked) == {"/moved"}


def test_a_fetch_is_bounded(server, host, monkeypatch):
    assert "answered with status 404" in refused(server, f"{host.url}/missing")
    assert "redirected over 5 times" in refused(server, f"{host.url}/moved")
    assert "failed (ClientPayloadError)" in refused(server, f"{host.url}/cut")
    monkeypatch.setattr(fetching, "MAX_FILE_BYTES", 30_000)
    assert "an image's file may have at most" in refused(server, f"{host.url}/endless", f"{host.url}/slow")
    monkeypatch.setattr(fetching, "MAX_IMAGES_BYTES", 2 * len(FILE))
    assert "MiB together" in refused(server, *(f"{host.url}/image?{n}" for n in range(3)))
    monkeypatch.setattr(fetching, "FETCH_S", 0.2)
    assert "may take 0.2 s together" in refused(server, f"{host.url}/slow")


def test_files_are_read_only_within_the_allowed_folder(server, folder, tmp_path):
    (folder / "a b.png").write_bytes(FILE)
    assert digests(server, (folder / "a b.png").as_uri()) == digests(server, FILE)
    (outside := tmp_path / "b.png").write_bytes(FILE)
    (folder / "link.png").symlink_to(outside)
    climbing = f"{folder.as_uri()}/{os.path.relpath(outside, folder).replace('..', '%2e%2e')}"
    for url in (outside.as_uri(), (tmp_path / "none.png").as_uri(), (folder / "link.png").as_uri(), climbing):
        assert "not within --allowed-local-media-path" in refused(server, url)
    os.mkfifo(folder / "pipe")
    assert "not a regular file" in refused(server, (folder / "pipe").as_uri())
    assert "No such file" in refused(server, (folder / "none.png").as_uri())
    assert "cannot be fetched" in refused(server, f"{folder.as_uri()}/a%00")
