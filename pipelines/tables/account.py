"""The account of some tables: every row is in use, or is counted and named as left out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

EXAMPLES = 3
Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class LeftOut:
    file: int
    reason: str
    lines: Numbers

    def __str__(self) -> str:
        lines = np.unique(self.lines)
        shown = ", ".join(map(str, lines[:EXAMPLES].tolist()))
        more = ", …" if len(lines) > EXAMPLES else ""
        return f"{len(self.lines):,} left out: {self.reason} (line{'s' * (len(lines) > 1)} {shown}{more})"


@dataclass(frozen=True)
class Account:
    """It follows the samples through every step that drops some, and so knows each one's file and line."""

    paths: tuple[str, ...]
    files: NDArray[np.int32]  # for each sample in use, its place in `paths`
    lines: Numbers  # and its line there
    left_out: tuple[LeftOut, ...] = ()
    notes: tuple[tuple[int, str], ...] = ()  # by file, how it was understood

    @classmethod
    def of(cls, path: object, lines: Numbers) -> Self:
        return cls((str(path),), np.zeros(len(lines), np.int32), lines)

    @classmethod
    def joined(cls, accounts: Sequence[Self]) -> Self:
        if len(accounts) == 1:
            return accounts[0]
        paths: list[str] = []
        files = []
        left_out: list[LeftOut] = []
        notes: list[tuple[int, str]] = []
        for account in accounts:
            first = len(paths)
            paths += account.paths
            files.append(first + account.files)
            left_out += [replace(entry, file=first + entry.file) for entry in account.left_out]
            notes += [(first + file, note) for file, note in account.notes]
        lines = np.concatenate([account.lines for account in accounts])
        return cls(tuple(paths), np.concatenate(files), lines, tuple(left_out), tuple(notes))

    def without(self, dropped: Mask, reason: str) -> Self:
        if not dropped.any():
            return self
        entries = [
            LeftOut(file, reason, self.lines[dropped & (self.files == file)])
            for file in np.unique(self.files[dropped]).tolist()
        ]
        return replace(
            self, files=self.files[~dropped], lines=self.lines[~dropped], left_out=(*self.left_out, *entries)
        )

    def repeated(self, counts: Numbers | int) -> Self:
        """For rows that give several samples each."""
        return replace(self, files=self.files.repeat(counts), lines=self.lines.repeat(counts))

    def noting(self, note: str | None) -> Self:
        """The note, if there is one, holds for every file."""
        if note is None:
            return self
        return replace(self, notes=(*self.notes, *((file, note) for file in range(len(self.paths)))))

    def count(self, reason: str) -> int:
        return sum(len(entry.lines) for entry in self.left_out if entry.reason == reason)

    def describe(self, samples: str) -> str:
        """`samples` is the word for them, such as `pairs`."""
        used = np.bincount(self.files, minlength=len(self.paths))
        lines = []
        for file, path in enumerate(self.paths):
            lines.append(f"{path}: {used[file]:,} {samples} in use")
            lines += [f"  {note}" for owner, note in self.notes if owner == file]
            lines += [f"  {entry}" for entry in self.left_out if entry.file == file]
        return "\n".join(lines)
