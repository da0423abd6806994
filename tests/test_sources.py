import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tifffile

from support import encoded, picture, refusal, run_command
from viewmill.common.errors import UserError
from viewmill.pipelines.images.sources import open_source


def make(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(picture(number, 8, 8)))
    return root


def labelled(source):
    return {
        source.name(image): source.classes[label] if label >= 0 else None for image, label in enumerate(source.labels)
    }


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_a_flat_folder_has_no_labels(tmp_path):
    source = open_source(make(tmp_path, "a.jpg", "b.jpg"))
    assert labelled(source) == {"a.jpg": None, "b.jpg": None} and source.classes == []


def test_an_ordinary_folder(tmp_path):
    clutter = ".hidden.jpg", "猫/._a.JPG", "猫/Thumbs.db", ".git/x.png", "__MACOSX/猫/a.JPG", "notes.txt"
    root = make(tmp_path / "data", "猫/a.JPG", "dog/2019/b.Jpeg", "loose.png", "unlabelled/c.jpg", *clutter)
    (root / "empty").mkdir()
    (root / "linked").symlink_to(make(tmp_path / "elsewhere", "d.jpg"))
    (root / "dog/loop").symlink_to(root)
    (root / "dog/above").symlink_to(tmp_path)
    expected = {
        "猫/a.JPG": "猫",
        "dog/2019/b.Jpeg": "dog",
        "loose.png": None,
        "unlabelled/c.jpg": None,
        "linked/d.jpg": "linked",
    }
    assert labelled(open_source(root)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/a 1.jpg,cat\nb.jpg,dog\nc.jpg,cat\n",
        "\ufeffLabel;File\r\ncat;x\\a 1.jpg\r\n;\r\ndog;b.jpg\r\ncat;c.jpg",
        "My photos,,\n\nid,File,CLASS\n1,x/a 1.jpg,cat\n2,b.jpg,dog\n3,c.jpg,cat\n",
        "x/a 1.jpg\tcat\n\nb.jpg\tdog\nc.jpg\tCAT\n",
        '"x/a 1.jpg", "cat"\n b.jpg , dog\nc.jpg,cat\n',
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (make(tmp_path, "x/a 1.jpg", "b.jpg", "c.jpg") / "list.csv").write_text(text, newline="")
    assert labelled(open_source(tmp_path / "list.csv")) == {"x/a 1.jpg": "cat", "b.jpg": "dog", "c.jpg": "cat"}


def test_a_plain_list_keeps_commas_and_spaces_in_names(tmp_path):
    (make(tmp_path, "a, b.jpg", "c.jpg") / "list.txt").write_text(f"a, b.jpg\n{tmp_path / 'c.jpg'}\n")
    assert labelled(open_source(tmp_path / "list.txt")) == {"a, b.jpg": None, str(tmp_path / "c.jpg"): None}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"file,colour,size\na.jpg,red,big\nb.jpg,red,big\n", "2 columns that could hold the labels"),
        (b"a.jpg,cat\noops,dog\n", "line 2: 'oops'"),
        (b"gone.jpg\n", "'gone.jpg', do not exist"),
        (b"caf\xe9.jpg\n", "not UTF-8"),
        (b"", "holds no data"),
    ],
)
def test_a_wrong_list_gets_its_cause(tmp_path, text, cause):
    (make(tmp_path, "a.jpg", "b.jpg") / "list.csv").write_bytes(text)
    with pytest.raises(UserError, match=cause):
        open_source(tmp_path / "list.csv")


def test_tar_files_and_webdataset_shards(tmp_path):
    first, second = encoded(picture(0)), encoded(picture(1), "PNG")
    plain = open_source(
        write_tar(
            tmp_path / "set.tar.gz",
            {"./set/cat/a.jpg": first, "./set/dog/b.png": second, "./set/dog/._b.png": b"x"},
            "w:gz",
        )
    )
    assert labelled(plain) == {"set/cat/a.jpg": "cat", "set/dog/b.png": "dog"} and plain.read(1) == second

    (tmp_path / "shards").mkdir()
    write_tar(tmp_path / "shards/0.tar", {"000.cls": b"7\n", "000.jpg": first})
    write_tar(tmp_path / "shards/1.tar", {"000.jpg": second, "000.json": b'{"label": 3}'})
    shards = open_source(tmp_path / "shards")
    assert labelled(shards) == {"0.tar/000.jpg": "7", "1.tar/000.jpg": "3"} and [shards.read(0), shards.read(1)] == [
        first,
        second,
    ]


def test_parquet_as_hugging_face_stores_it(tmp_path):
    files = [encoded(picture(number)) for number in range(5)]
    features = {"img": {"_type": "Image"}, "label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}
    table = pyarrow.table(
        {
            "img": [{"bytes": data, "path": f"{at}.jpg" if at else None} for at, data in enumerate(files)],
            "label": [0, 1, 1, -1, 0],
        }
    )
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table[:3], tmp_path / "a.parquet", row_group_size=2)
    pyarrow.parquet.write_table(table[3:], tmp_path / "b.parquet")
    source = open_source(tmp_path)
    assert labelled(source) == {"a.parquet/0": "zebra", "1.jpg": "ant", "2.jpg": "ant", "3.jpg": None, "4.jpg": "zebra"}
    assert [source.read(image) for image in range(5)] == files


@pytest.mark.parametrize("name", ["x.tar", "x.parquet", "x.beton", "x.pack", "x.bin"])
def test_a_damaged_container_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"nonsense" * 200)
    assert name in refusal("scan", tmp_path / name)


def test_scan_counts_everything(folder, tmp_path, capsys):
    data = shutil.copytree(folder, tmp_path / "data")
    (data / "class0/broken.jpg").write_text("no")
    found = run_command(capsys, "scan", data, "--json")
    assert (found["files"], found["images"], list(found["bad_files"])) == (65, 64, ["class0/broken.jpg"])
    assert found["classes"]["class1"] == 16 and found["height"] == {"min": 36, "median": 43, "max": 51}


def test_scan_gives_each_bands_statistics(tmp_path, capsys):
    values = (
        np.random.default_rng(0).normal(np.arange(1, 6) * 500, np.arange(1, 6) * 20, (4, 32, 32, 5)).astype(np.uint16)
    )
    for number, image in enumerate(values):
        tifffile.imwrite(tmp_path / f"{number}.tif", image, photometric="minisblack", planarconfig="contig")
    found = run_command(capsys, "scan", tmp_path, "--json")
    assert (found["channels"], found["bits"]) == (5, 16)
    assert found["mean"] == pytest.approx(values.mean((0, 1, 2)) / 65535, rel=1e-4)
    assert found["std"] == pytest.approx(values.std((0, 1, 2)) / 65535, rel=1e-4)
