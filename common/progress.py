"""Progress on standard error: a live bar in a terminal, and a line now and then in a log."""

import sys
import time
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

LOG_SECONDS = 10


def printable(text: str) -> str:
    """Control characters, which file names can hold, become escapes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    """One line for the user."""
    with suppress(OSError):  # a dead launcher or a full disk must not keep a run from saving
        print(printable(message), file=sys.stderr, flush=True)


class Progress:
    def __init__(self, title: str, total: int, done: int = 0, shown: bool = True) -> None:
        self._title = title
        self.total = total
        self._shown = shown
        self._first_update: tuple[int, float] | None = None  # how much was done, and when
        self._logged = time.monotonic()
        self._bar = progress.Progress(
            progress.BarColumn(16),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            disable=not (shown and sys.stderr.isatty()),
            transient=True,
        )
        self._task = self._bar.add_task(title, total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: int, detail: str = "", log: bool = False) -> None:
        done = min(done, self.total)  # a last batch may be short
        now = time.monotonic()
        parts = f"{self._title} {done:,}/{self.total:,}", detail, self._time_left(done, now)
        line = "  ".join(filter(None, parts))
        self._bar.update(self._task, completed=done, total=self.total, description=line)
        is_due = self._bar.disable and now - self._logged >= LOG_SECONDS
        if self._shown and (log or is_due):
            self._logged = now
            say(line)

    def _time_left(self, done: int, now: float) -> str:
        """At the speed since the first update. The work before that one includes start-up and compilation."""
        self._first_update = self._first_update or (done, now)
        first_done, started = self._first_update
        if done <= first_done:
            return ""
        seconds = (now - started) * (self.total - done) / (done - first_done)
        return f"{timedelta(seconds=round(seconds))} left"
