"""Every row of a table is used, or is counted and named as left out. Where a file is ambiguous, a question is asked."""

import gzip
import json
import random
import shutil

import numpy as np
import pytest

from held_support import write_tu
from support import refusal, run_command
from viewmill.common.errors import UserError
from viewmill.pipelines.graphs.files import read_graphs
from viewmill.pipelines.images.sources.listing import open_listing, read_folder_labels
from viewmill.pipelines.interactions.files import read_pairs
from viewmill.pipelines.tables.names import repeats
from viewmill.pipelines.text.files import TextFile

PAIRS = [("1", "10"), ("1", "11"), ("2", "10"), ("3", "12")]
BODY = "1,10\n1,11\n2,10\n3,12\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def left_out(account):
    return {entry.reason: entry.lines.tolist() for entry in account.left_out if entry.reason != "the header"}


@pytest.mark.parametrize(
    ("text", "dropped"),
    [
        ("user_id:token\titem_id:token\n" + BODY.replace(",", "\t"), {}),
        ("1::10::5::978300760\n1::11::3::978302109\n2::10::3::978301968\n3::12::4::978300275\n", {}),
        (",0,1\n0,1,10\n1,1,11\n5,2,10\n7,3,12\n", {}),
        ('"","who","what"\n"1","1","10"\n"2","1","11"\n"3","2","10"\n"4","3","12"\n', {}),
        ("user,item\n(id),(id)\n" + BODY, {"a row of units": [2]}),
        ("user,item\nint,int\n" + BODY, {"a row of units": [2]}),
        ("user,item\n" + BODY + "Total,43\n", {"a row of totals": [6]}),
        ("user,item\n" + BODY + "Total rows,4 items\n", {"a row of totals": [6]}),
        ("user,item\n" + BODY + "1,10\nGesamt:,53\n", {"a row of totals": [7], "the pair has come before": [6]}),
        (BODY + "?,10\n", {"the user is ? or the like": [5]}),
        ("Export\n\nuser,item\n" + BODY, {"a title above the header": [1]}),
        ("% bipartite\n" + BODY, {"a comment": [1]}),
        (BODY + "NaN,10\n4,n/a\n", {"the user is NaN or the like": [5], "the item is n/a or the like": [6]}),
        (BODY + "1,11\n", {"the pair has come before": [5]}),
        (
            "user,item,label\n1,10,1\n1,12,0\n1,11,1\n2,10,1\n2,11,\n3,12,1.0\n",
            {"column label is not 1": [3, 6]},
        ),
        (
            "user,item,clicked\n1,10,True\n1,12,False\n1,11,True\n2,10,True\n3,12,True\n",
            {"column clicked is not 1": [3]},
        ),
        ("1,10,1\n1,12,0\n1,11,1\n2,10,1\n3,12,1\n", {"column 3 is not 1": [2]}),
        ("user,item,rating\n1,10,5\n1,11,1\n2,10,3\n3,12,2\n3,10,0\n", {"column rating is 0 or less": [6]}),
    ],
)
def test_pairs_and_the_rows_that_are_left_out(saved, text, dropped):
    file = read_pairs(saved(text))
    assert file.pairs.tolist() == PAIRS
    assert left_out(file.account) == dropped


@pytest.mark.parametrize("scale", [1, 2**56])
def test_only_later_copies_of_a_key_are_repeats(scale):
    keys = random.Random(0).choices(range(100), k=300)
    assert repeats(scale * np.array(keys)).tolist() == [key in keys[:row] for row, key in enumerate(keys)]


def test_an_id_is_one_however_its_accents_are_stored_and_lookalikes_are_named(saved):
    file = read_pairs(saved("\u00c5sa,plum\nA\u030asa,PLUM\n"))
    assert file.pairs.tolist() == [("\u00c5sa", "plum"), ("\u00c5sa", "PLUM")]
    assert "'PLUM' and 'plum' look alike" in file.account.describe("pairs")


def test_ratings_take_a_threshold_and_the_account_says_what_counts(saved):
    path = saved("user;item;rating\n1;10;4,5\n1;11;3,5\n2;10;4\n")
    assert "column rating counts from 3.5 to 4.5" in read_pairs(path).account.describe("pairs")
    file = read_pairs(path, min_rating=4)
    assert file.pairs.tolist() == [("1", "10"), ("2", "10")]
    assert "1 left out: column rating is below 4, or is no number (line 3)" in file.account.describe("pairs")


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("1 10 11 12\n2 11 13 14\n", "1,rest", "1-10 1-11 1-12 2-11 2-13 2-14"),
        ("0,196,242\n1,186,302\n2,196,377\n", "2,3", "196-242 186-302 196-377"),
        ("paris capital_of france\n", "1,3", "paris-france"),
        ("a 2010-10-19 x\na 2010-10-20 y\nb 2010-10-21 x\n", "1,3", "a-x a-y b-x"),
        ("a likes x\na likes y\nb hates z\n", "1,3", "a-x a-y b-z"),
        ("from,to,kept\na,x,1\na,y,0\n", "from,to,kept", "a-x"),
        ("from,to,kept\na,x,1\na,y,0\n", "from,to", "a-x a-y"),
    ],
)
def test_an_ambiguous_file_gets_a_question_that_the_flag_answers(saved, text, answer, expected):
    path = saved(text)
    for read in (read_pairs, read_graphs):
        with pytest.raises(UserError, match="--columns"):
            read(path)
    pairs = [tuple(pair.split("-")) for pair in expected.split()]
    assert read_pairs(path, answer.split(",")).pairs.tolist() == pairs
    plain = saved("".join(f"{source},{target}\n" for source, target in pairs), "plain.csv")
    assert read_graphs(path, columns=answer.split(",")).fingerprint() == read_graphs(plain).fingerprint()


def test_ratings_on_some_rows_are_not_taken_for_items(saved):
    with pytest.raises(UserError, match="--columns 1,rest"):
        read_pairs(saved("a,x,5\na,y\nb,x,4\nb,z\n"))


def test_edges_without_missing_nodes_loops_or_repeats(saved):
    file = read_graphs(saved("protein1 protein2\nP1 P2\nP2 NaN\nP2 P1\nP3 P3\nP2 P3\n"))
    assert file.names == ["P1", "P2", "P3"]
    for words in ("2 edges in use", "NaN or the like (line 3)", "either direction (line 4)", "itself (line 5)"):
        assert words in file.account
    assert read_graphs(saved("ZA,NA\nNA,BW\nBW,ZA\n")).names == ["BW", "NA", "ZA"]


def test_ids_may_start_as_comments_do(saved):
    assert read_pairs(saved("# orders\n#1,a\n#2,b\n")).pairs.tolist() == [("#1", "a"), ("#2", "b")]


def test_labels_of_nodes(saved):
    labels = saved("node,label\na,1\nb,1.0\nc,NaN\nd,-1\nz,1\n", "labels.csv")
    file = read_graphs(saved("a,b\nc,d\n"), labels)
    assert file.labels == {"a": "1", "b": "1", "d": "-1"}
    assert "3 labels in use" in file.account and "(line 4)" in file.account and "(line 6)" in file.account


def test_a_zipped_tu_set_and_several_sets_together(tmp_path):
    graphs = [(2, [(0, 1)]), (3, [(0, 1), (1, 2)]), (3, [(0, 2)]), (1, [])]
    whole = read_graphs(write_tu(tmp_path / "whole", graphs, "0110", "abcabcabc"))
    zipped = read_graphs(tmp_path / shutil.make_archive(tmp_path / "set", "zip", tmp_path, "whole"))
    assert (zipped.fingerprint(), zipped.labels) == (whole.fingerprint(), whole.labels)
    first = write_tu(tmp_path / "first", graphs[:2], "01", "abcab")
    joined = read_graphs([first, write_tu(tmp_path / "second", graphs[2:], "10", "cabc")])
    assert joined.fingerprint() == whole.fingerprint()
    assert [joined.labels[name] for name in joined.names] == list("0110")


def test_several_files_of_pairs(saved):
    file = read_pairs([saved("user,item\n1,10\n1,11\n", "a.csv"), saved("item\tuser\n10\t2\n11\t1\n12\t3\n", "b.tsv")])
    assert file.pairs.tolist() == PAIRS
    assert file.account.describe("pairs").endswith("1 left out: the pair has come before (line 3)")


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:12] + b"\xff" * 9 + data[21:]])
def test_a_damaged_gzip_file_is_named(tmp_path, damage):
    (tmp_path / "pairs.csv.gz").write_bytes(damage(gzip.compress(BODY.encode() * 50)))
    with pytest.raises(UserError, match=r"Cannot read .*pairs\.csv\.gz"):
        read_pairs(tmp_path / "pairs.csv.gz")


def test_the_score_column_of_sick(saved):
    text = "pair_ID\tsentence_A\tsentence_B\trelatedness_score\tlabel\n1\ta b\tc d\t4.5\tNEUTRAL\n2\te\tf\t3\tNEUTRAL\n"
    assert TextFile(saved(text, "sick.txt")).scored_pairs() == (["a b", "e"], ["c d", "f"], [4.5, 3])


@pytest.mark.parametrize(
    ("form", "labels", "flags"),
    [
        ("{label} {text}", ("4", "0"), ()),
        ("{label} {text}", ("__label__a", "__label__b"), ()),
        ("{label} {text}", ("LOC:other", "NUM:date"), ()),
        ("{label} {text}", ("sports", "finance"), ("--columns", "rest")),
        ("{text};{label}", ("joy", "anger"), ()),
    ],
)
def test_augmenting_keeps_the_labels_of_plain_lines(saved, tmp_path, capsys, form, labels, flags):
    labels *= 6
    lines = [form.format(label=label, text=f"What big county is n{row} ?") for row, label in enumerate(labels)]
    command = ["augment", saved("\n".join(lines), "in.txt"), "--out", tmp_path / "out.txt", "--alpha", 0.5]
    command += ["--synonyms", saved("big,large\n"), "--stop-words", saved("is\n", "stop.txt")]
    if flags:
        assert "--columns rest" in refusal(*command)
    run_command(capsys, *command, *flags)
    sentences, found = TextFile(tmp_path / "out.txt", flags[1:]).labelled()
    assert found == [label for label in labels for _ in range(10)]
    assert len(set(sentences)) > 24 and not set(labels) & set(" ".join(sentences).split())


def test_augmenting_asks_about_labels_at_the_end(saved, tmp_path):
    path = saved("What is it ? 1\nWho is it ? 0\n" * 2, "in.txt")
    assert "may end with labels" in refusal("augment", path, "--out", tmp_path / "out.txt")


def test_words_that_could_mean_no_value_or_a_total_are_data_among_words(saved):
    rows = [("mean", "None"), ("kind", "-"), ("sum", "+"), ("total", "None")]
    file = TextFile(saved("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)))
    assert list(zip(*file.labelled(), strict=True)) == rows


def images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def listed(path):
    files = open_listing(path)
    return {files.name(image): files.classes[label] if label >= 0 else None for image, label in enumerate(files.labels)}


@pytest.mark.parametrize("row", ["{}.jpg,cat", "{}.jpg\tcat", "{}.jpg"])
def test_an_unclosed_quote_in_a_list_is_named(saved, tmp_path, row):
    images(tmp_path, *(f"{number}.jpg" for number in range(20)))
    text = "".join('"' * (number == 5) + row.format(number) + "\n" for number in range(20))
    with pytest.raises(UserError, match="line 6: its quotes do not pair up"):
        open_listing(saved(text))


def test_a_list_may_leave_out_the_suffix_or_the_folder(saved, tmp_path):
    images(tmp_path, "train/1.png", "train/2.JPEG", "test/1.png", "masks/2.png")
    path = saved("id,breed\n1,pug\n2,pug\n3,pug\n", "train.csv")
    assert listed(path) == {"train/1.png": "pug", "train/2.JPEG": "pug"}
    assert open_listing(path).left_out == {"no image file has that name": ["train.csv, line 4"]}
    with pytest.raises(UserError, match=r"line 2: it could mean test/1\.png or train/1\.png"):
        open_listing(saved(path.read_text(), "labels.csv"))
    assert listed(saved("1.png\tn01\t0\t0\t9\t9\n", "test_annotations.txt")) == {"test/1.png": "n01"}


def test_a_label_on_few_rows_of_a_list(saved, tmp_path):
    images(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    assert listed(saved("a.jpg\nb.jpg,cat\nc.jpg\n")) == {"a.jpg": None, "b.jpg": "cat", "c.jpg": None}


def test_a_folders_metadata(saved):
    rows = [{"file_name": f"{name}.png", "text": "a photo", "kind": "cat"} for name in "ab"]
    path = saved("\n".join(map(json.dumps, rows)), "metadata.jsonl")
    assert read_folder_labels(path) == {"a.png": "cat", "b.png": "cat"}
    assert read_folder_labels(path, guess=False) == {}
    assert read_folder_labels(saved("file_name,text\na.png,a photo\nb.png,a photo\n", "metadata.csv")) == {}
