"""--minutes: fitting the run's length, and with it every schedule, to the time that is left."""

import sys
import time
from collections import deque
from typing import Any, NamedTuple

from ...methods import Output
from ...pipelines.batch import Batch
from ..checkpoints import Checkpoint
from .base import Hook, Run

UNTIMED_STEPS = 2  # they compile kernels and fill caches
PROVISIONAL_STEPS = 1000  # at least, until the speed is known
TIMING_SHARE = 0.02  # of the time, between two looks at the speed
LONGEST_TIMING = 60  # seconds
REMEMBERED_TIMINGS = 5
MARGIN = 0.95  # a plan fills this share of the time left, so that it survives small delays
GROWS_UNTIL = 0.8  # of the time
SAVING_SECONDS = 3
SPARE_SHARE = 0.01  # of the time, in case the last scoring is slower than the first


class Reading(NamedTuple):
    step: int
    training_seconds: float


class Deadline(Hook):
    """Rank 0's clock decides. A resumed run keeps its length unless that would overrun, so it resumes exactly."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        request = run.config.request
        self._seconds = 60 * (request.minutes or 0)
        self._started = request.started
        self._most_steps = run.last_step if request.limits_length else sys.maxsize
        self._scoring_seconds = 0.0
        self._readings: deque[Reading] = deque(maxlen=REMEMBERED_TIMINGS + 1)
        self._first_timed_step = run.step + UNTIMED_STEPS
        self._is_planned = False
        self._earlier_seconds: float | None = None  # used before this launch

    @property
    def _elapsed(self) -> float:
        if self._earlier_seconds is not None and not self._readings:
            return self._earlier_seconds
        return time.monotonic() - self._started

    def state(self) -> Checkpoint:
        return Checkpoint({}, {"deadline": [self._elapsed, self._scoring_seconds]})

    def restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.step > self.run.config.request.first_step:
            self._earlier_seconds, self._scoring_seconds = checkpoint.values["deadline"]
            self._set_length(self.run.last_step)

    def on_start(self) -> None:
        run = self.run
        if self._earlier_seconds is None:
            self._scoring_seconds = run.throughput.evaluation_seconds
            self._set_length(min(max(run.last_step, run.step + PROVISIONAL_STEPS), self._most_steps))

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        run = self.run
        if run.step < self._first_timed_step or run.step == run.last_step:
            return
        (length,) = run.hosts.all_reduce_max(self._plan() if run.is_main else 0)
        if length != run.last_step:
            self._set_length(length)
            if run.is_main:
                run.folder.update({"steps": length})

    def _set_length(self, steps: int) -> None:
        self.run.last_step = steps
        self.run.stepper.method.setup.steps = steps
        self.run.config.request.planned_steps = steps

    def _plan(self) -> int:
        run = self.run
        now = Reading(run.step, time.monotonic() - run.throughput.evaluation_seconds)
        if not self._readings:
            if self._earlier_seconds is not None:  # starting again is not counted
                self._started = time.monotonic() - self._earlier_seconds
            self._readings.append(now)
        interval = min(TIMING_SHARE * self._seconds, LONGEST_TIMING)
        if now.training_seconds - self._readings[-1].training_seconds < interval:
            return run.last_step
        self._readings.append(now)

        fitting = self._steps_that_fit()
        planned = run.last_step - run.step
        may_grow = self._earlier_seconds is None and self._elapsed < GROWS_UNTIL * self._seconds
        is_too_short = may_grow and planned < MARGIN**2 * fitting
        length = run.last_step
        if planned > fitting or is_too_short:
            length = min(run.step + max(int(MARGIN * fitting), 1), self._most_steps)
        if not self._is_planned:
            self._is_planned = True
            epochs = length / run.order.steps_per_epoch
            run.say(
                f"In {self._seconds / 60:g} minutes, the run will reach about step {length:,} (epoch {epochs:.1f})."
            )
        return length

    def _steps_that_fit(self) -> float:
        """At the recent speed, beside the scoring that is still to come."""
        run = self.run
        oldest = self._readings[0]
        seconds = self._readings[-1].training_seconds - oldest.training_seconds
        seconds_per_work = seconds / run.task.work(range(oldest.step, run.step), run.order)
        coming = range(run.step, run.last_step)
        step_seconds = seconds_per_work * run.task.work(coming, run.order) / len(coming)
        left = self._seconds - self._elapsed
        scorings = 1.0
        if run.best_every:
            step_seconds += self._scoring_seconds / run.best_every
        else:
            scorings += max(run.config.monitor.evaluations - 1, 0) * max(left, 0) / self._seconds
        reserved = scorings * self._scoring_seconds + SAVING_SECONDS + SPARE_SHARE * self._seconds
        return (left - reserved) / step_seconds
