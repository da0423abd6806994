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


def say(message: str) -> None:
    """One line for the user. Control characters, which file names can hold, are shown as escapes."""
    line = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    with suppress(OSError):  # a dead launcher or a full disk must not keep a run from saving
        print(line, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, title: str, total: int, done: int = 0, shown: bool = True) -> None:
        self._title = title
        self.total = total
        self._first = done
        self._shown = shown
        self._started = time.monotonic()
        self._logged = self._started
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
        now = time.monotonic()
        left = (now - self._started) * (self.total - done) / max(done - self._first, 1)
        parts = f"{self._title} {done:,}/{self.total:,}", detail, f"{timedelta(seconds=round(left))} left"
        line = "  ".join(filter(None, parts))
        self._bar.update(self._task, completed=done, total=self.total, description=line)
        is_due = self._bar.disable and now - self._logged >= LOG_SECONDS
        if self._shown and (log or is_due):
            self._logged = now
            say(line)
