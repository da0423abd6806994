"""Threads for decoding and kernels, and the reused buffers they write into."""

import math
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

Item = TypeVar("Item")
Result = TypeVar("Result")
TASKS_PER_THREAD = 4  # few enough to be cheap, enough to even out large and small pictures


def usable_cores() -> int:
    """This process's share of the cores it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@cache
def _executor(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="viewmill")


os.register_at_fork(after_in_child=_executor.cache_clear)  # a child inherits no threads


class Workers:
    """A handle on the process's one pool of this size, so that stages never compete for more cores."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()

    def submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return _executor(self.threads).submit(work, *arguments)

    def start(self, work: Callable[[int, int], Result], count: int) -> list[Future[Result]]:
        """Begin `work(first, stop)` on ranges that together cover `count`."""
        tasks = min(count, self.threads * TASKS_PER_THREAD)
        return [self.submit(work, *span) for span in pairwise(count * i // tasks for i in range(tasks + 1))]

    def run(self, work: Callable[[int, int], Result], count: int) -> list[Result]:
        return [future.result() for future in self.start(work, count)]

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order, with a bounded number in flight."""
        for (future,) in started_ahead(([self.submit(work, item)] for item in items), 2 * self.threads):
            yield future.result()


def started_ahead(jobs: Iterable[list[Future[Result]]], depth: int) -> Iterator[list[Future[Result]]]:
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


class Buffers:
    """Host arrays that are recycled once nothing refers to them, since fresh pages cost more than the kernels."""

    def __init__(self, pinned: bool = False) -> None:
        self._pinned = pinned
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> torch.Tensor:
        if self._pinned:  # torch recycles these itself, and waits for copies in flight
            return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), pin_memory=True)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        free = self._free[size]
        memory = free.pop() if free else np.empty(size, np.uint8)
        array = memory.view(dtype).reshape(shape)
        weakref.finalize(array, free.append, memory).atexit = False
        return torch.from_numpy(array)
