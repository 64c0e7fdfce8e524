"""Which snapshots chats leave behind, and who goes first. The real scheduler runs on the simulated device."""

import itertools
from random import Random

import pytest

from inferd.engine.commands import Supersede
from inferd.engine.limits import Limits
from inferd.engine.messages import HitEnd, Request
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.scheduler import Scheduler
from inferd.engine.scheduling.sequence import Sequence
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.cache_groups import AttentionGroup, StateGroup
from tests.support.engines.simulated_device import SimulatedDevice, SimulatedKvd

PAGED = AttentionGroup("attention", 1, 1, 1, 16, 1.0)
SNAPSHOTS = {
    "state": StateGroup("state", 1, 1, 1, 16, 16, 4),
    "window": AttentionGroup("sliding", 1, 1, 1, 16, 1.0, window=100),
}


class Rig:
    """An engine with room for about ten snapshots. With `kvd`, one that has room for all of them lies behind it."""

    def __init__(self, kind="state", kvd=False, seqs=2, pages=2000):
        groups, self.random, self.ids = [PAGED, SNAPSHOTS[kind]], Random(0), itertools.count()
        self.device = SimulatedDevice(groups, self.random)
        self.kvd, self.superseded = SimulatedKvd(self.device, self.random, 0), set()
        self.transfers = Transfers(self.send, 1) if kvd else None
        cache = Cache(groups, [pages, 12 if kind == "state" else 28])
        self.scheduler = Scheduler(Limits(8000, seqs, 256, 0), cache, self.transfers)

    def send(self, command):
        self.superseded.update(command.keys if isinstance(command, Supersede) else ())
        self.kvd.send(command)

    def text(self, length):
        return [self.random.randrange(251) for _ in range(length)]

    def add(self, prompt, max_tokens, **fields):
        request = Request(id=next(self.ids), prompt=prompt, max_tokens=max_tokens, **fields)
        self.scheduler.add(seq := Sequence(request, bytes(16), None))
        return seq

    def run(self):
        """Returns the sequences in the order in which they ended."""
        ended = []
        while not self.scheduler.is_idle:
            while self.kvd.under_way:
                self.transfers.collect(self.kvd.finish_one())
                self.scheduler.publisher.flush()
            if batch := self.scheduler.schedule():
                self.device.launch(batch)
                ended += [seq for seq, output in self.scheduler.commit(self.device.run_one()) if output.finish]
        return ended

    def ask(self, prompt, max_tokens=70, **fields):
        """The tokens that hit, and the reply."""
        self.last = self.add(prompt, max_tokens, **fields)
        self.run()
        return sum(self.last.cached.values()), self.last.tokens[len(prompt) :].tolist()

    def pause(self, start=(), **fields):
        """Starts a chat, and returns a check that its next turn hits all of it."""
        chat = [*start, *self.text(200)]
        chat += self.ask(chat, **fields)[1]
        return lambda: self.ask(chat + self.text(10), **fields)[0] == (len(chat) - 1) // 64 * 64

    def valued_snapshots(self):
        return {key for group, key in self.kvd.objects if group == 1} - self.superseded


@pytest.fixture(params=SNAPSHOTS)
def rig(request):
    return Rig(request.param)


def test_a_marked_system_prompt_hits_from_its_second_use(rig):
    system = rig.text(330)
    assert [rig.ask(system + rig.text(200), shared_points=[330])[0] for _ in range(3)] == [0, 320, 320]


def test_a_marked_system_prompt_outlives_the_turns_of_its_first_chat(rig):
    system = rig.text(330)
    chat = system + rig.text(20)
    for _ in range(15):
        chat += rig.ask(chat, shared_points=[330])[1] + rig.text(70)
    assert rig.ask(system + rig.text(100), shared_points=[330])[0] == 320


@pytest.mark.parametrize(("reply_tokens", "result_tokens"), [(70, 150), (20, 20), (30, 60)])
def test_a_chat_with_a_passing_reminder_does_not_evict_a_paused_one(rig, reply_tokens, result_tokens):
    still_hits = rig.pause()
    chat, reminder, lengths = rig.text(200), rig.text(100), []
    for turn in range(25):
        hit, reply = rig.ask(chat + reminder, reply_tokens)
        assert turn < 2 or hit >= lengths[-2] // 64 * 64
        lengths.append(len(chat))
        chat += reply + rig.text(result_tokens)
    assert still_hits()


def test_kvd_is_told_of_all_but_the_last_few_snapshots_of_such_a_chat():
    rig = Rig(kvd=True)
    chat, reminder, counts = rig.text(200), rig.text(100), []
    for _ in range(20):
        chat += rig.ask(chat + reminder)[1] + rig.text(100)
        counts.append(len(rig.valued_snapshots()))
    assert max(counts) <= 6


def test_tool_loops_whose_reasoning_is_dropped_do_not_evict_a_paused_chat(rig):
    still_hits = rig.pause()
    chat = []
    for _ in range(10):
        chat += rig.text(150)
        question, loop = len(chat), list(chat)
        for _ in range(3):
            loop += rig.ask(loop, resume_points=[question, len(loop)])[1] + rig.text(70)
        assert rig.ask(chat + rig.text(5), 1, resume_points=[question])[0] == question // 64 * 64
    assert still_hits()


@pytest.mark.parametrize("marked", [True, False])
def test_chats_on_one_system_prompt_are_not_taken_for_dead_branches(marked):
    rig = Rig(kvd=True)
    system, fields = rig.text(330), {"shared_points": [330] * marked}
    for _ in range(2):
        rig.pause(system, **fields)
    before = rig.valued_snapshots()
    chat = system + rig.text(200)
    for _ in range(4):
        chat += rig.ask(chat, **fields)[1] + rig.text(70)
    assert before <= rig.valued_snapshots() and rig.superseded


def test_two_branches_that_both_go_on_both_stay():
    rig = Rig(kvd=True)
    trunk = rig.text(200)
    trunk += rig.ask(trunk)[1]
    chats = [trunk + rig.text(100), trunk + rig.text(100)]
    for _ in range(3):
        for chat in chats:
            chat += rig.ask(chat)[1] + rig.text(70)
            assert rig.last.keys[-1] in rig.valued_snapshots()
            assert rig.last.keys[sum(rig.last.cached.values()) // 64 - 1] not in rig.superseded


def test_a_hit_says_why_and_where_it_ended():
    rig = Rig()
    prompt = rig.text(400)
    ends = []
    for asked in (prompt, prompt, prompt[:200] + rig.text(100), prompt[:390] + rig.text(100)):
        rig.ask(asked, 1)
        ends.append(rig.last.hit_end)
    assert ends == [HitEnd("new_text", 0), HitEnd("complete", 384), HitEnd("no_snapshot", 192), HitEnd("new_text", 384)]


def test_a_lower_priority_number_is_admitted_first():
    rig = Rig(seqs=1)
    seqs = [rig.add(rig.text(10), 5, priority=priority) for priority in (1, 0, -1, 0)]
    assert rig.run() == [seqs[2], seqs[1], seqs[3], seqs[0]]


def test_a_lower_priority_number_is_preempted_last():
    rig = Rig(pages=5)
    older = rig.add(rig.text(10), 250, priority=1)
    rig.scheduler.admission.admit()
    urgent = rig.add(rig.text(10), 250)
    assert rig.run() == [urgent, older] and rig.scheduler.stats(False).preemptions
