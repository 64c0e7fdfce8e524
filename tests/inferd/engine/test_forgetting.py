"""What `kvd evict` erases leaves the engine's own cache too, and is not stored again from there."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferd.engine.scheduling.sequence import Phase
from kvd import protocol
from kvd.client import Forgetting
from kvd.scope import Scope
from kvd.tenants import tenant_id
from tests.support import tiny
from tests.support.daemon.wire import DaemonProcess
from tests.support.engines.engine import running

PROMPT = tiny.prompt(1, 200)


@pytest.fixture(scope="module")
def daemon():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, DaemonProcess(f"{folder}/kvd", ram="32M") as process:
        yield process


def evict(driver, daemon, order):
    with ThreadPoolExecutor(1) as operator:
        answer = operator.submit(daemon.ask, order)
        driver.run_until(answer.done)
    return answer.result()


def objects_of(daemon, name):
    return daemon.ask(protocol.ListTenants(tenant_id(name))).tenants[0].objects


@pytest.mark.parametrize(("name", "ranks"), [("qwen3_5", 1), ("gemma4", 1), ("llama", 2)])
def test_a_tenant_is_forgotten_while_its_request_runs_and_others_are_not(daemon, name, ranks):
    with running(name, daemon.directory, tensor_parallel_size=ranks) as driver:
        expected = driver.generate(PROMPT, 150, cache_salt="bob").tokens
        driver.generate(PROMPT, 1, cache_salt="alice")
        request, seq = driver.follow(PROMPT, 150, cache_salt="alice")
        driver.run_until(lambda: seq.generated)
        reply = evict(driver, daemon, protocol.EvictTenant(tenant_id("alice")))
        assert reply.objects >= 3 and (reply.engines, reply.other_engines) == (1, 0)
        assert seq.origin.forgotten or seq.phase is Phase.ENDED
        driver.drain()
        assert (driver.replies[request].tokens, driver.replies[request].cached) == (expected, {"gpu": 192})
        assert objects_of(daemon, "alice") == 0 < objects_of(daemon, "bob")
        assert driver.generate(PROMPT, 1, cache_salt="bob").cached == {"gpu": 192}
        assert driver.generate(PROMPT, 1, cache_salt="alice").cached == {}
        assert objects_of(daemon, "alice") >= 3
        assert evict(driver, daemon, protocol.Evict()).engines == 1
        assert driver.generate(PROMPT, 1, cache_salt="bob").cached == {}


def test_a_request_that_outlives_its_forgetting_or_the_max_age_stores_nothing_more(daemon):
    with running("qwen3_5", daemon.directory) as driver:
        _, seq = driver.follow(tiny.prompt(2, 100), 200, cache_salt="carol")
        driver.run_until(lambda: seq.generated and not driver.engine.scheduler.publisher.is_storing)
        stored, confirmed = objects_of(daemon, "carol"), []
        for age_s, forgotten in ((100, False), (-1, True)):
            scope = Scope(stored_before_s=int(seq.origin.arrival_s - age_s))
            driver.engine.worker.forgettings.append(Forgetting(scope, lambda: confirmed.append(True)))
            driver.turn()
            assert seq.origin.forgotten == forgotten
        driver.drain()
        assert objects_of(daemon, "carol") == stored > 0 and len(confirmed) == 2
        assert not any(driver.pool(name).find(key) for name in driver.engine.stats().units_total for key in seq.keys)
