"""A column of ids, held as each distinct name once and a number for each row."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Self
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from .account import Mask, Numbers
from .words import sorted_names


def numbered(cells: Sequence[Hashable], names: Sequence[Hashable]) -> Numbers:
    """Each cell's place among the names, or −1."""
    numbers = {name: number for number, name in enumerate(names)}
    return np.fromiter(map(numbers.get, cells, repeat(-1)), np.int64, len(cells))


def repeats(keys: Numbers) -> Mask:
    """True where the same key has come before. No key is negative."""
    row_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + row_bits > 63:
        keys = np.unique(keys, return_inverse=True)[1]
    # With each row's number in its key's low bits, a plain sort does the work of a stable argsort, and much faster.
    packed = keys << row_bits
    packed += np.arange(len(keys))
    packed.sort()
    rising = packed >> row_bits
    later_copies = packed[1:][rising[1:] == rising[:-1]]
    repeated = np.zeros(len(keys), bool)
    repeated[later_copies % (1 << row_bits)] = True
    return repeated


@dataclass(frozen=True)
class Names:
    distinct: list[str]  # in the order of `sorted_names`
    codes: Numbers  # each row's place in `distinct`

    @classmethod
    def of(cls, cells: Sequence[str]) -> Self:
        distinct = sorted_names(cells)
        return cls(distinct, numbered(cells, distinct))

    @classmethod
    def from_arrow(cls, cells: pa.Array) -> Self:
        encoded = cells.dictionary_encode()
        return cls.of(encoded.dictionary.to_pylist()).at(encoded.indices.to_numpy())

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        distinct = sorted_names(name for part in parts for name in part.distinct)
        return cls(distinct, np.concatenate([part.among(distinct) for part in parts]))

    def __len__(self) -> int:
        return len(self.codes)

    def at(self, rows: Mask | Numbers) -> Self:
        """These rows. A name that none of them has is forgotten."""
        codes = self.codes[rows]
        used = np.bincount(codes, minlength=len(self.distinct)) > 0
        if used.all():
            return type(self)(self.distinct, codes)
        distinct = [self.distinct[code] for code in np.flatnonzero(used).tolist()]
        return type(self)(distinct, (used.cumsum() - 1)[codes])

    def among(self, names: Sequence[str]) -> Numbers:
        """Each row's place among other names, or −1."""
        return numbered(self.distinct, names)[self.codes]

    def lookalikes(self) -> str | None:
        """A note, if two names differ only in letter case, in the width of their letters, or by a full stop."""
        seen: dict[str, str] = {}
        for name in self.distinct:
            earlier = seen.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
            if earlier != name:
                return f"ids such as {earlier!r} and {name!r} look alike, but are kept apart"
        return None

    def tolist(self) -> list[str]:
        return [self.distinct[code] for code in self.codes.tolist()]
