"""Pairs of a user and an item, from tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...common.errors import UserError
from ..tables.account import Account, Mask, Numbers
from ..tables.links import TIME_HEADINGS, Links, Roles, holds_times, read_links
from ..tables.names import Names, repeats

_USERS = ("user", "customer", "member", "visitor", "reviewer", "client", "account", "listener", "buyer")
_ITEMS = ("item", "product", "movie", "artist", "song", "track", "book", "article", "business", "video", "game")
ROLES = Roles(
    "user",
    "item",
    first_headings=("uid", *(name + ending for name in _USERS for ending in ("", "id", "name"))),
    second_headings=("iid", "sku", "asin", "isbn", *(name + ending for name in _ITEMS for ending in ("", "id"))),
    rating_headings=(
        *("rating", "ratings", "bookrating", "stars", "overall", "score", "label", "target", "like", "liked"),
        *("click", "clicked", "isclick", "purchased", "bought", "relevance", "feedback", "weight", "count", "plays"),
    ),
    may_be_lists=True,
)
Times = NDArray[np.float64]


@dataclass(frozen=True)
class Pairs:
    users: Names
    items: Names

    @classmethod
    def of(cls, users: Sequence[str], items: Sequence[str]) -> Self:
        return cls(Names.of(users), Names.of(items))

    def __len__(self) -> int:
        return len(self.users)

    def at(self, rows: Mask | Numbers) -> Self:
        return type(self)(self.users.at(rows), self.items.at(rows))

    def keys(self) -> Numbers:
        """A number for each pair, which equal pairs share."""
        return self.users.codes * len(self.items.distinct) + self.items.codes

    def among(self, others: "Pairs") -> Mask:
        users = self.users.among(others.users.distinct)
        items = self.items.among(others.items.distinct)
        keys = users * len(others.items.distinct) + items
        return (users >= 0) & (items >= 0) & np.isin(keys, others.keys())

    def tolist(self) -> list[tuple[str, str]]:
        return list(zip(self.users.tolist(), self.items.tolist(), strict=True))


@dataclass(frozen=True)
class PairFile:
    """The distinct pairs of one or more tables."""

    pairs: Pairs
    account: Account
    columns: tuple[str, ...]  # those that the user named
    is_rated: bool  # whether any of the tables has ratings
    times: Times | None = None  # for each pair, its earliest

    def without(self, dropped: Mask, reason: str) -> Self:
        if not dropped.any():
            return self
        times = None if self.times is None else self.times[~dropped]
        return replace(self, pairs=self.pairs.at(~dropped), account=self.account.without(dropped, reason), times=times)


def read_pairs(
    paths: Path | Sequence[Path],
    columns: Sequence[str] = (),
    min_rating: float | None = None,
    remembered: Sequence[str] = (),
    timed: bool = False,
) -> PairFile:
    """A row is a pair; or, if rows differ in length, a user and all their items. See `read_links` for the options."""
    paths = [paths] if isinstance(paths, Path) else paths
    files = [read_links(path.expanduser(), ROLES, columns, min_rating, remembered) for path in paths]
    users = Names.joined([file.table.ids(file.first, "user") for file in files])
    items = Names.joined([file.table.ids(file.second, "item") for file in files])
    pairs = Pairs(users, items)
    keys = pairs.keys()
    times = _earliest(np.concatenate([_times(file) for file in files]), keys) if timed else None
    account = Account.joined([file.table.account for file in files])
    account = account.noting(users.lookalikes() or items.lookalikes())
    whole = PairFile(pairs, account, files[0].columns, any(file.is_rated for file in files), times)
    return whole.without(repeats(keys), "the pair has come before")


def _earliest(times: Times, keys: Numbers) -> Times:
    """For each row, the earliest time of its key."""
    distinct, groups = np.unique(keys, return_inverse=True)
    earliest = np.full(len(distinct), np.inf)
    np.minimum.at(earliest, groups, times)
    return earliest[groups]


def _times(file: Links) -> Times:
    table = file.table
    others = [column for column in table.columns if column not in (file.first, file.second)]
    named = [column for name in TIME_HEADINGS for column in table.named([name])]
    candidates = named[:1] or [column for column in others if holds_times(table, column)]
    if len(candidates) != 1:
        raise UserError(f"--split time needs to know which column of {table.path} holds the time. Head it 'timestamp'.")
    numbers = table.numbers_or_nan(candidates[0])
    if not np.isnan(numbers).any():
        return numbers
    dates = table.ids(candidates[0], "time", as_written=False)
    seconds = np.array([_seconds(date) for date in dates.distinct])[dates.codes]
    # Among numbers, the cell at fault is the one that is no number.
    faulty = np.isnan(numbers) if np.isnan(seconds).all() else np.isnan(seconds)
    table.refuse(faulty, "the times must all be numbers, or all be dates with the year first, as in 2024-01-31 14:30")
    return seconds


def _seconds(date: str) -> float:
    try:
        moment = datetime.fromisoformat(date.replace("/", "-"))
    except ValueError:
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
