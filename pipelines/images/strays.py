"""Telling the user of files that are unlike their set, and lose something in being made like it."""

import threading
from collections import defaultdict
from weakref import WeakKeyDictionary

from ...common.progress import say
from .picture import Picture
from .pixels import PixelFormat, describe_pixels
from .sources import Source

NAMED = 3  # files of each kind

# By source and not by reader, since each evaluation in a run has a new reader.
_named: WeakKeyDictionary[Source, defaultdict[str, set[int]]] = WeakKeyDictionary()
_lock = threading.Lock()


def mention_stray(source: Source, image: int, picture: Picture, wanted: PixelFormat) -> None:
    treatment = _treatment(picture, wanted)
    if treatment is None:
        return
    remark = f"is {describe_pixels(picture.dtype, picture.channels)} where {wanted} is read, so {treatment}"
    with _lock:
        named = _named.setdefault(source, defaultdict(set))[remark]
        if image in named or len(named) == NAMED:
            return
        named.add(image)
        ending = " Further such files are not named; `viewmill scan` counts them." if len(named) == NAMED else ""
        say(f"{source.name(image)} {remark}.{ending}")


def _treatment(picture: Picture, wanted: PixelFormat) -> str | None:
    """None for a file that is like its set, or that loses nothing, as a grey one among colour does."""
    if picture.channels == 3 and wanted.channels == 1:
        return "it is turned grey"
    if wanted.range is not None and wanted.range.applies_to(picture.dtype):
        return None if picture.dtype == wanted.range.dtype else "it is read in that range too"
    if picture.bits == 8:
        return None if wanted.bits == 8 else "its 0 and 255 are taken as black and white"
    return (
        None
        if picture.dtype.itemsize == wanted.dtype.itemsize
        else "it is scaled by its own values (--value-range sets one scale)"
    )
