"""Files as people and spreadsheets save them read as the clean ones do, or the line at fault is named."""

import csv
import io
import json

import pytest

from viewmill.common.errors import UserError
from viewmill.pipelines.graphs.files import read_graphs
from viewmill.pipelines.interactions.files import read_pairs
from viewmill.pipelines.text.files import TextFile

SENTENCES = ['She said "no", twice; why?', "A plain one, with a comma", "Ünïcode | and more words", "The last of them"]
TABLES = {
    "labelled": (["Label", "Text"], list(zip("0110", SENTENCES, strict=True))),
    "scored": (["Sentence 1", "Sentence 2", "Score"], list(zip(SENTENCES, SENTENCES[::-1], "0152", strict=True))),
    "pairs": (["User ID", "Item ID"], [("ann lee", "x1"), ("007", "x,2"), ("007", "x1"), ("7", "x3")]),
    "edges": (["Source", "Target"], [("a", "b"), ("b", "c d"), ("c d", "a"), ("e", "a")]),
}
READERS = {
    "labelled": lambda path: list(zip(*TextFile(path).labelled()[::-1], strict=True)),
    "scored": lambda path: [(*row[:2], f"{row[2]:g}") for row in zip(*TextFile(path).scored_pairs(), strict=True)],
    "pairs": lambda path: read_pairs(path).pairs.tolist(),
    "edges": lambda path: (read_graphs(path).names, read_graphs(path).links.values.tolist()),
}
FORMS = {
    "no header": lambda header, rows: rows,
    "shouted header": lambda header, rows: [[f" {cell.upper()} " for cell in header], *rows],
    "titles": lambda header, rows: [["My export", ""], [], ["Saved in May"], header, *rows],
    "empty rows": lambda header, rows: [[""] * 2, header, rows[0], [], [""] * len(header), *rows[1:], [""] * 2],
    "empty columns": lambda header, rows: [["", *row, "", ""] for row in (header, *rows)],
    "other order": lambda header, rows: [[*row[1:], row[0]] for row in (header, *rows)],
    "an index": lambda header, rows: [["", *header], *([number, *row] for number, row in enumerate(rows))],
    "two exports joined": lambda header, rows: [header, *rows[:2], header, *rows[2:]],
}


def saved(path, rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    path.write_bytes(text.getvalue().encode("utf-8-sig"))
    return path


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("form", FORMS)
def test_saved_forms(tmp_path, kind, form):
    header, rows = TABLES[kind]
    expected = READERS[kind](saved(tmp_path / "clean.csv", [header, *rows]))
    assert expected == rows or expected[0] == ["a", "b", "e", "c d"]
    for dialect in ({}, {"delimiter": ";"}, {"delimiter": "\t"}, {"quoting": csv.QUOTE_ALL}):
        assert READERS[kind](saved(tmp_path / "saved.CSV", FORMS[form](header, rows), **dialect)) == expected


@pytest.mark.parametrize("kind", TABLES)
def test_json_lines(tmp_path, kind):
    header, rows = TABLES[kind]
    (path := tmp_path / "rows.jsonl").write_text(
        "\n\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows)
    )
    assert READERS[kind](path) == READERS[kind](saved(tmp_path / "clean.csv", [header, *rows]))


def test_plain_lines_and_unquoted_tabs_are_taken_as_they_are(tmp_path):
    lines = ["text", '"An open quote', "a, b", 'and its end"']
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(lines))
    (tmp_path / "tabs.tsv").write_text("".join(f"{number % 2}\t{line}\n" for number, line in enumerate(lines[1:])))
    assert TextFile(tmp_path / "lines.txt").sentences() == lines
    assert TextFile(tmp_path / "tabs.tsv").labelled() == (lines[1:], ["0", "1", "0"])


def test_decimal_commas_chosen_columns_comments_and_lists_of_items(tmp_path):
    (path := tmp_path / "file.csv").write_text("one two three;four five six;2,5\nseven of them;eight of them;0,25\n")
    assert TextFile(path).scored_pairs()[2] == [2.5, 0.25]
    assert TextFile(path, ["2"]).sentences() == ["four five six", "eight of them"]
    path.write_text("when,who,what\n1,u1,i1\n2,u2,i1\n")
    assert read_pairs(path, ["Who", "what"]).pairs.tolist() == [("u1", "i1"), ("u2", "i1")]
    path.write_text("0 5 6 7\n1 5\n2 6 8\n")
    assert read_pairs(path).pairs.tolist() == list(zip("000122", "567568", strict=True))
    path.write_text("# Directed graph, 3 nodes\n# FromNodeId\tToNodeId\n10\t9\n9\t2\n")
    assert read_graphs(path).names == ["2", "9", "10"]


@pytest.mark.parametrize(
    ("kind", "name", "text", "cause"),
    [
        ("labelled", "a.csv", "text,label\nfine,1\n\nno label,\nfine too,0\n", "a.csv, line 4: the label is missing"),
        ("labelled", "a.csv", "text,label\nfine,1\nstray, comma,0\nok,0\n", "line 3: it has 3 cells"),
        ("labelled", "a.csv", 'text,label\nfine,1\nok,1\n"open,0\nmore,1\n', "line 4: its quotes do not pair up"),
        ("labelled", "a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 2: it is not a whole JSON value"),
        ("labelled", "a.jsonl", '{"text": "a", "label": 1}\n{"label": 0}\n', "line 2: the sentence is missing"),
        ("scored", "a.tsv", "sent0\tsent1\tscore\na\tb\t1\nc\td\thigh\n", "line 3: the score, 'high', is not a number"),
        ("pairs", "a.csv", "u1,i1\nu2\nu3,i3\nu4,i4\n", "line 2: the item is missing"),
        ("pairs", "a.csv", "when,who,what\n1,2,3\n", "not clear which two columns"),
        ("pairs", "a.csv", "user,item\n", "holds no data"),
        ("pairs", "a.csv", "item_id,rating\n1,2\n", "not clear which two columns"),
        ("pairs", "a.csv", "user,item\na,1\nb,1.23457E+11\n", r"line 3: the item '1.23457E\+11' has been written"),
        ("edges", "a.csv", "1,2\n2,3.0\n3,1\n", "line 2: the node '3.0' has been written"),
        ("edges", "a.csv", "# made in May\n1,2\n#REF!,3\n3,1\n", "line 3: the node is missing"),
        ("edges", "a.txt", "1 2\n2 3\n3 4 5\n4 5\n", "line 3: it has 3 cells"),
    ],
)
def test_faults_are_named(tmp_path, kind, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        READERS[kind](tmp_path / name)
