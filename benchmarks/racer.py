"""A pipeline that runs in processes of its own, and is timed in turns with its rivals."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import torch

CLOCK_TICK = 0.01  # seconds, in which Linux counts another process's CPU time
Tick = Callable[[int], None]  # a racer calls it with the number of items it has just finished


def _run_racer(racer: Callable[[Tick], None], progress: Any) -> None:
    os.setpgrp()
    os.dup2(2, 1)  # standard output is for the report
    multiprocessing.set_start_method("fork", force=True)

    running: list[Any] = []

    def tick(items: int) -> None:
        if torch.cuda.is_initialized():  # the host may be one batch ahead of the GPU, and no more
            running.append(torch.cuda.current_stream().record_event())
            if len(running) > 1:
                running.pop(0).synchronize()
        with progress.get_lock():
            progress[0] += items
            progress[1] += 1

    racer(tick)


class Racer:
    """A contender that runs for ever in its own process group, and is frozen outside its turns."""

    def __init__(self, name: str, racer: Callable[[Tick], None], context: Any) -> None:
        self.name = name
        self.rates: list[float] = []
        self.cpu_rates: list[float] = []
        self.peak = 0.0
        self._progress = context.Array("q", 2)
        self._process = context.Process(target=_run_racer, args=(racer, self._progress))
        self._process.start()

    def turn(self, seconds: float, ticks: int) -> float:
        """Items a second. A turn starts and ends on a batch, and takes a batch from each worker equally often."""
        progress = self._progress.get_obj()
        settled = progress[1] + 2 * torch.cuda.is_available()  # a GPU finishes its work while the host is frozen
        self.signal(signal.SIGCONT)
        while progress[1] < settled and self._process.is_alive():
            time.sleep(0.001)
        items, first = progress[:]
        cpu_started = self._cpu_seconds()
        started = time.perf_counter()
        while time.perf_counter() - started < seconds or progress[1] < first + ticks:
            if not self._process.is_alive():
                sys.exit(f"{self.name} failed.")
            time.sleep(max(seconds - (time.perf_counter() - started), 0.01))
        last = first + -(-(progress[1] + 1 - first) // ticks) * ticks
        while progress[1] < last and self._process.is_alive():
            time.sleep(0.002)
        self.signal(signal.SIGSTOP)
        rate = (progress[0] - items) / (time.perf_counter() - started)
        self.cpu_rates.append((progress[0] - items) / max(self._cpu_seconds() - cpu_started, CLOCK_TICK))
        self.peak = max(self.peak, self._total(lambda each: each.memory_full_info().pss / 1e6))
        return rate

    def _cpu_seconds(self) -> float:
        return self._total(lambda each: sum(each.cpu_times()[:4]))  # user and system, with those of ended children

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        process = psutil.Process(self._process.pid)
        total = 0.0
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):  # the compiler's helpers come and go
                total += measure(each)
        return total

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join()
