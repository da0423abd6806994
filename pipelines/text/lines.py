"""A file that has a sentence on each line, perhaps with a label before or after it."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ...common.errors import UserError
from ..tables.links import REST
from ..tables.reading import read_table, table_of, table_text
from ..tables.rows import PROBE_ROWS, WHOLE_LINE, split_plainly
from ..tables.table import Table

LINE = "line"  # as --columns: each line is all text
DELIMITERS = ("\t", ";", ",", "|")
MOST_CLASSES = 20  # among first words that are suspected of being labels
LINES_PER_CLASS = 5
NEARLY_ALL = 0.9
# A number, a label of fastText's or TREC's, or a usual name of a class.
LABEL = re.compile(r"[-+]?\d+(\.0)?|__label__\S+|[A-Z]+:\w+|pos(itive)?|neg(ative)?|neutral|spam|ham")
LABEL_FIRST = re.compile(rf"({LABEL.pattern})[,;:.)]? +\S")
# Prose has a space after such a mark.
DELIMITED_LABEL = re.compile(r"^[\w-]+[,;|]\S|\S[,;|][\w-]+$", re.ASCII)


def read_lines(path: Path, columns: Sequence[str], headings: Collection[str]) -> tuple[Table, Sequence[str]]:
    """The table, and the names of its text's columns if they are known."""
    text = table_text(path)
    whole = table_of(path, split_plainly(text, WHOLE_LINE), WHOLE_LINE)
    if tuple(columns) == (LINE,):
        return whole, ()
    top = [line for (line,) in whole.rows.lists(PROBE_ROWS)]
    if tuple(columns) != (REST,):
        if 2 * sum("\t" in line for line in top) >= len(top) or _nearly_all(DELIMITED_LABEL.search, top):
            return read_table(path, headings, DELIMITERS), columns
        if not _nearly_all(LABEL_FIRST.match, top):
            return whole, columns
        unlabelled = [not LABEL_FIRST.match(line) for line in whole.rows.column(0).to_pylist()]
        if any(unlabelled):
            raise UserError(
                f"{path}, line {whole.rows.lines[unlabelled.index(True)]}: it does not start with a label, as "
                f"the others do. Give --columns {REST} if every first word is a label, or --columns {LINE} if none is."
            )
    table = table_of(path, split_plainly(text, " ", most_cells=2), " ")
    return table.noting(f"each line's first word is a label; --columns {LINE} takes it for text"), ("2",)


def _nearly_all(matches: Callable[[str], object], lines: list[str]) -> bool:
    return len(lines) > 1 and sum(bool(matches(line)) for line in lines) >= NEARLY_ALL * len(lines)


def refuse_hidden_labels(path: Path, sentences: Sequence[str]) -> None:
    """Ask about lines that were read as text alone, but whose first or last words may be labels."""
    rows = [sentence.lower().split() for sentence in sentences]
    if _start_with_classes(rows):
        raise UserError(
            f"The lines of {path} may start with labels, such as {rows[0][0]!r}. "
            f"Give --columns {REST} to keep the first words as they are, or --columns {LINE} to edit them too."
        )
    lasts = [words[-1] for words in rows]
    if _nearly_all(LABEL.fullmatch, lasts) and len(set(lasts)) <= min(MOST_CLASSES, len(rows) / 2):
        raise UserError(
            f"The lines of {path} may end with labels, such as {lasts[0]!r}. "
            f"Put a tab before each label to keep it as it is, or give --columns {LINE} to edit it too."
        )


def _start_with_classes(rows: list[list[str]]) -> bool:
    """The rows start with a few words only, which are no common words and seldom stand anywhere else."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    firsts = {words[0] for words in rows}
    if not 1 < len(firsts) <= min(MOST_CLASSES, len(rows) / LINES_PER_CLASS):
        return False
    elsewhere = sum(word in firsts for words in rows for word in words[1:])
    return 2 * elsewhere < len(rows) and ENGLISH_STOP_WORDS.isdisjoint(firsts)
