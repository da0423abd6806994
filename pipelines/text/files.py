"""Sentences from a file with one a line, from CSV or TSV, or from JSON Lines."""

from collections.abc import Sequence
from pathlib import Path

from ...common.errors import UserError
from ..tables import (
    JSON_LINES,
    LABEL_HEADINGS,
    NUMBER,
    Table,
    heading,
    kind_of,
    one_spelling,
    read_table,
    read_text,
    write_table,
    writing,
)

# In the order in which supervised SimCSE takes them: anchors, their positives, their negatives.
ROLES = (
    ("text", "sentence", "review", "content", "body", "tweet", "comment", "utterance", "anchor", "premise", "query"),
    ("sent0", "sentence1", "text1", "texta", "sentencea", "question1"),
    ("sent1", "sentence2", "text2", "textb", "sentenceb", "question2", "positive", "entailment", "hypothesis"),
    ("sent2", "sentence3", "hardneg", "hardnegative", "negative", "contradiction"),
)
TEXT_HEADINGS = {name: role for role, names in enumerate(ROLES) for name in names}
SCORE_HEADINGS = ("score", "similarity", "similarityscore", "gold", "relatedness", "label")
# These are also the names of classes, so they do not show that a row is the header.
CLASS_NAMES = {"positive", "negative", "entailment", "contradiction", "question", "review", "comment", "query"}


class TextFile:
    def __init__(self, path: Path, columns: Sequence[str] = ()) -> None:
        """`columns` names those that hold the text. By default they are found by heading, or else by content."""
        self.path = path = path.expanduser()
        self.table = table = _read(path, columns)
        named = sorted(table.named(TEXT_HEADINGS), key=lambda column: TEXT_HEADINGS[heading(table.header[column])])
        self.text_columns = table.chosen(columns) or named or _wordy_columns(table)
        self.other_columns = [column for column in range(table.width) if column not in self.text_columns]

    def texts(self) -> list[list[str]]:
        """A list for each column of text."""
        return [self.table.column(column, "sentence") for column in self.text_columns]

    def sentences(self) -> list[str]:
        """Row by row."""
        return [sentence for row in zip(*self.texts(), strict=True) for sentence in row]

    def label_columns(self) -> list[int]:
        named = [column for column in self.table.named(LABEL_HEADINGS) if column in self.other_columns]
        samples = {column: self.table.sample(column) for column in self.other_columns}
        return named or [column for column, cells in samples.items() if 1 < len(set(cells)) < len(cells)]

    def has_labels_or_scores(self) -> bool:
        """Whole numbers that never repeat only number the rows."""
        cells = (cell for column in self.other_columns for cell in self.table.sample(column))
        fractions = any(NUMBER.fullmatch(cell) and not cell.isdecimal() for cell in cells)
        return fractions or bool(self.label_columns() or self.table.named(SCORE_HEADINGS))

    def labelled(self) -> tuple[list[str], list[str]]:
        labels = self.label_columns()
        if len(self.text_columns) != 1 or len(labels) != 1:
            raise UserError(
                f"{self.path} must have one column of text and one of labels, but seems to have "
                f"{len(self.text_columns)} and {len(labels)}. Head them 'text' and 'label'."
            )
        return self.texts()[0], one_spelling(self.table.column(labels[0], "label"))

    def scored_pairs(self) -> tuple[list[str], list[str], list[float]]:
        scores = self.table.named(SCORE_HEADINGS)[:1] or self.other_columns
        if len(self.text_columns) != 2 or len(scores) != 1:
            raise UserError(
                f"{self.path} must have two columns of text and one of scores, but seems to have "
                f"{len(self.text_columns)} and {len(scores)}. Head them 'sentence1', 'sentence2' and 'score'."
            )
        first, second = self.texts()
        return first, second, self.table.numbers(scores[0], "score")

    def write_copies(self, path: Path, copies: list[list[str]]) -> None:
        """Each row again for each of its `copies`, which take the place of its text."""
        table, (column,) = self.table, self.text_columns
        rows = (
            [*cells[:column], text, *cells[column + 1 :], *[""] * (table.width - len(cells))]
            for (_, cells), own in zip(table.rows, copies, strict=True)
            for text in own
        )
        if table.width == 1 and kind_of(path) not in (".csv", ".tsv", *JSON_LINES):
            with writing(path) as file:
                file.writelines(" ".join(text.split()) + "\n" for (text,) in rows)
        else:
            others = {each: "label" if table.width == 2 else f"column{each + 1}" for each in self.other_columns}
            header = table.header or [others.get(each, "text") for each in range(table.width)]
            write_table(path, header, rows, headed=bool(table.header))


def _read(path: Path, columns: Sequence[str]) -> Table:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file with one sentence a line, a CSV or TSV file, or JSON Lines.")
    if kind_of(path) not in (".csv", ".tsv", *JSON_LINES):
        lines = [
            (line, text)
            for line, text in enumerate(read_text(path).replace("\N{NO-BREAK SPACE}", " ").split("\n"), 1)
            if text.strip()
        ]
        if 2 * sum("\t" in text.strip() for _, text in lines[:200]) < len(lines[:200]):
            return Table(path, [], [(line, [text.strip()]) for line, text in lines])
    names = {heading(name) for name in columns if not name.isdecimal()}
    return read_table(path, {*TEXT_HEADINGS, *LABEL_HEADINGS, *SCORE_HEADINGS} - CLASS_NAMES | names, "\t;,|")


def _wordy_columns(table: Table) -> list[int]:
    """Those whose cells seldom repeat and hold several words; or, for scripts without spaces, the only candidate."""
    if table.width == 1:
        return [0]
    samples = {column: table.sample(column) for column in range(table.width)}
    varied = {
        column: cells
        for column, cells in samples.items()
        if 10 * len(set(cells)) > len(cells) > 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    }
    wordy = [
        column for column, cells in varied.items() if sum(len(cell.split()) > 2 for cell in cells) > len(cells) / 2
    ]
    if not wordy and len(varied) != 1:
        raise UserError(f"It is not clear which column of {table.path} holds the text. Head it 'text'.")
    return wordy or list(varied)
