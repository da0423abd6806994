"""How fast a run goes, and which stage limits it."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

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
    def __init__(self, stage_seconds: dict[str, float], batch_size: int) -> None:
        self._stages, self._batch_size = stage_seconds, batch_size
        self.totals: Any = Counter()  # wall time by stage; a wait is split among the stages behind it
        self.restart()

    def restart(self) -> None:
        self._started, self._waited, self._steps = time.perf_counter(), 0.0, 0
        self._stages_before = dict(self._stages)

    def timed(self, batches: Iterable[Any]) -> Iterator[Any]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            self._steps += 1
            yield batch
            asked = time.perf_counter()

    def read(self) -> dict[str, Any]:
        """Since the last restart."""
        elapsed = time.perf_counter() - self._started
        stages = {name: seconds - self._stages_before.get(name, 0) for name, seconds in dict(self._stages).items()}
        # Augmentation runs in the step's own thread; the other stages run ahead, and cost only the rest of the wait.
        shares = {"model": elapsed - self._waited, "augment": min(stages.pop("augment", 0), self._waited)}
        for stage, seconds in stages.items():
            shares[stage] = (self._waited - shares["augment"]) * seconds / (sum(stages.values()) or 1)
        self.totals.update(shares)
        return {
            "samples_per_second": self._steps * self._batch_size / elapsed,
            "data_wait": self._waited / elapsed,
            "limit": limiting_stage(shares),
        }


def limiting_stage(seconds: dict[str, float]) -> str:
    if seconds.get("model", 0) >= (1 - STARVED) * sum(seconds.values()):
        return "model"
    return max((stage for stage in seconds if stage != "model"), key=lambda stage: seconds[stage])
