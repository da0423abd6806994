"""Zip and tar files read in place, patterns, and lists of paths."""

import shutil
import zipfile

import pytest
from test_sources import labelled, make, write_tar

from support import assert_identical, final_state, refusal, train
from viewmill.common.errors import UserError
from viewmill.pipelines.images.pixels import BadImage
from viewmill.pipelines.images.sources import archives, open_dataset, open_source, tars


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_trains_as_its_folder_does(tmp_path, folder, kind):
    archive = shutil.make_archive(tmp_path / "set", kind, folder)
    assert open_source(archive).fingerprint() == open_source(folder).fingerprint()
    runs = [train("simclr", data, tmp_path / name, steps=2) for name, data in (("a", folder), ("b", archive))]
    assert_identical(*map(final_state, runs))


def test_a_zip_keeps_its_splits_and_table_of_labels(tmp_path):
    make(tmp_path / "set", "train/a.jpg", "train/b.jpg", "test/c.jpg", "__MACOSX/d.jpg", "notes.json")
    (tmp_path / "set/train/metadata.csv").write_text("file_name,label\na.jpg,cat\nb.jpg,dog\ngone.jpg,dog\n")
    dataset = open_dataset(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"))
    assert labelled(dataset.train) == {"train/a.jpg": "cat", "train/b.jpg": "dog"}
    assert dataset.unused["test"].names() == ["test/c.jpg"]
    assert sorted(dataset.left_out.values()) == [["__MACOSX/d.jpg"], ["notes.json"], ["train/gone.jpg"]]


def test_a_damaged_zip_never_gives_other_bytes(tmp_path):
    files = {f"{number}.jpg": bytes([number]) * 50 for number in range(3)}
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for method, (name, content) in zip(methods, files.items(), strict=True):
            archive.writestr(name, content, method)
    whole = (tmp_path / "set.zip").read_bytes()
    faults = set()
    for at in range(len(whole)):
        (tmp_path / "set.zip").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            source = open_source(tmp_path / "set.zip")
            assert all(source.read(image) in files.values() for image in range(len(source))), at
        except (UserError, BadImage) as fault:
            faults.add(isinstance(fault, BadImage))
    assert faults == {False, True}  # both the whole file and single images were refused


def test_a_stray_zip_is_left_out(tmp_path):
    make(tmp_path, "loose/a.jpg")
    (tmp_path / "shards").mkdir()
    write_tar(tmp_path / "shards/0.tar", {"a.jpg": b""})
    for folder in "loose", "shards":
        (tmp_path / folder / "stray.zip").write_bytes(b"cut short")
        source = open_source(tmp_path / folder)
        assert (source.names(), list(source.left_out.values())) == (["a.jpg"], [["stray.zip"]])


def test_a_tar_is_listed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(archives, "FEWEST_REMEMBERED", 1)
    shard = write_tar(tmp_path / "0.tar", {"0.jpg": b"a", "0.cls": b"1", "notes.txt": b""})
    first = open_source(shard)
    with monkeypatch.context() as patch:
        patch.delattr(tars.Tar, "members")
        again = open_source(shard)
    assert (again.fingerprint(), again.left_out) == (first.fingerprint(), first.left_out)
    assert labelled(open_source(write_tar(shard, {"0.jpg": b"a", "0.cls": b"2", "notes.txt": b""}))) == {"0.jpg": "2"}


def test_the_command_for_compressed_shards_names_them_all(tmp_path):
    shards = [write_tar(tmp_path / f"{number}.tar.gz", {f"{number}.jpg": b""}, "w:gz") for number in range(2)]
    message = refusal(
        "train", "--recipe", "simclr-tiny", "--data", shards[0], "--data", shards[1], "--out", tmp_path / "r"
    )
    assert message.endswith(f"viewmill pack {shards[0]} {shards[1]} data.pack")


def test_patterns(tmp_path):
    root = tmp_path / "set [1]"
    make(root, "cat/0.jpg", "cat/1.png", "cow/deep/2.jpg", "dog/3.jpg")
    assert labelled(open_source(root / "*/*.jpg")) == {"cat/0.jpg": "cat", "dog/3.jpg": "dog"}
    assert open_source(root / "**/*.jpg").names() == ["cat/0.jpg", "cow/deep/2.jpg", "dog/3.jpg"]
    assert labelled(open_source(root / "c*")) == {"cat/0.jpg": "cat", "cat/1.png": "cat", "cow/deep/2.jpg": "cow"}
    assert len(open_source(root)) == 4
    with pytest.raises(UserError, match="No file matches"):
        open_source(root / "*.gif")

    for number in range(8, 12):
        write_tar(tmp_path / f"part-{number:02}.tar", {f"{number}.jpg": b""})
    assert open_source(tmp_path / "part-{09..11}.tar").names() == ["9.jpg", "10.jpg", "11.jpg"]
    assert open_source(tmp_path / "part-0?.tar").names() == ["8.jpg", "9.jpg"]
    with pytest.raises(UserError, match=r"part-12\.tar does not exist"):
        open_source(tmp_path / "part-{09..12}.tar")


def test_a_list_of_paths_keeps_its_order_and_repeats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tmp_path, "set/cat/0.jpg", "set/dog/1.jpg", "more/2.jpg")
    paths = ["set/dog/1.jpg", "set/cat/0.jpg", "set/dog/1.jpg"]
    source = open_source([*paths, "more"])
    assert source.names() == [*paths, "more/2.jpg"]
    assert [source.classes[label] for label in source.labels[:3]] == ["dog", "cat", "dog"]
    assert source.read(1) == (tmp_path / paths[1]).read_bytes()
