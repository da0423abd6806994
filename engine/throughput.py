"""How fast a run goes, and which stage limits it."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import median_low
from typing import NamedTuple

from ..common.timing import StageTimer

STARVED = 0.25  # the share of time spent waiting above which the data is the limit
WARM_UP = "warm-up"
FIRST_STEPS = 2
# Later, a new view size or kind of file may need another kernel. That step is far slower than the recent ones.
RECENT_STEPS = 5
STALL_FACTOR = 3
STALL_SECONDS = 0.25
EXCUSED_STALLS = 8  # stalls that keep coming are a stage's own
REMEDIES = {
    "read": "storage is slow: pack the data, and put it on a local disk",
    "decode": "pack with --short-side, or give the run more cores",
    "crop": "pack with --short-side, or give the run more cores",
    "augment": "use fewer extra Kornia steps",
    "views": "a larger batch makes them more cheaply",
    "model": "the data keeps up, so faster loading would buy nothing",
    WARM_UP: "the run was too short to show which stage limits it",
}


class Step(NamedTuple):
    asked: float  # the time at which its batch was asked for
    waited: float
    stages_before: dict[str, float]


class WarmUp:
    """Tells the steps that compile a kernel, load a library or fill a cache from those that show the run's pace."""

    def __init__(self) -> None:
        self._recent = deque[float](maxlen=RECENT_STEPS)
        self._stalls = 0

    def includes(self, step_seconds: float) -> bool:
        """Call it once for each step."""
        is_first = len(self._recent) < FIRST_STEPS
        is_stall = not is_first and step_seconds > STALL_FACTOR * median_low(self._recent) + STALL_SECONDS
        self._recent.append(step_seconds)
        self._stalls += is_stall
        return is_first or (is_stall and self._stalls <= EXCUSED_STALLS)


class Throughput:
    """Turns the thread time of the pipeline's stages into the run's wall time by stage."""

    def __init__(self, stages: StageTimer, batch_size: int) -> None:
        self._stages = stages
        self._batch_size = batch_size
        self._wall_time = StageTimer()
        self._warm_up = WarmUp()
        self.evaluation_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()
        self._waited = 0.0
        self._steps = 0
        self._step: Step | None = None
        self._wall_seconds = defaultdict[str, float](float)  # by "model", "wait" and WARM_UP
        self._thread_seconds = defaultdict[str, float](float)  # by stage, without the warm-up

    def timed[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self.restart()
        asked = time.perf_counter()
        stages_before = self._stages.totals()
        for batch in batches:
            self._step = Step(asked, time.perf_counter() - asked, stages_before)
            self._waited += self._step.waited
            self._steps += 1
            yield batch
            del batch  # the next one can then take its memory
            self._end_step()
            asked = time.perf_counter()
            stages_before = self._stages.totals()

    def _end_step(self) -> None:
        if self._step is None:
            return
        asked, waited, stages_before = self._step
        self._step = None
        seconds = time.perf_counter() - asked
        if self._warm_up.includes(seconds):
            self._wall_seconds[WARM_UP] += seconds
            return
        self._wall_seconds["wait"] += waited
        self._wall_seconds["model"] += seconds - waited
        for stage, total in self._stages.totals().items():
            self._thread_seconds[stage] += total - stages_before.get(stage, 0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Time that is not counted against the training speed."""
        started = time.perf_counter()
        yield
        self.evaluation_seconds += time.perf_counter() - started
        self.restart()

    def read(self) -> dict[str, float | str]:
        """Since the last restart."""
        self._end_step()
        elapsed = time.perf_counter() - self._started
        shares = dict(self._wall_seconds)
        waited = shares.pop("wait", 0)
        stages = dict(self._thread_seconds)
        # Augmentation runs in the step's own thread; the other stages run ahead, and cost only the rest of the wait.
        shares["augment"] = min(stages.pop("augment", 0), waited)
        for stage, seconds in stages.items():
            shares[stage] = (waited - shares["augment"]) * seconds / (sum(stages.values()) or 1)
        self.add(shares)
        return {
            "samples_per_second": self._steps * self._batch_size / elapsed,
            "data_wait": self._waited / elapsed,
            "limit": limiting_stage(shares),
        }

    def add(self, wall_time: Mapping[str, float]) -> None:
        for stage, seconds in wall_time.items():
            if stage in REMEDIES:
                self._wall_time.add(stage, seconds)

    def totals(self) -> dict[str, float]:
        return self._wall_time.totals()


def limiting_stage(seconds: Mapping[str, float]) -> str:
    """The warm-up is named only if there was nothing else."""
    steady = {stage: spent for stage, spent in seconds.items() if stage != WARM_UP}
    if not any(steady.values()):
        return WARM_UP
    waits = {stage: waited for stage, waited in steady.items() if stage != "model"}
    if sum(waits.values()) <= STARVED * sum(steady.values()):
        return "model"
    return max(waits, key=waits.__getitem__)
