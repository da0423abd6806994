"""How many threads decode. On small pictures several are slower than one, as they spend their time passing the GIL."""

from ....common.workers import Workers

MOST_SMALL_PIXELS = 128 * 128
SLOW_SECONDS = 1e-4  # for a picture, from which more threads gain more than they lose
PATIENCE = 3  # slow tasks in a row; one alone may have loaded a kernel


class DecodingThreads:
    """All at first. Small pictures then get one, for as long as it is quick, which it is not on a slow disk."""

    def __init__(self, everyone: Workers) -> None:
        self.current = everyone
        self._everyone = everyone
        self._single = Workers(1)
        self._has_seen_pictures = False
        self._slow_tasks = 0

    def record(self, workers: Workers, pictures: int, pixels: int, seconds: float) -> None:
        """Of a task that ran on `workers`."""
        if not self._has_seen_pictures:
            self._has_seen_pictures = True
            if pixels <= MOST_SMALL_PIXELS * pictures:
                self.current = self._single
        elif workers is self._single:
            self._slow_tasks = self._slow_tasks + 1 if seconds > SLOW_SECONDS * pictures else 0
            if self._slow_tasks == PATIENCE:
                self.current = self._everyone
