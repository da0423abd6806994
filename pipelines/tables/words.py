"""What the words in a table mean: headings, numbers, labels, and marks of a missing value."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "sentiment")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
WHOLE_WITH_POINT = re.compile(r"(-?\d+)[.,]0+")
SPREADSHEET_ERRORS = frozenset({"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"})
# As pandas, R, databases and people write that there is no value.
NO_VALUE = frozenset(
    {"NaN", "nan", "NAN", "NA", "N/A", "n/a", "n.a.", "<NA>", "NULL", "null", "None", r"\N", "undefined"}
)
NO_NUMBER = frozenset({"-", "?", "none", "inf", "-inf"})  # these say so only among numbers
RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")


def heading(cell: str) -> str:
    """`User ID`, `user_id` and RecBole's `user_id:token` are one heading."""
    name = RECBOLE_TYPE.sub("", normalize("NFKC", cell).casefold())
    return re.sub(r"[\W_]", "", name)


def column_names(given: str | Iterable[str | int]) -> tuple[str, ...]:
    """The value of `--columns`, whose names are parted by commas or come as a list."""
    parts = [given] if isinstance(given, str) else given
    return tuple(name.strip() for part in parts for name in str(part).split(",") if name.strip())


def one_spelling(labels: Sequence[str]) -> list[str]:
    """`Cat` and `cat` are one class, under its commonest spelling. Single letters keep their case."""
    counts = Counter(labels)
    keys = {label: normalize("NFKC", label).casefold() if len(label) > 1 else label for label in counts}
    spellings = {keys[label]: label for label, _ in reversed(counts.most_common())}
    return [spellings[keys[label]] for label in labels]


def without_point(cell: str) -> str:
    """`1` for `1.0`, which is how pandas writes whole numbers in a column that has gaps."""
    match = WHOLE_WITH_POINT.fullmatch(cell)
    return match[1] if match else cell


def sorted_names(names: Iterable[str]) -> list[str]:
    """The distinct ones. Shorter come first, which puts whole numbers in order."""
    return sorted(sorted(set(names)), key=len)
