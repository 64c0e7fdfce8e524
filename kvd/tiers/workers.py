"""Threads that do a tier's I/O, so that the control thread never waits for a disk or a network."""

import enum
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
"""Work that yields after each bounded piece of I/O. There it shows progress, gives way to reads and can be stopped."""

GIVE_WAY_S = 0.1  # the longest that one piece of a write waits for reads, so that they cannot starve it
SIDE_BY_SIDE = 4


class Lane(enum.Enum):
    READ = "read"
    WRITE = "write"  # gives way to reads
    QUICK = "quick"  # small jobs, which must not queue behind payloads


class Abandoned(Exception):
    """The result of a job that was given up before it began, or between two steps."""


def side_by_side(tasks: Sequence[Steps[None]]) -> Steps[None]:
    """Runs short tasks on a few threads, so that one large object can use several cores.

    A step is one task of the caller's own. The other threads go on between steps, but none outlives the last.
    """
    waiting = deque(tasks)
    errors: list[Exception] = []

    def run() -> Steps[None]:
        while not errors:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            try:
                for _ in task:
                    pass
            except Exception as error:
                errors.append(error.with_traceback(None))
            yield

    threads = []
    try:
        for _ in tasks[1:SIDE_BY_SIDE]:
            (thread := threading.Thread(target=list, args=(run(),), daemon=True)).start()
            threads.append(thread)
        yield from run()
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if errors:
        raise errors.pop(0)


@dataclass(eq=False)
class Job:
    steps: Steps[Any]
    done: Callable[[Any], None]
    """Called in `poll` with what the steps returned or raised. From then on the job touches no buffer."""
    overdue: Callable[[], None] | None = None
    """Called in `poll`, before `done`, if the job is abandoned while a thread is still inside it."""
    abandoned: bool = False
    moved_at_s: float | None = None  # cleared by each step, set by the next `poll`
    result: Any = None


class Workers:
    """Only the control thread calls these methods. The caller bounds how many jobs it submits."""

    def __init__(self, name: str, threads: Mapping[Lane, int], stall_s: float, wake: Callable[[], None]) -> None:
        self.stalled = False
        """Whether some step has been running for `stall_s`. All jobs are abandoned until it returns."""
        self._stall_s = stall_s
        self._wake = wake
        self._lock = threading.Lock()
        self._arrived = {lane: threading.Condition(self._lock) for lane in Lane}
        self._reads_done = threading.Condition(self._lock)
        self._waiting: dict[Lane, deque[Job]] = {lane: deque() for lane in Lane}
        self._running: dict[Job, Lane] = {}
        self._finished: deque[Job] = deque()
        self._closed = False
        # Daemon threads: one that is stuck in the kernel must not keep the process from ending.
        self._threads = [
            threading.Thread(target=self._serve, args=(lane,), name=f"{name}-{lane.value}", daemon=True)
            for lane, count in threads.items()
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, lane: Lane, job: Job) -> None:
        with self._lock:
            self._waiting[lane].append(job)
            self._arrived[lane].notify()

    def poll(self, now_s: float) -> None:
        while self._finished:
            job = self._finished.popleft()
            job.done(job.result)
        with self._lock:
            running = list(self._running)
        self.stalled = False
        for job in running:
            if (moved_at_s := job.moved_at_s) is None:
                job.moved_at_s = now_s
            elif now_s - moved_at_s > self._stall_s:
                self.stalled = True
        if self.stalled:
            self._abandon_all()

    def close(self, timeout_s: float) -> bool:
        """Abandons all jobs without calling them back. False if a thread is still inside one after `timeout_s`."""
        with self._lock:
            self._closed = True
            for job in self._running:
                job.abandoned = True
            for condition in (*self._arrived.values(), self._reads_done):
                condition.notify_all()
        for thread in self._threads:
            thread.join(timeout_s)
            if thread.is_alive():
                return False
        return True

    def _abandon_all(self) -> None:
        with self._lock:
            waiting = [queue.popleft() for queue in self._waiting.values() for _ in range(len(queue))]
            running = [job for job in self._running if not job.abandoned]
        for job in running:
            job.abandoned = True
            if job.overdue:
                job.overdue()
        for job in waiting:
            job.done(Abandoned())

    def _serve(self, lane: Lane) -> None:
        while True:
            with self._lock:
                self._arrived[lane].wait_for(lambda: self._closed or self._waiting[lane])
                if self._closed:
                    return
                job = self._waiting[lane].popleft()
                self._running[job] = lane
            while True:
                if lane is Lane.WRITE:
                    with self._lock:
                        self._reads_done.wait_for(lambda: self._closed or not self._reading(), GIVE_WAY_S)
                if not self._advance(job):
                    break

    def _reading(self) -> bool:
        return bool(self._waiting[Lane.READ]) or Lane.READ in self._running.values()

    def _advance(self, job: Job) -> bool:
        """Runs one step of a running job; False once the job has ended."""
        try:
            if job.abandoned:
                job.steps.close()
                raise Abandoned
            next(job.steps)
            job.moved_at_s = None
            return True
        except StopIteration as stop:
            job.result = stop.value
        except Exception as error:
            # Without its traceback the error holds no frames, and so no views of the pool.
            job.result = error.with_traceback(None)
        with self._lock:
            self._finished.append(job)
            if self._running.pop(job) is Lane.READ and not self._reading():
                self._reads_done.notify_all()
            if not self._closed:
                self._wake()
        return False
