import pytest

from tests.support.serving.scripted import InProcessServer, Loop, ScriptedEngine, text_model
from tests.support.serving.vocabularies import TOOL_TEMPLATE


@pytest.fixture(scope="module")
def loop():
    loop = Loop()
    yield loop
    loop.close()


@pytest.fixture
def scripted(loop, tmp_path):
    """Starts servers with a scripted engine."""
    servers = []

    def start(family="qwen", template=TOOL_TEMPLATE, generation=None, api_keys=(), settings=None, **parsers):
        model = text_model(tmp_path, family, template, generation, **parsers)
        servers.append(InProcessServer(loop, ScriptedEngine(), model, api_keys, **settings or {}))
        return servers[-1]

    yield start
    for server in servers:
        server.__exit__()
