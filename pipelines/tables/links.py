"""Tables whose rows link two ids: a user and an item, or the two ends of an edge."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ...common.errors import UserError
from .files import File
from .reading import read_table
from .rows import PROBE_ROWS, Rows
from .table import Table, is_among
from .words import NO_VALUE, NUMBER, heading

REST = "rest"  # in `--columns 1,rest`: every other cell of a row is linked to its first
TIME_HEADINGS = ("timestamp", "time", "date", "datetime", "ts", "eventtime", "createdat", "unixreviewtime")
MEASURE_HEADINGS = ("rating", "score", "weight", "count", "price", "quantity", *TIME_HEADINGS)
TIME = re.compile(r"\d{9,13}([.,]\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?")  # Unix's, or a date
YES = ("true", "True", "TRUE", "yes", "Yes", "YES", "like", "liked", "positive")
NO = ("false", "False", "FALSE", "no", "No", "NO", "dislike", "disliked", "negative")
STARS = set("012345")
MOST_RATINGS = 21  # the distinct values in a column that is taken for ratings without being headed so
REGULAR_SHARE = 0.6  # of the rows have the usual width, unless they are lists


@dataclass(frozen=True)
class Roles:
    """What the two ids are called, and the headings that show their columns."""

    first: str
    second: str
    first_headings: Collection[str]
    second_headings: Collection[str]
    rating_headings: Sequence[str] = ()  # best first; none if the links have no ratings
    other_headings: Collection[str] = ()  # of columns that the caller reads
    may_be_lists: bool = False  # whether rows of differing lengths are taken for lists unasked


@dataclass(frozen=True)
class Links:
    table: Table  # a row for each link
    first: int
    second: int
    columns: tuple[str, ...]  # as given, but by heading where there is a header
    is_rated: bool


def read_links(
    path: File,
    roles: Roles,
    columns: Sequence[str] = (),
    min_rating: float | None = None,
    remembered: Sequence[str] = (),
) -> Links:
    """`columns` names the two ids' columns, and perhaps a rating's. A run's `remembered` ones serve where they fit."""
    names = [heading(name) for name in (*columns, *remembered) if not name.isdecimal() and name != REST]
    headings = {*roles.first_headings, *roles.second_headings, *roles.other_headings, *names}
    table = read_table(path, headings, comments="#%")
    columns = columns or _fitting(table, remembered)
    if len(columns) not in (0, 2, 3):
        raise UserError(f"--columns takes the {roles.first}'s column, the {roles.second}'s, and perhaps a rating's.")
    if tuple(columns) == ("1", REST) or (not columns and roles.may_be_lists and _holds_lists(table, roles)):
        table = _unrolled(table, roles)
        chosen = [0, 1]
        note = f"each row is one {roles.first} and all its {roles.second}s"
    else:
        chosen = table.chosen(columns) or find_pair(table, roles)
        columns = [table.name(column) for column in chosen] if columns else ()
        note = f"the {roles.first} is in column {table.name(chosen[0])}, the {roles.second} in {table.name(chosen[1])}"
    first, second = chosen[:2]
    table.require_width()
    table = table.noting(note).with_values(first, roles.first).with_values(second, roles.second)
    rating = chosen[2] if len(chosen) > 2 else _find_rating(table, roles, chosen, min_rating, asks=not columns)
    if rating is not None:
        table = _liked(table, rating, min_rating)
    elif min_rating is not None:
        table = table.noting("it has no ratings, so every row counts")
    return Links(table, first, second, tuple(columns), rating is not None)


def _fitting(table: Table, remembered: Sequence[str]) -> Sequence[str]:
    """Numbers say nothing about a file that has a header, nor headings about one that lacks them."""
    if any(name.isdecimal() for name in remembered) and table.header:
        return ()
    present = list(takewhile(lambda name: name == REST or table.find(name) is not None, remembered))
    return present if len(present) > 1 else ()  # held-out pairs often come without their ratings


def find_pair(table: Table, roles: Roles, advice: str = "") -> list[int]:
    """The two ids' columns. Without known headings they are the first two, where that leaves no doubt."""
    firsts = table.named(roles.first_headings)
    seconds = table.named(roles.second_headings)
    if firsts and seconds:
        return [firsts[0], seconds[0]]
    candidates = [column for column in table.columns if column not in table.named(roles.other_headings)]
    if len(candidates) < 2:
        raise UserError(f"{table.path} needs two columns, '{roles.first}' and '{roles.second}', but has one.")
    if table.header:
        is_clear = len(candidates) == 2 and not table.named([*MEASURE_HEADINGS, *roles.rating_headings])
    else:
        is_clear = not any(_could_hold_ids(table, column, *candidates[:2]) for column in candidates[2:])
    if not is_clear:
        raise _question(table, roles, advice)
    first, second = candidates[:2]
    return [second, first] if firsts == [second] or seconds == [first] else [first, second]


def _question(table: Table, roles: Roles, advice: str = "") -> UserError:
    example = " ".join(table.header or table.rows.lists(1)[0])[:80]
    advice = advice or (
        f"Name them, as in --columns 1,2 (give --columns 1,{REST} if each row is one {roles.first} and all its "
        f"{roles.second}s). Or head them"
    )
    return UserError(
        f"It is not clear which two columns of {table.path} to take; it starts with {example!r}. "
        f"{advice} '{roles.first}' and '{roles.second}'."
    )


def _could_hold_ids(table: Table, column: int, first: int, second: int) -> bool:
    """Whether a further column of a table without a header casts doubt on the first two."""
    sample = table.sample(column)
    if not sample or any(NUMBER.fullmatch(cell) and not cell.isdecimal() for cell in sample):
        return False  # fractions and signs belong to weights
    if table.count_distinct(first) == len(table):
        return True  # the first column may number the rows, or begin lists
    if holds_times(table, column) or set(sample) <= STARS:
        return False
    if holds_times(table, first) or holds_times(table, second):
        return True
    return table.count_distinct(column) >= table.count_distinct(second)


def holds_times(table: Table, column: int) -> bool:
    sample = table.sample(column)
    return bool(sample) and all(map(TIME.fullmatch, sample))


def _holds_lists(table: Table, roles: Roles) -> bool:
    widths = table.rows.widths[:PROBE_ROWS]
    if table.header or len(table) < 3 or (widths == table.width).mean() >= REGULAR_SHARE:
        return False
    if table.count_distinct(0) < len(table):
        raise _question(table, roles)  # pairs with a rating here and there would look the same
    return True


def _unrolled(table: Table, roles: Roles) -> Table:
    """From rows of an id and all that it is linked to, a row for each link."""
    table = table.without(table.rows.widths == 1, f"the {roles.first} has no {roles.second}s")
    rows = table.rows
    counts = rows.widths - 1
    owners = rows.starts.repeat(counts)
    places = np.arange(len(owners)) - (counts.cumsum() - counts).repeat(counts)
    cells = rows.cells.take(np.stack([owners, owners + 1 + places], axis=1).ravel())
    pairs = Rows(cells, 2 * np.arange(len(owners)), np.full(len(owners), 2), rows.lines.repeat(counts))
    return replace(table, header=[], rows=pairs, width=2, account=table.account.repeated(counts), index_columns=())


def _ratings(table: Table, column: int) -> NDArray[np.float64]:
    cells = table.rows.column(column)
    return np.select([is_among(cells, YES), is_among(cells, NO)], [1.0, 0.0], table.numbers_or_nan(column))


def _says_yes_or_no(ratings: NDArray[np.float64]) -> bool:
    return bool(np.isin(ratings[~np.isnan(ratings)], (-1, 0, 1)).all() and (ratings <= 0).any())


def _find_rating(table: Table, roles: Roles, ids: list[int], min_rating: float | None, asks: bool) -> int | None:
    others = [column for column in table.columns if column not in (*ids, *table.named(roles.other_headings))]
    named = [column for name in roles.rating_headings for column in table.named([name]) if column in others]
    if named:
        verdicts = (column for column in named if min_rating is None and _says_yes_or_no(_ratings(table, column)))
        return next(verdicts, named[0])
    others = [
        column for column in others if column not in table.named(TIME_HEADINGS) and not holds_times(table, column)
    ]
    if len(others) != 1:
        return None
    (column,) = others
    if roles.rating_headings and not table.header and column > max(ids):
        sample = {cell for cell in table.sample(column) if cell not in NO_VALUE}
        are_ratings = all(NUMBER.fullmatch(cell) or cell in YES + NO for cell in sample)
        return column if are_ratings and (min_rating is not None or len(sample) <= MOST_RATINGS) else None
    if asks and _says_yes_or_no(_ratings(table, column)):
        pair = ",".join(map(table.name, ids))
        raise UserError(
            f"Column {table.name(column)} of {table.path} may say which rows count. Give --columns "
            f"{pair},{table.name(column)} to leave out the rows where it is not 1, or --columns {pair} to take all."
        )
    return None


def _liked(table: Table, column: int, min_rating: float | None) -> Table:
    """Without the rows rated below `min_rating`; by default, without those rated 0 or less."""
    ratings = _ratings(table, column)
    name = f"column {table.name(column)}"
    if min_rating is not None:
        table = table.noting(f"a row counts if {name} is {min_rating:g} or more")
        return table.without(~(ratings >= min_rating), f"{name} is below {min_rating:g}, or is no number")
    if _says_yes_or_no(ratings):
        table = table.noting(f"a row counts if {name} is 1")
        return table.without(ratings != 1, f"{name} is not 1")
    if (ratings > 0).any():
        lowest = ratings[ratings > 0].min()
        table = table.noting(f"{name} counts from {lowest:g} to {np.nanmax(ratings):g}; --min-rating sets a threshold")
    return table.without(ratings <= 0, f"{name} is 0 or less")
