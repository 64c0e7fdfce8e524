"""Slow schemas cost their own request a bounded time, and nobody else anything."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferd.text.conversation import Tool
from inferd.text.effort import Abandoned, current_effort, effort
from inferd.text.errors import InputError
from inferd.text.grammars import trial
from inferd.text.grammars.constraints import answer_rule, tool_schema
from inferd.text.grammars.patterns import whole_match
from inferd.text.grammars.schemas import Schema
from tests.support.serving.replies import Speaker
from tests.support.serving.server import wait_for

EXPLODING = "^.*[a-m].{60}x$"
_numbers = itertools.count()


def slow_trial():
    """Of a grammar that takes very long to compile, and has no remembered verdict."""
    root = {"title": str(next(_numbers)), "allOf": [{"type": "string", "pattern": str(n)} for n in range(250)]}
    return trial.grammar_problem(f"start: {Schema(root).json_rule()}")


def tools(node, strict):
    return {"f": tool_schema(Tool("f", None, {"properties": {"a": node}, "required": ["a"]}, strict), "tools")}


def call_of(value):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture
def children(monkeypatch):
    """The child of each trial."""
    taken = []
    monkeypatch.setattr(trial, "_take_child", lambda take=trial._take_child: taken.append(take()) or taken[-1])
    return taken


def test_a_requests_schemas_share_one_budget(children):
    with effort(threading.Event()):
        current_effort().trials_cpu_s = 0.05
        assert [slow_trial() for _ in range(6)] == [trial.OVER_BUDGET] * 6
        assert len(children) == 1
        loose = tools({"type": "string", "pattern": f"^{next(_numbers)}$"}, False)
        assert Speaker("qwen", "qwen3_coder").allows(call_of("10115"), tools=loose, must_call=True)
    assert Speaker("qwen", "qwen3_coder").parse(call_of("10115"), loose)[2] == [("f", {"a": "10115"})]


def test_a_slow_trial_keeps_nobody_waiting_and_ends_when_its_client_leaves(children, monkeypatch):
    monkeypatch.setattr(trial, "CPU_LIMIT_S", 60.0)
    left = threading.Event()

    def prepare():
        with effort(left):
            current_effort().trials_cpu_s = 60.0
            slow_trial()

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(prepare)
        wait_for(lambda: children)
        assert trial.grammar_problem(f'start: "{next(_numbers)}"') == "" and not slow.done()
        left.set()
        with pytest.raises(Abandoned):
            slow.result()
    assert children[0].poll() is not None


def test_a_pattern_that_explodes_is_refused_if_strict_and_passed_over_otherwise():
    node = {"type": "string", "pattern": EXPLODING}
    for refused in (lambda: tools(node, True), lambda: answer_rule(node, True, "schema")):
        with pytest.raises(InputError, match=r"pattern .* too complex"):
            refused()
    assert "pattern" not in answer_rule(node, False, "schema")
    assert Speaker("qwen", "qwen3_coder").allows(call_of("x"), tools=tools(node, False))


@pytest.mark.parametrize(
    "pattern",
    [
        r"^[\w.+-]+@([\w-]+\.)+[a-z]{2,63}$",
        r"^\p{L}[\p{L} '-]{0,99}$",
        r"^.{1,255}\.(png|jpe?g)$",
        r"^(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(?:-([0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*))?$",
        r"[0-9a-f]{40}",
        r"^https?://\S+?$",
    ],
)
def test_usual_patterns_are_enforced(pattern):
    assert whole_match(pattern)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("fewest", [0, 3])
@pytest.mark.parametrize(("family", "syntax"), [("qwen", "qwen3_coder"), ("gemma", "gemma4")])
def test_long_limits_on_a_bare_string_are_enforced(family, syntax, fewest, strict):
    def allows(text):
        call = f'<|tool_call>call:f{{a:<|"|>{text}<|"|>}}<tool_call|>' if family == "gemma" else call_of(text)
        return Speaker(family, syntax).allows(call, tools=tools(node, strict))

    node = {"type": "string", "minLength": fewest, "maxLength": 50_000}
    assert (allows("a\n</p> " * 20), allows("abc"), allows("ab")) == (True, True, not fewest)
    node["maxLength"] = 300
    assert allows("a" * 301) != strict
    node["maxLength"] = 200
    assert (allows("a" * 200), allows("a" * 201)) == (True, False)


def test_a_strict_string_whose_rules_are_too_costly_together_is_still_followed():
    costly = tools({"type": "string", "pattern": "^[^x]+$", "maxLength": 50_000}, True)
    verdicts = [Speaker("qwen", "qwen3_coder").allows(call_of(text), tools=costly) for text in ("a\nb", "x", "a\n<b")]
    assert verdicts == [True, False, False]
