"""The time that each stage of the input pipeline takes, by which a run names its slowest stage."""

import threading
from collections import defaultdict


class StageTimer:
    """Seconds by stage, summed over threads."""

    def __init__(self) -> None:
        self._seconds = defaultdict[str, float](float)
        self._lock = threading.Lock()

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self._seconds[stage] += seconds

    def totals(self) -> dict[str, float]:
        with self._lock:
            return dict(self._seconds)
