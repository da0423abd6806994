"""Reading pictures for a loader, with one rule for bad files."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from ...common.errors import UserError
from ...common.progress import say
from ..randomness import Purpose, derived_seed
from .decode import Picture, open_picture
from .pixels import BadImage, PixelFormat
from .sources import Source

Result = TypeVar("Result")
STAND_IN_TRIES = 64
ALWAYS_TOLERATED = 3  # so that a small folder is not stopped by a file or two


class Reader:
    """A bad file is named once, and another image stands in for it, chosen from its id alone."""

    def __init__(self, source: Source, pixel_format: PixelFormat, max_bad_share: float = 0.05) -> None:
        self.source, self.format, self._max_bad_share = source, pixel_format, max_bad_share
        self.bad: dict[int, str] = {}
        self.seconds = defaultdict[str, float](float)  # thread time by stage, to name the slowest one
        self._lock = threading.Lock()

    def use(self, image: int, work: Callable[[Picture], Result], data: bytes | None = None) -> tuple[int, Result]:
        """Run `work` on the image, or on its stand-in if either raises BadImage. Gives the id that served.

        A loader that has read the image's file itself passes its `data`.
        """
        candidate = image
        for attempt in range(STAND_IN_TRIES):
            try:
                started = time.perf_counter()
                data = data if data and not attempt else self.source.read(candidate)
                self.seconds["read"] += time.perf_counter() - started
                return candidate, work(open_picture(data))
            except BadImage as fault:
                self._record(candidate, str(fault))
            candidate = derived_seed(Purpose.STAND_IN, image, attempt) % len(self.source)
        raise self._too_many()

    def _record(self, image: int, reason: str) -> None:
        with self._lock:
            too_many = len(self.bad) > max(self._max_bad_share * len(self.source), ALWAYS_TOLERATED)
            if image not in self.bad and not too_many:
                self.bad[image] = reason
                say(f"Bad file {self.source.name(image)}: {reason}")
            if len(self.bad) > max(self._max_bad_share * len(self.source), ALWAYS_TOLERATED):
                raise self._too_many()

    def _too_many(self) -> UserError:
        return UserError(
            f"At least {len(self.bad)} of the {len(self.source)} files in {self.source.path} are bad; the limit is "
            f"{self._max_bad_share:.0%}. List them with `viewmill scan`, or raise --loading.max_bad_share."
        )
