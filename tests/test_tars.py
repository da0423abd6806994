"""Tar files and WebDataset shards: samples, and damage."""

import io
import os
import tarfile
from compression import zstd

import numpy as np
import pytest
from test_sources import labelled, write_tar

from support import encoded, picture
from viewmill.common.errors import UserError
from viewmill.pipelines.images.sources import open_source

MUTATIONS = int(os.environ.get("VIEWMILL_MUTATIONS", 60))


@pytest.mark.parametrize(
    ("files", "expected", "left_out"),
    [
        ({"0.seg.png": "", "0.jpg": "", "0.cls": "3", "1.jpg": ""}, {"0.jpg": "3", "1.jpg": None}, ["0.seg.png"]),
        ({"0.png": "", "0.jpg": "", "0.cls": "3"}, {"0.jpg": "3"}, ["0.png"]),
        ({"0.depth.png": "", "0.rgb.png": "", "0.output.cls": "3"}, {"0.rgb.png": "3"}, ["0.depth.png"]),
        ({"0.left.jpg": "", "0.right.jpg": "", "0.json": '{"label": 3}'}, {"0.left.jpg": "3"}, ["0.right.jpg"]),
        ({"0.jpg": "", "0.mask.png": ""}, {"0.jpg": None}, ["0.mask.png"]),
        (
            {"a.1.jpg": "", "a.1.cls": "3", "a.2.jpg": "", "a.2.cls": "4", "a.3.jpg": "", "a.4.cls": "5"},
            {"a.1.jpg": "3", "a.2.jpg": "4", "a.3.jpg": None},
            ["a.4.cls"],
        ),
        ({"cat.1.jpg": "", "cat.2.jpg": "", "b.exr": ""}, {"cat.1.jpg": None, "cat.2.jpg": None}, ["b.exr"]),
    ],
)
def test_a_sample_is_one_image_with_its_own_label(tmp_path, files, expected, left_out):
    source = open_source(write_tar(tmp_path / "0.tar", {name: text.encode() for name, text in files.items()}))
    assert labelled(source) == expected
    assert [name for names in source.left_out.values() for name in names] == left_out


def test_samples_that_share_a_key_keep_their_own_labels(tmp_path):
    write_tar(tmp_path / "0.tar", {"0.jpg": b"a", "1.cls": b"x", "1.jpg": b"b"})
    source = open_source(write_tar(tmp_path / "0.tar", {"0.cls": b"y", "0.jpg": b"c", "1.jpg": b"d"}, "a"))
    assert [source.read(image) for image in range(4)] == [b"a", b"b", b"c", b"d"]
    assert (source.labels.tolist(), source.classes) == ([-1, 0, 1, -1], ["x", "y"])


@pytest.fixture(scope="module")
def files():
    files = {}
    for number in range(12):
        files[f"{number:02}.cls"] = str(number % 3).encode()
        files[f"{number:02}.jpg"] = encoded(picture(number, 8, 8))
    return files


def test_damage_is_refused_with_its_place(tmp_path, files):
    path = write_tar(tmp_path / "0.tar", files)
    whole = path.read_bytes()
    with tarfile.open(fileobj=io.BytesIO(whole)) as archive:
        at = archive.getmember("05.cls").offset
    changed = whole[: at + 1] + b"?" + whole[at + 2 :]
    blank_header = whole[:at] + bytes(512) + whole[at + 512 :]
    blank_tail = whole[:at].ljust(len(whole), b"\0")
    for damaged in changed, whole[:at], whole[: at + 100], whole[: at - 600], blank_header, blank_tail:
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"0\.tar is damaged .* after 04\.jpg"):
            open_source(path)


@pytest.mark.parametrize("name", ["0.tar.zst", "misnamed.tar"])
def test_a_zstandard_tar_gives_its_images(tmp_path, files, name):
    source = open_source(write_tar(tmp_path / name, files, "w:zst"))
    assert source.sequential
    assert [source.read(image) for image in range(12)] == [files[f"{number:02}.jpg"] for number in range(12)]


def test_a_long_name_that_was_blanked_is_refused(tmp_path):
    name = "x" * 120 + ".jpg"
    with tarfile.open(tmp_path / "0.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo(name))
    (tmp_path / "0.tar").write_bytes((tmp_path / "0.tar").read_bytes().replace(name.encode(), bytes(len(name))))
    with pytest.raises(UserError, match="has lost its name"):
        open_source(tmp_path / "0.tar")


def mutated(whole, generator):
    at = int(generator.integers(len(whole)))
    length = int(generator.integers(1, 700))
    changes = (
        whole[:at] + bytes([whole[at] ^ 1 << int(generator.integers(8))]) + whole[at + 1 :],
        whole[:at],
        whole[: at - at % 512],
        whole[:at] + whole[at + length :],
        whole[:at] + generator.bytes(length) + whole[at:],
        whole[:at] + bytes(length) + whole[at + length :],
        whole[:at] + generator.bytes(length) + whole[at + length :],
    )
    return changes[generator.integers(len(changes))]


def test_a_mutated_tar_gives_every_image_or_a_message(tmp_path, files):
    modes = {"0.tar": "w", "0.tar.gz": "w:gz", "0.tar.bz2": "w:bz2", "0.tar.xz": "w:xz"}
    wholes = {name: write_tar(tmp_path / name, files, mode).read_bytes() for name, mode in modes.items()}
    with_checksum = {zstd.CompressionParameter.checksum_flag: 1}  # as the zstd program writes it
    wholes["0.tar.zst"] = zstd.compress(wholes["0.tar"], options=with_checksum)
    clean = labelled(open_source(tmp_path / "0.tar"))
    refused = 0
    for seed in range(MUTATIONS):
        generator = np.random.default_rng(seed)
        name = generator.choice(list(wholes), p=[0.5, 0.2, 0.1, 0.1, 0.1])
        (tmp_path / name).write_bytes(mutated(wholes[name], generator))
        try:
            source = open_source(tmp_path / name)
            images = {source.name(image): source.read(image) for image in range(len(source))}
        except UserError as error:
            assert name in str(error), seed
            refused += 1
            continue
        assert list(images) == list(clean), seed
        if name != "0.tar":  # a plain tar has checksums for its headers only
            assert labelled(source) == clean and images == {each: files[each] for each in clean}, seed
    assert 0 < refused < MUTATIONS
