"""Pairs of a user and an item, from a table."""

from collections.abc import Sequence
from pathlib import Path

from ..tables import heading, read_table

_USERS = ("user", "customer", "member", "visitor", "reviewer", "client", "account", "listener", "buyer")
_ITEMS = ("item", "product", "movie", "artist", "song", "track", "book", "article", "business", "video", "game")
USER_HEADINGS = ("uid", *(name + ending for name in _USERS for ending in ("", "id", "name")))
ITEM_HEADINGS = ("iid", "sku", "asin", "isbn", *(name + ending for name in _ITEMS for ending in ("", "id")))


def read_pairs(path: Path, columns: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The user and the item of each pair. A row is a pair; or, if rows differ in length, a user and all their items."""
    names = (heading(name) for name in columns if not name.isdecimal())
    table = read_table(path.expanduser(), (*USER_HEADINGS, *ITEM_HEADINGS, *names))
    if table.is_ragged and not columns:
        if faulty := [line for line, cells in table.rows if not all(cells)]:
            raise table.fault(faulty[0], "an id is missing")
        pairs = [(user, item) for _, (user, *items) in table.rows for item in items]
        return [user for user, _ in pairs], [item for _, item in pairs]
    users, items = table.chosen(columns) or table.pair(USER_HEADINGS, ITEM_HEADINGS, "'user' and 'item'")
    return table.ids("user", users)[0], table.ids("item", items)[0]
