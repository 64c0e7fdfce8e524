"""What a real daemon with every tier says about its traffic: in commands, in traces, and to the shipped monitoring."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from kvd import protocol
from kvd.cli import main
from tests.support.daemon.valkey_servers import Server, free_ports
from tests.support.daemon.wire import KV, ROOT, STATE, DaemonProcess, SocketSpeaker, chain, object_key, wait_until

# Python imports this as it starts. The estimator then starts at once, and gets its share of a busy machine. The last
# line gives one kind of reply a text that cannot be encoded.
SITECUSTOMIZE = """
import os, sys
os.nice = lambda _: 0
if "serve" in sys.orig_argv:
    sys.path.insert(0, "")
    from kvd.core import admin
    from kvd.daemon import estimating
    estimating.START_INTERVAL_S = 0.1
    admin._describe = lambda *_: "\\udce9"
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """It has seen 20 blocks of prompts: 4 were hits, 2 were short of a snapshot, and the rest were new."""
    scratch, [port] = tmp_path_factory.mktemp("explaining"), free_ports(1)
    (scratch / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with (
        contextlib.closing(Server(scratch / "valkey")) as remote,
        tempfile.TemporaryDirectory(dir="/dev/shm") as parent,
    ):
        flags = ["--disk", scratch / "disk", "--disk-size", "16M", "--remote", remote.url, "--metrics-port", port]
        environment = os.environ | {"PYTHONPATH": str(scratch)}
        with DaemonProcess(f"{parent}/kvd", *map(str, flags), env=environment) as daemon:
            daemon.port, daemon.engine, keys = port, SocketSpeaker(daemon.directory, [KV, STATE]), chain("chat", 14)
            daemon.engine.lookup(keys[:6])
            daemon.engine.put(keys[:6])
            daemon.engine.put(keys, [3], group=1)
            daemon.engine.lookup(keys)
            wait_until(lambda: (estimate := daemon.status().estimate) and estimate.lookup_tokens == 20 * 64, 280)
            yield daemon
            daemon.engine.close()


def kvd(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return " ".join(result.output.split())


def samples(daemon):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    families = text_string_to_metric_families(opener.open(f"http://127.0.0.1:{daemon.port}").read().decode())
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize("command", ["status", "top -n 1"])
def test_the_commands_explain_hits_misses_savings_and_other_sizes(daemon, command):
    shown = kvd(*command.split(), "--dir", daemon.directory)
    assert "hits: 20.0% (0.0% engine, 20.0% ram, 0.0% disk, 0.0% remote)" in shown
    assert "misses: 70.0% never seen, 0.0% evicted, 10.0% short of a snapshot" in shown
    assert "saved: 256 of 1.3k prompt tokens, about " in shown
    assert f"0.5x SIZE 1x SIZE 2x SIZE 4x SIZE ram alone{' 20.0%' * 4} disk alone{' 20.0%' * 4}" in shown


def test_the_metrics_say_the_same(daemon):
    values = {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples(daemon)}
    assert values["kvd_saved_tokens_total",] == values["kvd_estimate_hit_tokens_total", "4", "disk"] == 256
    assert values["kvd_lookup_tokens_total",] == values["kvd_estimate_lookup_tokens_total",] == 1280
    assert values["kvd_saved_prefill_seconds_total",] > 0


def shipped_queries():
    dashboard = json.loads((ROOT / "monitoring/dashboard.json").read_text())
    for panel in dashboard["panels"]:
        yield from ((target["expr"], target.get("legendFormat", "")) for target in panel["targets"])
    yield from ((each["query"], "") for each in dashboard["templating"]["list"] if each["type"] == "query")
    for group in yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())["groups"]:
        yield from ((rule["expr"], rule["annotations"]["summary"]) for rule in group["rules"])


def test_every_series_and_label_that_the_dashboard_and_the_alerts_name_exists(daemon):
    daemon.engine.get(chain("chat", 1))
    scraped = {"job": "kvd", "instance": "$instance"}  # Prometheus adds these labels, and the series `up`.
    series = [("up", scraped), *((sample.name, sample.labels | scraped) for sample in samples(daemon))]
    for query, text in shipped_queries():
        selectors, labels = re.findall(r"\b(up|(?:kvd|process)_\w+)(?:\{(.*?)\})?", query), set()
        assert selectors, query
        for name, matchers in selectors:
            found = [its_labels for its_name, its_labels in series if its_name == name]
            assert found, f"{name} does not exist"
            labels.update(*found)
            for label, choices in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                assert set(choices.split("|")) <= {each.get(label) for each in found}, query
        grouped = " ".join(re.findall(r"(?:by|ignoring) \((.*?)\)", query))
        assert {*re.findall(r"\w+", grouped), *re.findall(r"(\w+) ?\}\}", text)} <= labels, query


def test_a_recorded_trace_holds_no_key_and_replays_without_options(daemon, tmp_path):
    trace, first, other = tmp_path / "trace", chain("recorded", 4), SocketSpeaker(daemon.directory, namespace="other")
    command = [sys.executable, "-m", "kvd", "record", trace, "--dir", daemon.directory, "--namespace", "space"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--seconds", "200"], cwd=ROOT, text=True, **pipes) as recorder:
        assert "recording to" in recorder.stderr.readline()
        other.lookup(first)
        daemon.engine.lookup(first)
        daemon.engine.lookup(chain("next turn", 6, first))
        wait_until(lambda: trace.read_text().count("\n") == 2)
        recorder.send_signal(signal.SIGTERM)
        assert recorder.stdout.read().startswith("recorded 2 prompts of space\npassed over 1") and recorder.wait() == 0
    other.close()
    one, two = map(json.loads, trace.read_text().splitlines())
    assert two["hash_ids"][:4] == one["hash_ids"] and (one["input_length"], one["timestamp"]) == (256, 0)
    assert not any(each.to_bytes(6) in first[0] + object_key("space", KV, first[0]) for each in one["hash_ids"])
    replayed = json.loads(kvd("replay", trace, "--capacity", "1G", "--json"))
    assert replayed["shape"] == {"token_bytes": 256, "snapshot_bytes": STATE.object_bytes}
    assert replayed["results"][0]["hit_rate"] == 0.4
    assert "File exists" in kvd("record", trace, "--dir", daemon.directory, code=1)


def test_a_reply_that_cannot_be_encoded_becomes_an_error(daemon):
    assert daemon.ask(protocol.ListClients()).code == "failed" and daemon.status()


def test_the_estimator_is_replaced_when_it_dies_and_ends_with_its_daemon(daemon):
    children = Path(f"/proc/{daemon.process.pid}/task/{daemon.process.pid}/children")
    first = children.read_text().strip()
    os.kill(int(first), signal.SIGKILL)
    second = wait_until(lambda: (pid := children.read_text().strip()) != first and pid)
    ended = os.pidfd_open(int(second))
    daemon.kill()
    assert select.select([ended], [], [], 200)[0]
    os.close(ended)
