"""Several sources as one."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from .base import Source, Split, combined_checksum
from .labels import label_names, number_classes


class Joined(Source):
    """Classes are matched by name. Each part's prefix goes before its names, unless they are absolute."""

    def __init__(self, path: Path, parts: Sequence[Source], prefixes: Sequence[str]) -> None:
        self.path = path
        self.sequential = any(part.sequential for part in parts)
        self.pack_command = parts[0].pack_command
        self.stored_checksum = combined_checksum(part.stored_checksum for part in parts)
        self._parts = parts
        self._prefixes = prefixes
        self._starts = list(accumulate(map(len, parts), initial=0))
        self.labels, self.classes = number_classes(
            [label for part in parts for label in label_names(part.labels, part.classes)]
        )
        if any(part.splits is not None for part in parts):
            self.splits = np.concatenate([_splits(part) for part in parts])
        for part, prefix in zip(parts, prefixes, strict=True):
            for reason, names in part.left_out.items():
                self.leave_out(reason, [prefixed(prefix, name) for name in names])

    def _locate(self, image: int) -> tuple[int, int]:
        """The part, and the image's id in it."""
        part = bisect_right(self._starts, image) - 1
        return part, image - self._starts[part]

    def name(self, image: int) -> str:
        part, own_id = self._locate(image)
        return prefixed(self._prefixes[part], self._parts[part].name(own_id))

    def read(self, image: int) -> bytes:
        part, own_id = self._locate(image)
        return self._parts[part].read(own_id)

    def open(self, image: int) -> BinaryIO:
        part, own_id = self._locate(image)
        return self._parts[part].open(own_id)

    def local_path(self, image: int) -> str | None:
        part, own_id = self._locate(image)
        return self._parts[part].local_path(own_id)

    def sizes(self) -> NDArray[np.int64]:
        return np.concatenate([part.sizes() for part in self._parts])

    def names_and_labels(self) -> bytes:
        """Without the prefixes, which change when the data is moved."""
        return b"".join(part.names_and_labels() for part in self._parts)


def prefixed(prefix: str, name: str) -> str:
    return name if name.startswith("/") else prefix + name


def _splits(part: Source) -> NDArray[np.int8]:
    return np.full(len(part), Split.TRAIN, np.int8) if part.splits is None else part.splits
