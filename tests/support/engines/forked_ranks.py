"""Starts an engine's other ranks from a process that has already imported torch, which saves seconds for each."""

import multiprocessing
import os
from types import SimpleNamespace

import msgspec

from inferd.config import EngineConfig
from inferd.engine import ranks

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__])


def _follow(config_json, environment):
    os.environ.update(environment)
    ranks.follow_under_torchrun(msgspec.json.decode(config_json, type=EngineConfig))


def _start(command, env, stdin):
    process = _context.Process(target=_follow, args=(command[-1], dict(env)), daemon=True)
    process.start()
    return SimpleNamespace(poll=lambda: process.exitcode, wait=process.join)


def fork_ranks(monkeypatch):
    monkeypatch.setattr(ranks, "subprocess", SimpleNamespace(Popen=_start, PIPE=None))
