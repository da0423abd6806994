"""Threads for decoding and kernels."""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from queue import PriorityQueue
from typing import Any

from .cgroups import cpu_quota

TASKS_PER_THREAD = 2  # few enough to be cheap, enough to even out large and small pictures


def local_ranks() -> int:
    """The processes of this launch that share the machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def usable_cores() -> int:
    """This process's share of the cores that it may run on, within any container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cpu_quota()
    if quota:
        cores = min(cores, math.ceil(quota))
    return max(1, cores // local_ranks())


class _Pool:
    """Work that the caller waits for goes ahead of prefetching, which then fills the gaps."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="viewmill")
        self._waiting: PriorityQueue[tuple[bool, int, Future[Any], Callable[[], Any]]] = PriorityQueue()
        self._numbers = itertools.count()

    def submit[Result](self, work: Callable[[], Result], urgent: bool = False) -> Future[Result]:
        future: Future[Result] = Future()
        self._waiting.put((not urgent, next(self._numbers), future, work))
        self._executor.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        _, _, future, work = self._waiting.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)


_pool = cache(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads


class Workers:
    """A handle on the process's one pool of this size, so that stages never compete for more cores."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self.queued_seconds = 0.0  # for which `run` found every thread busy with another stage

    def start[Result](
        self, work: Callable[[int, int], Result], count: int, urgent: bool = False
    ) -> list[Future[Result]]:
        """Begin `work(first, stop)` on ranges that together cover `count`."""
        tasks = min(count, self.threads * (1 if urgent else TASKS_PER_THREAD))
        spans = itertools.pairwise(count * i // tasks for i in range(tasks + 1))
        return [_pool(self.threads).submit(partial(work, *span), urgent) for span in spans]

    def run[Result](self, work: Callable[[int, int], Result], count: int) -> list[Result]:
        def timed(first: int, stop: int) -> Result:
            starts.append(time.perf_counter())
            return work(first, stop)

        starts = [time.perf_counter()]
        results = [future.result() for future in self.start(timed, count, urgent=True)]
        self.queued_seconds += starts[1] - starts[0]
        return results

    def map[Item, Result](self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order, with a bounded number in flight."""
        jobs = ([_pool(self.threads).submit(partial(work, item))] for item in items)
        for (future,) in started_ahead(jobs, 2 * self.threads):
            yield future.result()


def started_ahead[Result](jobs: Iterable[list[Future[Result]]], depth: int) -> Iterator[list[Future[Result]]]:
    """Yield each job once `depth` later ones have been started. Abandoned jobs are cancelled."""
    pending: deque[list[Future[Result]]] = deque()
    try:
        for job in jobs:
            pending.append(job)
            if len(pending) > depth:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        for job in pending:
            for future in job:
                future.cancel()
