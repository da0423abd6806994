"""Reading pictures for a loader, with one rule for bad files."""

import threading
import time
from collections.abc import Callable, Iterator

from ...common.errors import UserError
from ...common.progress import say
from ...common.timing import StageTimer
from ..randomness import Purpose, derived_seed
from .decode import open_picture
from .picture import Picture
from .pixels import BadImage, PixelFormat
from .sources import Source
from .strays import mention_stray

STAND_IN_TRIES = 64
ALWAYS_TOLERATED = 3  # so that a small folder is not stopped by a file or two


class Reader:
    """A bad file is named once, and another image stands in for it, chosen from its id alone.

    With a `max_bad_share` of 1, one readable image is enough.
    """

    def __init__(self, source: Source, pixel_format: PixelFormat, max_bad_share: float = 0.05) -> None:
        self.source = source
        self.format = pixel_format
        self.bad: dict[int, str] = {}
        self.seconds = StageTimer()
        self._max_bad_share = max_bad_share
        self._most_bad = max(max_bad_share * len(source), ALWAYS_TOLERATED)
        self._first_readable = 0  # every image before it is known to be bad
        self._lock = threading.Lock()

    def use[Result](
        self, image: int, work: Callable[[Picture], Result], data: bytes | None = None
    ) -> tuple[int, Result]:
        """Run `work` on the image, or on its stand-in if either raises BadImage. Gives the id that served.

        A loader that has read the image's file itself passes its `data`.
        """
        for candidate in self._candidates(image):
            try:
                started = time.perf_counter()
                content = data if data and candidate == image else self.source.read(candidate)
                self.seconds.add("read", time.perf_counter() - started)
                picture = open_picture(content)
                result = work(picture)
                mention_stray(self.source, candidate, picture, self.format)
                return candidate, result
            except BadImage as fault:
                self._record(candidate, str(fault))
        raise UserError(f"No image in {self.source.path} can be read. {self.source.name(image)}: {self.bad[image]}.")

    def _candidates(self, image: int) -> Iterator[int]:
        """The image, some stand-ins at random, and, where nearly all are bad, the first that is not."""
        yield image
        for attempt in range(STAND_IN_TRIES):
            yield derived_seed(Purpose.STAND_IN, image, attempt) % len(self.source)
        for candidate in range(self._first_readable, len(self.source)):
            self._first_readable = candidate
            yield candidate

    def _record(self, image: int, reason: str) -> None:
        with self._lock:
            if image not in self.bad and len(self.bad) <= self._most_bad:
                self.bad[image] = reason
                say(f"Bad file {self.source.name(image)}: {reason}")
            if len(self.bad) > self._most_bad:
                raise UserError(
                    f"At least {len(self.bad)} of the {len(self.source)} files in {self.source.path} are bad; "
                    f"the limit is {self._max_bad_share:.0%}. "
                    "List them with `viewmill scan`, or raise --loading.max_bad_share."
                )
