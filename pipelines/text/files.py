"""Sentences from a file with one a line, from CSV or TSV, or from JSON Lines."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...common.errors import UserError
from ..tables.files import TABLE_SUFFIXES, kind_of, unescaped, write_table, writing
from ..tables.reading import read_table
from ..tables.table import Table
from ..tables.words import LABEL_HEADINGS, NUMBER, heading
from .lines import DELIMITERS, read_lines

# In the order in which supervised SimCSE takes them: anchors, their positives, their negatives.
ROLES = (
    ("text", "sentence", "review", "content", "body", "tweet", "comment", "utterance", "anchor", "premise", "query"),
    ("sent0", "sentence1", "text1", "texta", "sentencea", "question1"),
    ("sent1", "sentence2", "text2", "textb", "sentenceb", "question2", "positive", "entailment", "hypothesis"),
    ("sent2", "sentence3", "hardneg", "hardnegative", "negative", "contradiction"),
)
TEXT_HEADINGS = {name: role for role, names in enumerate(ROLES) for name in names}
SCORE_HEADINGS = ("score", "similarity", "gold", "relatedness")  # also as the end of a heading
# These are also the names of classes, so they do not show that a row is the header.
CLASS_NAMES = {"positive", "negative", "entailment", "contradiction", "question", "review", "comment", "query"}


class TextFile:
    def __init__(self, path: Path, columns: Sequence[str] = (), target: str | None = None) -> None:
        """`columns` names those that hold the text, and `target` that of the labels or scores.

        By default they are found by heading, or else by content.
        """
        self.path = path.expanduser()
        self.table, columns = _read(self.path, columns, target)
        self._target = self.table.chosen([target]) if target else []
        self.text_columns = self.table.chosen(columns) or _headed_columns(self.table) or _wordy_columns(self.table)
        self.other_columns = [column for column in self.table.columns if column not in self.text_columns]
        if self.table.width > 1:
            self.table = self.table.noting(
                f"the text is in column {', '.join(map(self.table.name, self.text_columns))}"
            )

    def texts(self) -> list[list[str]]:
        """A list for each column of text."""
        return [self.table.texts(column, "sentence") for column in self.text_columns]

    def sentences(self) -> list[str]:
        """Row by row."""
        return [sentence for row in zip(*self.texts(), strict=True) for sentence in row]

    def label_columns(self) -> list[int]:
        named = [column for column in self.table.named(LABEL_HEADINGS) if column in self.other_columns]
        samples = {column: self.table.sample(column) for column in self.other_columns}
        repeating = [column for column, cells in samples.items() if len(set(cells)) < len(cells)]
        varying = [column for column in repeating if len(set(samples[column])) > 1]
        return self._target or named or varying

    def _headed_scores(self) -> list[int]:
        headings = {column: heading(self.table.name(column)) for column in self.other_columns}
        exact = [column for column, name in headings.items() if name in SCORE_HEADINGS]
        by_ending = [column for column, name in headings.items() if name.endswith(SCORE_HEADINGS)]
        return exact[:1] or by_ending or self.table.named(["label"])

    def has_labels_or_scores(self) -> bool:
        """Whole numbers that never repeat only number the rows."""
        cells = (cell for column in self.other_columns for cell in self.table.sample(column))
        fractions = any(NUMBER.fullmatch(cell) and not cell.isdecimal() for cell in cells)
        return fractions or bool(self.label_columns() or self._headed_scores())

    def labelled(self) -> tuple[list[str], list[str]]:
        """The sentences and their labels. From here on, `table` is without the rows that say they have no label."""
        labels = self.label_columns()
        if len(self.text_columns) != 1 or len(labels) != 1:
            raise UserError(
                f"{self.path} must have one column of text and one of labels, but seems to have "
                f"{len(self.text_columns)} and {len(labels)}. Head them 'text' and 'label', "
                "or name them with `viewmill eval probe --columns TEXT,LABEL`."
            )
        self.table = self.table.with_values(labels[0], "label")
        return self.texts()[0], self.table.labels(labels[0])

    def scored_pairs(self) -> tuple[list[str], list[str], list[float]]:
        scores = self._target or self._headed_scores() or self.other_columns
        if len(self.text_columns) != 2 or len(scores) != 1:
            raise UserError(
                f"{self.path} must have two columns of text and one of scores, but seems to have "
                f"{len(self.text_columns)} and {len(scores)}. Head them 'sentence1', 'sentence2' and 'score', "
                "or name them with `viewmill eval sts --columns FIRST,SECOND,SCORE`."
            )
        first, second = self.texts()
        return first, second, self.table.numbers(scores[0], "score").tolist()

    def write_copies(self, path: Path, copies: list[list[str]]) -> None:
        """Each row again for each of its `copies`, which take the place of its text."""
        table = self.table
        if kind_of(path) not in TABLE_SUFFIXES and (table.width == 1 or table.delimiter == " "):
            with writing(path) as file:
                file.writelines(" ".join(" ".join(row).split()) + "\n" for row in self._copied_rows(copies))
            return
        header = table.header or [self._new_heading(column) for column in range(table.width)]
        write_table(path, header, self._copied_rows(copies), headed=bool(table.header))

    def _copied_rows(self, copies: list[list[str]]) -> Iterator[list[str]]:
        (column,) = self.text_columns
        for cells, texts in zip(self.table.rows.lists(), copies, strict=True):
            row = [unescaped(cell) for cell in cells] + [""] * (self.table.width - len(cells))
            for text in texts:
                yield [*row[:column], text, *row[column + 1 :]]

    def _new_heading(self, column: int) -> str:
        if column in self.text_columns:
            return "text"
        return "label" if self.table.width == 2 else f"column{column + 1}"


def _read(path: Path, columns: Sequence[str], target: str | None) -> tuple[Table, Sequence[str]]:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file with one sentence a line, a CSV or TSV file, or JSON Lines.")
    given = {heading(name) for name in (*columns, target) if name and not name.isdecimal()}
    headings = {*TEXT_HEADINGS, *LABEL_HEADINGS, *SCORE_HEADINGS} - CLASS_NAMES | given
    if kind_of(path) in TABLE_SUFFIXES:
        return read_table(path, headings, DELIMITERS), columns
    return read_lines(path, columns, headings)


def _headed_columns(table: Table) -> list[int]:
    return sorted(table.named(TEXT_HEADINGS), key=lambda column: TEXT_HEADINGS[heading(table.header[column])])


def _wordy_columns(table: Table) -> list[int]:
    """Those whose cells seldom repeat and hold several words; or, for scripts without spaces, the only candidate."""
    if len(table.columns) == 1:
        return table.columns
    varied = []
    wordy = []
    for column in table.columns:
        cells = table.sample(column)
        numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
        if 10 * len(set(cells)) > len(cells) > 2 * numbers:
            varied.append(column)
            if 2 * sum(len(cell.split()) > 2 for cell in cells) > len(cells):
                wordy.append(column)
    if not wordy and len(varied) != 1:
        raise UserError(
            f"It is not clear which column of {table.path} holds the text. Head it 'text', or name it with --columns."
        )
    return wordy or varied
