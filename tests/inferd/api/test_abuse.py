"""A client that misbehaves meets a limit, in bounded time and memory, and the next one is served."""

import asyncio
import resource
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from inferd.api.app import _ROUTES
from tests.support.abuse import clients
from tests.support.abuse.server import PacedServer, PeakMemory
from tests.support.serving.server import wait_for
from tests.support.serving.vocabularies import TOOL_TEMPLATE, VOCAB_SIZE, pretrained, write_hybrid_model

pytestmark = pytest.mark.timeout(180)

STALL_S = 3


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = write_hybrid_model(tmp_path_factory.mktemp("model"), "qwen", TOOL_TEMPLATE)
    constants = {"inferd.api.gate.connections.STALL_S": STALL_S}
    with PacedServer(folder, vocab_size=VOCAB_SIZE, step_s=0.01, open_files=1024, constants=constants) as server:
        yield server
    assert "Traceback" not in server.log, server.log


@pytest.fixture
def server(running):
    yield running
    running.wait_idle()
    assert len(running.complete([1], 2).tokens) == 2


def crowd(server, visit, count=1, *arguments, growth_mib):
    """How often each outcome came about."""

    async def all_at_once():
        return await asyncio.gather(*(visit(server.url, *arguments) for _ in range(count)))

    memory = PeakMemory(server.process.pid)
    outcomes = Counter(asyncio.run(all_at_once()))
    assert memory.growth_mib < growth_mib
    return outcomes


def cpu_s(server):
    """Of the HTTP process and its children, which unlike the clock does not depend on the machine's other work."""
    tasks = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    pids = [server.process.pid, *(pid for task in tasks for pid in task.read_text().split())]
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(ticks) for each in fields for ticks in each[11:15]) / 100


def test_stalled_uploads_share_a_budget_and_are_given_up(server):
    outcomes = crowd(server, clients.stalled_upload, 40, growth_mib=400)
    assert outcomes[408, "upload_stalled"] >= 1 and outcomes[429, "server_busy"] >= 1
    assert outcomes.keys() <= {(408, "upload_stalled"), (429, "server_busy"), None}


def test_idle_connections_do_not_lock_out_probes_or_requests(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def beside_them():
        idle = [asyncio.create_task(clients.idle_connection(server.url)) for _ in range(1050)]
        await asyncio.wait(idle, return_when=asyncio.FIRST_COMPLETED)
        assert (await asyncio.to_thread(server.request, "/health"))[0] == 200
        assert await clients.visit(server.url, clients.COMPLETIONS, {"prompt": [1]}) == (200, None)
        assert 800 < sum(not task.done() for task in idle) < 1024

    asyncio.run(beside_them())


def test_streams_that_nobody_reads_lose_their_places(server):
    aborted = server.metric("inferd_requests_finished_total", reason="abort")
    crowd(server, clients.unread_stream, 2, growth_mib=200)
    wait_for(lambda: server.metric("inferd_requests_finished_total", reason="abort") == aborted + 256)


def test_a_whole_reply_cannot_grow_without_bound(server):
    assert crowd(server, clients.huge_whole_reply, growth_mib=256) == {(400, "reply_too_large"): 1}


def test_a_flood_of_values_is_refused_before_it_is_decoded(server):
    before_s = cpu_s(server)
    assert crowd(server, clients.flood_of_lists, growth_mib=120) == {(400, "too_many_values"): 1}
    assert cpu_s(server) - before_s < 2


def test_2048_prompts_are_served_beside_other_requests(server):
    async def both():
        body = {"prompt": [[1, 2, 3]] * 2048, "max_tokens": 100_000, "ignore_eos": True}
        many = asyncio.create_task(clients.visit(server.url, clients.COMPLETIONS, body))
        await asyncio.to_thread(wait_for, lambda: server.metric("vllm:num_requests_running"))
        assert await clients.visit(server.url, clients.COMPLETIONS, {"prompt": [1], "max_tokens": 1}) == (200, None)
        assert not many.done()

    asyncio.run(both())
    answer = server.complete([[n % 300] for n in range(2048)], 1)
    assert [choice["token_ids"] for choice in answer.body["choices"]] == [[n % 300] for n in range(2048)]


def test_tokenizing_millions_of_emoji_takes_little_memory(server):
    (outcome,) = crowd(server, clients.emoji_to_tokenize, growth_mib=500)
    assert outcome[0] in (200, 400)


def test_no_schema_is_tried_for_clients_that_have_left(server):
    before_s = cpu_s(server)
    assert crowd(server, clients.slow_schemas_then_gone, 6, growth_mib=100) == {None: 6}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [time.time()]}}}
    server.complete([1], 1, response_format=wanted)
    assert cpu_s(server) - before_s < 3


def test_stop_strings_that_nearly_match_cost_little(server):
    before_s, token = cpu_s(server), pretrained("qwen").convert_tokens_to_ids("a")
    assert crowd(server, clients.near_stop_strings, 1, token, growth_mib=100) == {(200, None): 1}
    assert cpu_s(server) - before_s < 3


def test_outputs_that_pile_up_are_joined_without_loss(server):
    stream = server.stream(clients.COMPLETIONS, {"prompt": [7], "max_tokens": 200, "logprobs": 1, "ignore_eos": True})
    chunks = [next(stream)]
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    server.process.send_signal(signal.SIGCONT)
    counts = [len(chunk["choices"][0]["logprobs"]["token_logprobs"]) for chunk in [*chunks, *stream]]
    assert sum(counts) == 200 and max(counts) > 1


def test_every_route_that_takes_a_body_has_the_limits(scripted):
    server, flood = scripted(), b'{"other": [' + b"0," * 500_000 + b"0]}"
    for path in {path for method, path, _ in _ROUTES if method == "POST"} - {"/reset_prefix_cache"}:
        status, data = server.request(path, flood)
        assert status == 400 and b"the limit is 500000" in data, path


def test_a_stored_history_counts_for_the_small_request_that_refers_to_it(scripted):
    server = scripted()
    server.say("X")
    thought = {"type": "reasoning", "summary": [], "id": "x" * 100_000}
    first = server.post("/v1/responses", {"input": [thought, {"role": "user", "content": "hi"}]})
    server.engine.script = [5, None]
    stream = server.stream("/v1/responses", {"input": "and?", "previous_response_id": first["id"]})
    next(stream)
    assert server.app.commons.held.held_bytes > 100_000
    stream.close()
