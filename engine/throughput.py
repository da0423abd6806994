"""How fast a run goes, and which stage limits it."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from ..common.timing import StageTimer

Batch = TypeVar("Batch")

STARVED = 0.25  # the share of time spent waiting above which the data is the limit
REMEDIES = {
    "read": "storage is slow: pack the data, and put it on a local disk",
    "decode": "pack with --short-side, or give the run more cores",
    "crop": "pack with --short-side, or give the run more cores",
    "augment": "use fewer extra Kornia steps",
    "views": "a larger batch makes them more cheaply",
    "model": "the data keeps up, so faster loading would buy nothing",
}


class Throughput:
    """Turns the thread time of the pipeline's stages into the run's wall time by stage."""

    def __init__(self, stages: StageTimer, batch_size: int) -> None:
        self._stages = stages
        self._batch_size = batch_size
        self._wall_time = StageTimer()
        self.evaluation_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()
        self._waited = 0.0
        self._steps = 0
        self._stages_before = self._stages.totals()

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self.restart()
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            self._steps += 1
            yield batch
            del batch  # the next one can then take its memory
            asked = time.perf_counter()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Time that is not counted against the training speed."""
        started = time.perf_counter()
        yield
        self.evaluation_seconds += time.perf_counter() - started
        self.restart()

    def read(self) -> dict[str, float | str]:
        """Since the last restart."""
        elapsed = time.perf_counter() - self._started
        stages = {name: seconds - self._stages_before.get(name, 0) for name, seconds in self._stages.totals().items()}
        # Augmentation runs in the step's own thread; the other stages run ahead, and cost only the rest of the wait.
        shares = {"model": elapsed - self._waited, "augment": min(stages.pop("augment", 0), self._waited)}
        for stage, seconds in stages.items():
            shares[stage] = (self._waited - shares["augment"]) * seconds / (sum(stages.values()) or 1)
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
    waits = {stage: waited for stage, waited in seconds.items() if stage != "model"}
    if not waits or sum(waits.values()) <= STARVED * sum(seconds.values()):
        return "model"
    return max(waits, key=waits.__getitem__)
