"""A long step is progress, and a wait is not."""

import time
from types import SimpleNamespace

import pytest
import torch

from inferd.engine.execution.milestones import Milestones
from inferd.engine.pulse import Pulse


def pulse_of(device, milestones=None):
    worker = SimpleNamespace(offload=None, space=SimpleNamespace(milestones=milestones or Milestones()))
    scheduler = SimpleNamespace(is_idle=False, in_flight=["a step"])
    pulse = Pulse(SimpleNamespace(info=SimpleNamespace(device=device), worker=worker, scheduler=scheduler))
    pulse.has_moved()
    return pulse


def compute():
    until_s = time.thread_time() + 0.03
    while time.thread_time() < until_s:
        pass


def test_computing_is_progress_only_within_a_round_on_a_cpu():
    pulse = pulse_of("cpu")
    compute()
    assert pulse.has_moved()
    time.sleep(0.03)
    assert not pulse.has_moved()
    compute()
    pulse.note_round(moved=False)
    assert not pulse.has_moved()
    pulse.note_round(moved=True)
    assert pulse.has_moved()
    pulse = pulse_of("cuda")
    compute()
    assert not pulse.has_moved()


@pytest.mark.gpu
def test_on_a_gpu_each_layer_that_finishes_is_progress():
    milestones = Milestones()
    torch.cuda._sleep(1)
    step = milestones.after_each_layer(SimpleNamespace(attend=lambda *_: torch.cuda._sleep(1 << 30)))
    pulse = pulse_of("cuda", milestones)
    step.attend(0, None, None, None)
    assert not pulse.has_moved()
    torch.cuda.synchronize()
    assert pulse.has_moved() and not pulse.has_moved()
