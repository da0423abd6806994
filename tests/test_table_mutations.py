"""A damaged list or table gives a message, or a result in which every row is used or counted."""

import gzip
import os
import random
import re

import pytest

from viewmill.common.errors import UserError
from viewmill.pipelines.graphs.files import read_graphs
from viewmill.pipelines.images.sources.listing import open_listing
from viewmill.pipelines.interactions.files import read_pairs
from viewmill.pipelines.text.files import TextFile

MUTATIONS = int(os.environ.get("VIEWMILL_MUTATIONS", 60))
ROWS = range(24)
INSERTS = [
    *'",;\t |\n\r\0#\\',
    "::",
    '""',
    "NaN",
    "1e999",
    "-",
    "\ufeff",
    "²",
    "٣",
    "\u2028",
    "9" * 30,
    "\n\n",
    "Total",
]
LISTS = [
    "path,label\n" + "".join(f"{row}.jpg,{'ab'[row % 2]}\n" for row in ROWS),
    "".join(f"{row}.jpg {row % 3}\n" for row in ROWS),
    "".join(f"{row}.jpg\n" for row in ROWS),
    "id\tclass\n" + "".join(f"{row}\t{'ab'[row % 2]}\n" for row in ROWS),
]


def counted(account):
    """The sum of the numbers that the user is shown."""
    return sum(int(number) for number in re.findall(r"(\d+) (?:left out|\w+ in use)", account))


def pairs(path):
    return counted(read_pairs(path, timed="time" in path.name).account.describe("pairs"))


def edges(path):
    return counted(read_graphs(path).account)


def labelled(path):
    file = TextFile(path)
    file.labelled()
    return counted(file.table.account.describe("rows"))


def scored(path):
    file = TextFile(path)
    file.scored_pairs()
    return counted(file.table.account.describe("rows"))


TABLES = [
    (pairs, "time.csv", "user,item,label,time\n" + "".join(f"u{row % 5},{row},{row % 2},{row}\n" for row in ROWS)),
    (pairs, "a.dat", "".join(f"{row % 5}::{row}::4::97830{row:04}\n" for row in ROWS)),
    (pairs, "a.jsonl", "".join(f'{{"user": {row % 5}, "item": "i{row}"}}\n' for row in ROWS)),
    (edges, "a.txt", "# a ring\n" + "".join(f"{row} {(row + 1) % 24}\n" for row in ROWS)),
    (edges, "a.csv", "graph,source,target\n" + "".join(f'{row % 3},"n{row}","n{row + 3}"\n' for row in ROWS)),
    (labelled, "a.csv", "text,label\n" + "".join(f'"This, you see, is {row}",{row % 2}\n' for row in ROWS)),
    (labelled, "a.txt", "".join(f"{row % 2} What is number {row} ?\n" for row in ROWS)),
    (scored, "a.tsv", "".join(f"It is {row} now\tIt was {row} then\t{row / 5}\n" for row in ROWS)),
]


def mutated(data, generator):
    for _ in range(generator.choice([1, 1, 2, 4])):
        at = generator.randrange(len(data) + 1)
        insert = generator.choice(INSERTS).encode()
        data = generator.choice(
            [
                data[:at] + insert + data[at:],
                data[:at] + insert + data[at + 1 :],
                data[:at] + data[at + generator.choice([1, 1, 9]) :],
                data[:at] + generator.randbytes(1) + data[at + 1 :],
                data[:at] + data[max(at - 20, 0) :],
                data[:at],
            ]
        )
    return data


def filled_lines(data):
    """The fewest and the most rows that the text can be said to have. Only a whole quoted cell may span lines."""
    text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    most = sum(bool(line.strip()) for line in text.split("\n"))
    joined = re.sub(r'"[^"]*"', lambda cell: cell[0].replace("\n", " "), text)
    return sum(bool(re.search(r"\w", line)) for line in joined.split("\n")), most


@pytest.mark.parametrize("zipped", [False, True])
def test_mutated_tables(tmp_path, zipped):
    results = 0
    for seed in range(MUTATIONS // 4 if zipped else MUTATIONS):
        read, name, text = TABLES[seed % len(TABLES)]
        path = tmp_path / (name + ".gz" * zipped)
        clean = gzip.compress(text.encode(), mtime=0) if zipped else text.encode()
        path.write_bytes(mutated(clean, random.Random(seed)))
        try:
            rows = read(path)
        except UserError as error:
            assert path.name in str(error), seed
            continue
        results += 1
        data = gzip.decompress(path.read_bytes()) if zipped else path.read_bytes()
        fewest, most = filled_lines(data)
        assert fewest <= rows <= most, seed
    assert zipped or results > MUTATIONS / 10


def test_mutated_lists(tmp_path):
    for row in ROWS:
        (tmp_path / f"{row}.jpg").touch()
    path = tmp_path / "list.csv"
    results = 0
    for seed in range(MUTATIONS):
        text = LISTS[seed % len(LISTS)]
        path.write_bytes(mutated(text.encode(), random.Random(seed)))
        try:
            files = open_listing(path)
        except UserError as error:
            assert path.name in str(error), seed
            continue
        results += 1
        rows = len(files) + sum(map(len, files.left_out.values()))
        fewest, most = filled_lines(path.read_bytes())
        has_header = not text[0].isdecimal() and "the header" not in files.left_out
        assert fewest - has_header <= rows <= most, seed
    assert results > MUTATIONS / 10
