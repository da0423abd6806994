import shutil
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image

from support import metrics, picture, refusal, run_command, train
from viewmill.common.errors import UserError
from viewmill.pipelines.images import pack_writer
from viewmill.pipelines.images.decode import open_picture
from viewmill.pipelines.images.packing import Conversion, pack
from viewmill.pipelines.images.sources import open_source


def contents(source):
    return [
        (source.name(image), source.classes[source.labels[image]], source.read(image)) for image in range(len(source))
    ]


def pixels(source, image=0):
    return open_picture(source.read(image)).decode()[0]


@pytest.mark.parametrize("name", ["data.pack", "data.beton"])
def test_a_pack_keeps_bytes_names_and_labels_and_trains_as_its_folder_does(folder, tmp_path, capsys, name):
    assert "64 images" in run_command(capsys, "pack", folder, tmp_path / name)
    assert contents(open_source(tmp_path / name)) == contents(open_source(folder))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    losses = [
        [row["loss"] for row in metrics(train("simclr", data, tmp_path / run, steps=2))]
        for run, data in (("a", folder), ("b", tmp_path / name))
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("options", "tolerance"), [(["--raw"], 0.6), (["--quality", 95], 2)])
@pytest.mark.parametrize("name", ["data.pack", "data.beton"])
def test_pictures_shrink_to_the_short_side_and_never_grow(tmp_path, capsys, name, options, tolerance):
    picture(0, 300, 200).save(tmp_path / "large.png")
    picture(1, 30, 20).save(tmp_path / "small.png")
    run_command(capsys, "pack", tmp_path, tmp_path / name, "--short-side", 100, *options)
    source = open_source(tmp_path / name)
    assert (
        np.abs(
            pixels(source) - np.asarray(picture(0, 300, 200).resize((100, 150), Image.Resampling.BILINEAR), int)
        ).mean()
        < tolerance
    )
    assert pixels(source, 1).shape == (30, 20, 3)


def test_deep_pictures_are_never_made_jpegs(tmp_path, capsys):
    tifffile.imwrite(tmp_path / "bands.tif", np.tile(np.arange(1000, 1013, dtype=np.uint16), (40, 40, 1)))
    run_command(capsys, "pack", tmp_path, tmp_path / "data.pack", "--short-side", 20)
    assert np.array_equal(pixels(open_source(tmp_path / "data.pack")), np.tile(np.arange(1000, 1013), (20, 20, 1)))
    assert "16-bit 13-band" in refusal("pack", tmp_path, tmp_path / "data.beton")


def test_compressed_shards_are_packed_and_not_trained_on(folder, tmp_path, capsys):
    archive = shutil.make_archive(tmp_path / "set", "gztar", folder)
    assert "viewmill pack" in refusal(
        "train", "--recipe", "simclr-tiny", "--data", archive, "--out", tmp_path / "run", "--batch-size", 8
    )
    run_command(capsys, "pack", archive, tmp_path / "data.pack")
    assert contents(open_source(tmp_path / "data.pack")) == contents(open_source(folder))


def test_the_estimate_comes_first_and_bad_files_are_named(folder, tmp_path, capsys):
    data = shutil.copytree(folder, tmp_path / "data")
    (data / "class0/half.jpg").write_bytes((data / "class0/0.jpg").read_bytes()[:800])
    assert pack(open_source(data), tmp_path / "data.pack", Conversion(raw=True)) == 64
    estimate, bad = capsys.readouterr().err.splitlines()
    assert f"about {(tmp_path / 'data.pack').stat().st_size / 1e6:.1f} MB" in estimate and "class0/half.jpg" in bad
    assert "exists already" in refusal("pack", data, tmp_path / "data.pack")


@pytest.mark.parametrize("name", ["data.pack", "data.beton"])
@pytest.mark.parametrize("same_job", [True, False])
def test_an_interrupted_job_continues_to_the_same_file(folder, tmp_path, monkeypatch, capsys, name, same_job):
    monkeypatch.setattr(pack_writer, "SYNC_SECONDS", 0)
    kind, syncs = "beton" if "beton" in name else "viewmill", iter(range(40))
    conversion = Conversion(30, format=kind)
    pack(open_source(folder), tmp_path / "whole" / name, conversion)

    def failing_sync(file):
        file.flush()
        if next(syncs, None) is None:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(UserError, match="No space left"):
        patched.setattr(pack_writer, "_sync", failing_sync)
        pack(open_source(folder), tmp_path / name, conversion if same_job else Conversion(20, format=kind))
    assert not (tmp_path / name).exists()
    pack(open_source(folder), tmp_path / name, conversion)
    assert ("Continuing after 40 files" in capsys.readouterr().err) == same_job
    assert (tmp_path / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_damage_anywhere_is_refused_by_name(folder, tmp_path):
    pack(open_source(folder), path := tmp_path / "data.pack", Conversion())
    whole, generator = path.read_bytes(), np.random.default_rng(0)
    places = [*range(48), *generator.integers(48, len(whole), 20), *(len(whole) - generator.integers(1, 2500, 20))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in places]
    for damaged in (*flipped, whole[:-1], whole[:20], b"", whole + b"x"):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"data\.pack"):
            contents(open_source(path))


def test_a_newer_version_is_refused(folder, tmp_path):
    pack(open_source(folder), path := tmp_path / "data.pack", Conversion())
    path.write_bytes(b"VIEWMILL" + struct.pack("<I", 2) + path.read_bytes()[12:])
    assert "data.pack is a pack of version 2" in refusal("scan", path)


def test_a_picture_that_needs_no_shrinking_keeps_its_bytes(tmp_path):
    picture(0, 200, 200).save(tmp_path / "lines.png")
    pack(open_source(tmp_path), tmp_path / "data.pack", Conversion(256))
    assert open_source(tmp_path / "data.pack").read(0) == (tmp_path / "lines.png").read_bytes()


def test_a_file_replaced_between_tries_is_named_and_packed_anew(tmp_path, monkeypatch, capsys):
    (data := tmp_path / "data").mkdir()
    for number in range(50):
        Image.new("L", (4, 4), number).save(data / f"{number:02}.bmp")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(pack_writer, "SYNC_SECONDS", 0)
        patched.setattr(pack_writer, "publish", lambda *paths: 1 / 0)
        pack(open_source(data), tmp_path / "data.pack", Conversion())
    Image.new("L", (4, 4), 255).save(data / "17.bmp")
    pack(open_source(data), tmp_path / "data.pack", Conversion())
    assert "17.bmp has changed" in capsys.readouterr().err
    packed = open_source(tmp_path / "data.pack")
    assert [packed.read(image) for image in range(50)] == [path.read_bytes() for path in sorted(data.iterdir())]


@pytest.mark.parametrize(("name", "kind"), [("data.pack", "viewmill"), ("data.beton", "beton")])
def test_a_pack_that_is_cut_short_while_open_gives_a_message(folder, tmp_path, name, kind):
    pack(open_source(folder), tmp_path / name, Conversion(format=kind))
    source = open_source(tmp_path / name)
    (tmp_path / name).write_bytes(b"")
    assert source.labels[63] == 3
    with pytest.raises(UserError, match="cut short"):
        source.read(63)


@pytest.mark.parametrize("conversion", [Conversion(raw=True), Conversion(20)])
@pytest.mark.parametrize(("value", "dtype"), [(-1000, np.int16), (-0.375, np.float32), (100_000, np.int32)])
def test_signed_and_float_values_are_packed_as_they_are(tmp_path, conversion, value, dtype):
    tifffile.imwrite(tmp_path / "scan.tif", np.full((40, 40), value, dtype))
    pack(open_source(tmp_path), tmp_path / "data.pack", conversion)
    values = open_picture(open_source(tmp_path / "data.pack").read(0)).stored()[0].values
    assert values.dtype == dtype and values == pytest.approx(value, rel=1e-6)
