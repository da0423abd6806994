"""Saying, after a few steps, when the run will end."""

import statistics
import time
from datetime import datetime, timedelta
from typing import Any

from ...common.memory import in_gib, peak_memory
from ...methods import Output
from ...pipelines.batch import Batch
from .base import Hook, Run

# Steps after the first are timed until there are this many, or they have taken this long.
ENOUGH_STEPS = 30
ENOUGH_SECONDS = 30


class Forecast(Hook):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last_time: float | None = None
        self._elapsed = 0.0
        self._seconds: list[float] = []  # of each timed step, had its views been of full size
        self.is_given = False

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        if self.is_given:
            return
        run = self.run
        output.loss.item()  # waits for the device, in these first steps alone
        now = time.perf_counter()
        if self._last_time is not None:
            self._elapsed += now - self._last_time
            self._seconds.append((now - self._last_time) / run.task.work(range(run.step - 1, run.step), run.order))
        self._last_time = now
        is_enough = len(self._seconds) >= ENOUGH_STEPS or self._elapsed >= ENOUGH_SECONDS
        if run.hosts.all_reduce_max(is_enough)[0] or run.step == run.last_step:
            self.is_given = True
            self._say()
            if run.config.dry_run:
                run.last_step = run.step

    def _say(self) -> None:
        run = self.run
        peak = f"The peak memory so far is {in_gib(peak_memory(run.task.device))}."
        if run.step == run.last_step:
            run.say(peak)
            return
        # The median leaves out the steps that compile a kernel or fill a cache.
        left = statistics.median(self._seconds) * run.task.work(range(run.step, run.last_step), run.order)
        end = datetime.now() + timedelta(seconds=left)
        run.say(f"Training will end in about {timedelta(seconds=round(left))}, at {end:%Y-%m-%d %H:%M}. {peak}")
