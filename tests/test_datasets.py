"""The account of a data set: its splits, its classes, and what is left out."""

import json
import shutil
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from test_sources import labelled, make, write_tar

from support import encoded, picture, refusal, run_command, train
from viewmill import api
from viewmill.common.errors import UserError
from viewmill.common.ownership import save_picture
from viewmill.pipelines.images.packing import Conversion, pack
from viewmill.pipelines.images.pixels import RGB
from viewmill.pipelines.images.reader import Reader
from viewmill.pipelines.images.sources import open_dataset, open_source, own_files
from viewmill.pipelines.images.sources import pack as pack_format
from viewmill.pipelines.images.sources.folder import Files
from viewmill.pipelines.images.sources.resuming import as_first_read
from viewmill.pipelines.randomness import sample_ids


def left_out(dataset):
    return sorted(name for names in dataset.left_out.values() for name in names)


def first_folders(root):
    """The source that version 0.1.0 made of a folder."""
    names = sorted(str(path.relative_to(root)) for path in root.rglob("*.jpg"))
    return Files(root, root, names, [name.split("/")[0] for name in names])


def as_folder(root, monkeypatch):
    return root


def as_tar(root, monkeypatch):
    return shutil.make_archive(root.parent / "set", "gztar", root)


def as_pack(root, monkeypatch, name="set.pack", kind="viewmill"):
    pack(open_source(root), root.parent / name, Conversion(format=kind))
    return root.parent / name


def as_beton(root, monkeypatch):
    return as_pack(root, monkeypatch, "set.beton", "beton")


def as_pack_without_splits(root, monkeypatch):
    monkeypatch.setattr(pack_format, "describe", lambda source, images: {"classes": source.classes})
    pack(first_folders(root), root.parent / "set.pack", Conversion())
    return root.parent / "set.pack"


@pytest.mark.parametrize("stored", [as_folder, as_tar, as_pack, as_beton, as_pack_without_splits])
def test_a_root_trains_on_one_split_and_scores_on_another(tmp_path, monkeypatch, stored):
    training = {"train/cat/a.jpg": "cat", "train/dog/b.jpg": "dog", "unlabeled/c.jpg": None}
    scored = {"valid/dog/d.jpg": "dog"}
    unused = {"test/images/e.jpg": None}
    path = stored(make(tmp_path / "root", *training, *scored, *unused), monkeypatch)
    dataset = open_dataset(path)
    assert (labelled(dataset.train), labelled(dataset.val)) == (training, scored)
    assert dataset.as_json()["splits"]["test"] == {"use": "not used", "images": 1, "unlabelled": 1, "classes": 0}
    assert labelled(open_source(path)) == training | scored | unused
    assert labelled(open_dataset(path, val=path).val) == scored


@pytest.mark.parametrize(
    ("training", "scored"),
    [
        ("Training/{}/a.jpg", "Testing/{}/a.jpg"),
        ("set/train2017/{}/images/a.jpg", "set/val2017/{}/a.jpg"),
        ("seg_train/seg_train/{}/a.jpg", "seg_test/seg_test/{}/a.jpg"),
        ("{}/train/a.jpg", "{}/test/a.jpg"),
        ("train_images/{}/a.jpg", "validation/{}/a.jpg"),
    ],
)
def test_splits_as_people_lay_them_out(tmp_path, training, scored):
    training, scored = ({form.format(name): name for name in ("cat", "dog")} for form in (training, scored))
    dataset = open_dataset(make(tmp_path, *training, *scored))
    assert (labelled(dataset.train), labelled(dataset.val)) == (training, scored)


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "train"),
        ("invalid", "valid"),
        ("control", "test"),
        ("bullet_train", "test_tube"),
        ("bus", "car", "ship", "test", "train"),
        ("mask", "no_mask"),
        ("bus", "mask", "ship", "train"),
        ("drawings", "labels", "photos", "stamps"),
    ],
)
def test_classes_that_only_sound_like_splits_or_masks(tmp_path, classes):
    expected = {f"{name}/{number}.jpg": name for name in classes for number in range(2)}
    dataset = open_dataset(make(tmp_path, *expected))
    assert (labelled(dataset.train), dataset.val) == (expected, None)


def test_a_split_without_known_labels_is_not_scored_on(tmp_path):
    root = make(tmp_path, "train/a/0.jpg", "train/b/0.jpg", "val/0.jpg", "test/a/0.jpg", "test/new/0.jpg", "cover.jpg")
    dataset = open_dataset(root)
    assert labelled(dataset.val) == {"test/a/0.jpg": "a"}
    assert left_out(dataset) == ["cover.jpg", "test/new/0.jpg"]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["images/a.jpg"], ["masks/a.png"]),
        (["JPEGImages/a.jpg"], ["SegmentationClass/a.png", "SegmentationObject/a.png"]),
        (["train/images/a.jpg", "test/images/a.jpg"], ["train/masks/a.png", "test/masks/a.png"]),
        (["images/training/a.jpg", "images/validation/a.jpg"], ["annotations/training/a.png"]),
        (["train/a.jpg", "test/b.jpg"], ["train_masks/a.png"]),
        (["tiles/a.jpg", "tiles/b.jpg"], ["labels/a.png"]),
        (["a.jpg", "face_mask.jpg"], ["a_mask.png"]),
        (["A.JPG", "B.JPG"], ["A_MASK.PNG", "B_Seg.png"]),
    ],
)
def test_masks_are_not_data(tmp_path, images, masks):
    source = open_source(make(tmp_path, *images, *masks))
    assert sorted(source.names()) == sorted(images) and len(source.classes) < 2
    assert left_out(source) == sorted(masks)


def test_shards_named_by_split_keep_it_in_a_pack(tmp_path, capsys):
    files = [encoded(picture(number)) for number in range(5)]
    images = [{"bytes": data, "path": f"{number % 3}.jpg"} for number, data in enumerate(files)]
    table = pyarrow.table({"image": images, "label": [0, 1, 1, 1, 0]})
    (tmp_path / "hub/data").mkdir(parents=True)
    pyarrow.parquet.write_table(table[:3], tmp_path / "hub/data/train-00000-of-00001.parquet")
    pyarrow.parquet.write_table(table[3:], tmp_path / "hub/data/test-00000-of-00001.parquet")
    make(tmp_path / "hub", "preview.jpg")
    assert left_out(open_dataset(tmp_path / "hub")) == ["preview.jpg"]
    run_command(capsys, "pack", tmp_path / "hub", tmp_path / "hub.pack")
    dataset = open_dataset(tmp_path / "hub.pack")
    assert labelled(dataset.val) == {"test/0.jpg": "1", "test/1.jpg": "0"}
    assert [dataset.train.read(image) for image in range(len(dataset.train))] == files[:3]


def test_tars_of_classes_are_not_splits(tmp_path):
    for name in "bullet_train", "test_tube", "bus", "car", "ship":
        write_tar(tmp_path / f"{name}.tar", {f"{name}/0.jpg": b""})
    assert len(open_dataset(tmp_path).train.classes) == 5


def test_images_win_over_the_archive_that_they_came_from(tmp_path):
    root = make(tmp_path / "root", "a.jpg", "b.jpg")
    shutil.move(as_tar(root, None), root)
    dataset = open_dataset(root)
    assert (dataset.train.names(), left_out(dataset)) == (["a.jpg", "b.jpg"], ["set.tar.gz"])


def test_several_paths_of_any_kind_are_all_used_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tmp_path, "a/cat/0.jpg", "a/dog/1.jpg", "b/ant/2.jpg", "b/dog/3.jpg", "4.jpg")
    pack(open_source("b"), tmp_path / "b.pack", Conversion())
    (tmp_path / "list.csv").write_text("file,label\n4.jpg,cat\na/cat/0.jpg,cat\n")
    dataset = open_dataset(["a", "b.pack", "list.csv"])
    expected = {"a/cat/0.jpg": "cat", "a/dog/1.jpg": "dog", "b.pack/ant/2.jpg": "ant", "b.pack/dog/3.jpg": "dog"}
    assert labelled(dataset.train) == expected | {"4.jpg": "cat"} and left_out(dataset) == ["a/cat/0.jpg"]
    assert dataset.train.read(3) == (tmp_path / "b/dog/3.jpg").read_bytes()
    assert open_source(["4.jpg", "a/cat/0.jpg", "4.jpg"]).names() == ["4.jpg", "a/cat/0.jpg", "4.jpg"]

    before = open_dataset(["a", "b.pack"]).train.fingerprint()
    assert open_dataset([shutil.move("a", "moved"), "b.pack"]).train.fingerprint() == before


def test_scan_counts_and_names_what_it_cannot_read(tmp_path, capsys):
    make(tmp_path, "a.jpg", "b.EXR", "c.exr", "notes.docx", ".trash/d.jpg")
    found = run_command(capsys, "scan", tmp_path, "--json")
    assert [each["names"] for each in found["left_out"].values()] == [["b.EXR", "c.exr"], ["notes.docx"], [".trash/"]]
    assert "Left out 2, pictures in a format that viewmill does not read: b.EXR" in run_command(
        capsys, "scan", tmp_path
    )
    (tmp_path / "a.jpg").unlink()
    assert "c.exr" in refusal("scan", tmp_path)


def test_labels_mean_the_same_in_a_list_and_a_tar(tmp_path):
    meanings = {"-1": None, "NaN": None, "1": "1", "1.0": "1", "-1.0": None, "1.5": "1.5", "none": "none"}
    expected = {f"{number}.jpg": meaning for number, meaning in enumerate(meanings.values())}
    rows = [f"{name},{label}" for name, label in zip(expected, meanings, strict=True)]
    (make(tmp_path, *expected) / "list.csv").write_text("\n".join(["file,label", *rows]))
    files = dict.fromkeys(expected, b"") | {f"{number}.cls": label.encode() for number, label in enumerate(meanings)}
    assert labelled(open_source(tmp_path / "list.csv")) == expected
    assert labelled(open_source(write_tar(tmp_path / "0.tar", files))) == expected


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("metadata.csv", "file_name,label\nimages/a.jpg,cat\nimages/b.jpg,dog\nimages/gone.jpg,dog\n"),
        (
            "metadata.jsonl",
            "".join(
                json.dumps({"file_name": f"./images/{name}.jpg", "label": label}) + "\n"
                for name, label in (("a", "cat"), ("b", "dog"), ("gone", "dog"))
            ),
        ),
        ("val_annotations.txt", "a.jpg\tcat\t0\t1\t60\t63\nb.jpg\tdog\t0\t2\t60\t63\ngone.jpg\tdog\t0\t1\t60\t63\n"),
    ],
)
def test_a_folders_own_table_gives_its_labels(tmp_path, table, text):
    scored = {"val/images/a.jpg": "cat", "val/images/b.jpg": "dog", "val/images/c.jpg": None}
    (make(tmp_path, "train/cat/0.jpg", "train/dog/0.jpg", *scored) / "val" / table).write_text(text)
    dataset = open_dataset(tmp_path)
    assert labelled(dataset.val) == scored and left_out(dataset) == ["val/images/gone.jpg"]
    assert open_source(tmp_path / "val").classes == ["cat", "dog"]


def test_a_table_of_other_things_leaves_class_folders_alone(tmp_path):
    expected = {"cat/a.jpg": "cat", "dog/b.jpg": "dog"}
    (make(tmp_path, *expected) / "metadata.csv").write_text("file_name,licence\ncat/a.jpg,free\ndog/b.jpg,free\n")
    assert labelled(open_source(tmp_path)) == expected


def test_our_own_pictures_are_never_data(folder, tmp_path, capsys):
    data = shutil.copytree(folder, tmp_path / "data")
    train("inpainting", data, data / "run", steps=1)
    run_command(capsys, "views", "--recipe", "simclr-tiny", "--data", data, "--out", data / "class0/sheet.png")
    picture(0).save(data / "run/pictures.png")  # without a mark, as version 0.1.0 wrote it
    assert labelled(open_source(data)) == labelled(open_source(folder))


def test_our_picture_is_found_among_more_than_can_be_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(own_files, "MOST_PICTURES_OPENED", 3)
    names = [f"{number:05}.png" for number in range(20)]
    save_picture(picture(0), make(tmp_path, *names) / "sheet.png")
    assert open_source(tmp_path).names() == names


def test_a_class_folder_that_is_not_utf8_trains(folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    (data / "class0").rename(data / "caf\udce9")
    run = train("simclr", data, tmp_path / "run", steps=1, **{"monitor.evaluations": 1})
    assert open_source(data).classes[0] == "caf\\xe9" and len(api.embed(run, data).embeddings) == 64


def test_any_replaced_file_changes_the_fingerprint_and_a_copy_does_not(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(200):
        Image.new("L", (4, 4), number).save(data / f"{number:03}.bmp")
    before = open_source(data).fingerprint()
    copy = shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copyfile)
    assert open_source(copy).fingerprint() == before
    unsampled = min(set(range(200)) - set(sample_ids(200, 32)))
    Image.new("L", (4, 4), 255).save(data / f"{unsampled:03}.bmp")
    assert open_source(data).fingerprint() != before


def test_a_run_that_took_splits_for_classes_goes_on_as_it_began(tmp_path):
    names = ["test/a/0.jpg", "train/a/0.jpg", "train/b/0.jpg"]
    files = [(make(tmp_path, *names) / name).read_bytes() for name in names]
    numbers = np.array([0, 1, 1], np.int32).tobytes() + np.array([len(data) for data in files], np.int64).tobytes()
    checksum = zlib.crc32("\0".join(["test", "train", *names]).encode() + numbers)
    for data in files:
        checksum ^= zlib.crc32(data)
    dataset = open_dataset(tmp_path)
    source = as_first_read(dataset, [tmp_path], f"{checksum:08x}")
    assert (source.names(), source.classes) == (names, ["test", "train"])
    assert as_first_read(dataset, [tmp_path], f"{checksum ^ 1:08x}") is None


def test_a_folder_that_vanishes_is_not_taken_for_bad_files(tmp_path):
    source = open_source(make(tmp_path / "data", "a.jpg"))
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(UserError, match="data has vanished"):
        Reader(source, RGB, max_bad_share=1).use(0, lambda picture: picture)


def test_one_readable_image_is_enough_when_any_share_may_be_bad(tmp_path):
    for number in range(300):
        (tmp_path / f"{number:03}.jpg").touch()
    reader = Reader(open_source(make(tmp_path, "150.jpg")), RGB, max_bad_share=1)
    assert {reader.use(image, lambda picture: None)[0] for image in range(300)} == {150}
    assert len(reader.bad) == 299
