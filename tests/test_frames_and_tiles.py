"""HEIC, DICOM, video and tiles, against each format's own library."""

import shlex
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import tifffile
from test_sources import labelled, write_tar

from support import encoded, picture, refusal, run_command
from viewmill.common.errors import UserError
from viewmill.pipelines.images.decode import open_picture
from viewmill.pipelines.images.pixels import BadImage
from viewmill.pipelines.images.sources import Reading, open_source, open_whole, tiles
from viewmill.pipelines.images.survey import survey


def values(source, image=0):
    return open_picture(source.read(image)).stored()[0].values


def left_out(source):
    return [name for names in source.left_out.values() for name in names]


@pytest.mark.parametrize("orientation", [1, 3, 5, 6])
def test_heic_is_upright(tmp_path, orientation):
    writer = pytest.importorskip("pillow_heif")
    pi_heif = pytest.importorskip("pi_heif")
    from PIL import Image, ImageOps

    original = picture(0, 64, 96)
    original.getexif()[0x0112] = orientation
    writer.from_pillow(Image.fromarray(np.asarray(original))).save(
        tmp_path / "a.HEIC", quality=90, exif=original.getexif().tobytes()
    )
    found = values(open_source(tmp_path))
    assert np.array_equal(found, np.asarray(pi_heif.open_heif(tmp_path / "a.HEIC")))
    assert np.abs(found - np.asarray(ImageOps.exif_transpose(original), float)).mean() < 3


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=12, syntax=None, **elements):
    pydicom = pytest.importorskip("pydicom")
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(pixels, photometric, bits)
    dataset.update(elements)
    if syntax == "rle":
        dataset.compress(pydicom.uid.RLELossless)
    elif syntax == "deflated":
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def twelve_bits(*shape):
    return np.random.default_rng(0).integers(0, 4096, shape, np.uint16)


@pytest.mark.parametrize("syntax", [None, "rle", "deflated"])
def test_dicom_frames_are_rescaled(tmp_path, syntax):
    pixels = twelve_bits(3, 10, 14)
    write_dicom(tmp_path / "ct/IM0001", pixels, syntax=syntax, RescaleSlope=0.5, RescaleIntercept=-1024)
    write_dicom(tmp_path / "xray/1.2.840.7", pixels[0], "MONOCHROME1", syntax=syntax)
    (tmp_path / "LICENSE").write_text("words")
    source = open_source(tmp_path)
    assert labelled(source) == {f"ct/IM0001#frame={frame}": "ct" for frame in range(3)} | {"xray/1.2.840.7": "xray"}
    assert left_out(source) == ["LICENSE"]
    for frame in range(3):
        assert np.array_equal(values(source, frame)[..., 0], pixels[frame] * 0.5 - 1024)
    assert np.array_equal(values(source, 3)[..., 0], 4095 - pixels[0])


def test_slices_with_their_own_rescales_share_one_range(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    pixels = twelve_bits(20, 20) // 4
    write_dicom(tmp_path / "a.dcm", pixels, RescaleSlope=2, RescaleIntercept=-1000)
    rescale = pydicom.Dataset()
    rescale.update({"RescaleSlope": 1, "RescaleIntercept": -1024})
    group = pydicom.Dataset()
    group.PixelValueTransformationSequence = [rescale]
    write_dicom(tmp_path / "b.dcm", 2 * pixels + 24, SharedFunctionalGroupsSequence=[group])
    source = open_source(tmp_path)
    first, second = (open_picture(source.read(image)).decode(survey(source).format)[0] for image in range(2))
    assert np.array_equal(first, second)
    assert np.ptp(first) > 60000


def test_dicom_in_archives_and_what_is_not_an_image(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    colour = np.asarray(picture(0, 8, 12))
    whole = write_dicom(tmp_path / "colour", colour, "RGB", 8).read_bytes()
    report = pydicom.Dataset()
    report.SOPClassUID = pydicom.uid.BasicTextSRStorage
    report.SOPInstanceUID = "1.2"
    report.save_as(tmp_path / "report", implicit_vr=True, enforce_file_format=True)
    files = {"0": whole, "1.dcm": whole[:-50], "2.dcm": b"words", "3.dcm": (tmp_path / "report").read_bytes()}
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    for path in tmp_path / "set.zip", write_tar(tmp_path / "set.tar", files):
        source = open_source(path)
        assert (source.names(), left_out(source)) == (["0", "1.dcm", "2.dcm"], ["3.dcm"])
        assert np.array_equal(values(source), colour)
        for damaged in 1, 2:
            with pytest.raises(BadImage):
                source.read(damaged)


def write_video(path, codec="libx264", frames=40, rotation=0, mirrored=False):
    """At 10 frames a second. Returns the frames as av decodes them from start to end."""
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, width=48, height=32, options={"g": "12", "bf": "2"})
        stream.set_display_rotation(rotation, hflip=mirrored)
        scene = np.asarray(picture(0, 32, 48 + frames))
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(scene[:, number : number + 48].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.mts"])
def test_video_frames_at_a_rate_in_any_order(tmp_path, name):
    frames = write_video(tmp_path / name)
    source, _ = open_whole(tmp_path, Reading(fps=3))
    numbers = [0, 4, 7, 10, 14, 17, 20, 24, 27, 30, 34, 37]
    assert source.names() == [f"{name}#frame={number},t={number / 10:.3f}" for number in numbers]
    for image in [*range(12), *np.random.default_rng(0).integers(12, size=12)]:
        assert np.array_equal(values(source, image), frames[numbers[image]])


@pytest.mark.parametrize(("rotation", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_a_turned_video_is_upright(tmp_path, rotation, mirrored):
    frames = write_video(tmp_path / "a.mov", frames=3, rotation=rotation, mirrored=mirrored)
    turned = np.rot90(frames[0], rotation // 90)
    assert np.array_equal(values(open_whole(tmp_path / "a.mov", Reading())[0]), turned[:, ::-1] if mirrored else turned)


def test_train_prints_the_command_that_packs_videos(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = write_video(tmp_path / "my clips/run/a.mp4")
    write_video(tmp_path / "my clips/walk/b.mp4", frames=11)
    (tmp_path / "my clips/walk/c.mp4").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nb.mp4\n")
    message = refusal("train", "--recipe", "simclr-tiny", "--data", "my clips", "--out", "run")
    assert "1 bad file" in run_command(capsys, *shlex.split(message.rpartition(": viewmill ")[2]))
    packed = open_source("data.pack")
    assert list(labelled(packed).values()) == ["run"] * 4 + ["walk"] * 2
    assert packed.name(2) == "run/a.mp4#frame=20,t=2.000"
    assert np.array_equal(values(packed, 2), frames[20])

    run_command(capsys, "pack", "my clips/run", "small.pack", "--jpeg", "--fps", "0.5")
    small = open_source("small.pack")
    assert small.read(1).startswith(b"\xff\xd8")
    assert np.abs(values(small, 1) - frames[20].astype(float)).mean() < 6


def test_a_video_among_photos_is_counted_until_a_rate_is_given(tmp_path):
    write_video(tmp_path / "c.mov", frames=3)
    for name in "a.jpg", "b.jpg":
        (tmp_path / name).write_bytes(encoded(picture(0)))
    source = open_source(tmp_path)
    assert (source.names(), left_out(source)) == (["a.jpg", "b.jpg"], ["c.mov"])
    assert open_whole(tmp_path, Reading(fps=1))[0].names() == ["a.jpg", "b.jpg", "c.mov#frame=0,t=0.000"]


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [("a.heic", "pi_heif", "pi-heif"), ("a.dcm", "pydicom", "pydicom"), ("a.mp4", "av", "av")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(b"content")
    assert f"`pip install {package}`: {name}" in refusal("scan", tmp_path)


LAYOUTS = {
    "tiled": {"tile": (48, 32), "compression": "zlib"},
    "jpeg": {"tile": (64, 64), "compression": "jpeg"},
    "planes": {"tile": (32, 32), "planarconfig": "separate"},
    "strips": {"rowsperstrip": 7, "compression": "lzw"},
    "one strip": {},
    "loaded whole": {},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_cover_the_image_but_for_blank_ones(tmp_path, monkeypatch, layout):
    if layout != "loaded whole":
        monkeypatch.setattr(tiles, "LARGEST_LOADED", 0)
    scene = np.array(picture(0, 150, 200))
    scene[:64, 64:128] = np.random.default_rng(0).integers(236, 244, (64, 64, 1))
    planes = layout == "planes"
    tifffile.imwrite(
        tmp_path / "a.tif", scene.transpose(2, 0, 1) if planes else scene, photometric="rgb", **LAYOUTS[layout]
    )
    expected = tifffile.imread(tmp_path / "a.tif")
    expected = expected.transpose(1, 2, 0) if planes else expected
    source, _ = open_whole(tmp_path, Reading(tile=64))
    corners = [(x, y) for y in (0, 64, 86) for x in (0, 64, 128, 136) if (x, y) != (64, 0)]
    assert source.names() == [f"a.tif#x={x},y={y}" for x, y in corners]
    assert left_out(source) == ["a.tif#x=64,y=0"]
    for image, (x, y) in enumerate(corners):
        assert np.array_equal(values(source, image), expected[y : y + 64, x : x + 64])
    assert len(open_whole(tmp_path, Reading(tile=64, keep_blank=True))[0]) == 12


def test_tiles_keep_measurements_and_skip_missing_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_LOADED", 0)
    scene = np.random.default_rng(0).random((32, 64, 5), np.float32)
    scene[:, :40] = -7
    no_data = (tiles.GDAL_NODATA, "s", 0, "-7", True)
    options = {"photometric": "minisblack", "planarconfig": "contig", "tile": (16, 16), "extratags": [no_data]}
    tifffile.imwrite(tmp_path / "a.tif", scene, **options)
    source, _ = open_whole(tmp_path / "a.tif", Reading(tile=32))
    assert source.names() == ["a.tif#x=32,y=0"]
    assert np.array_equal(values(source), scene[:, 32:])
    assert open_picture(source.read(0)).no_data == -7


def test_a_huge_tiff_is_cut_unasked_and_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_PIXELS", 2**24)
    content = np.asarray(picture(0, 512, 512))
    blocks = (content if number in (0, 10) else None for number in range(81))
    tifffile.imwrite(tmp_path / "a.svs", blocks, shape=(4608, 4608, 3), dtype=np.uint8, tile=(512, 512))
    with pytest.raises(UserError, match=f"viewmill pack {tmp_path} data.pack"):
        open_source(tmp_path)
    tracemalloc.start()
    source, _ = open_whole(tmp_path, Reading())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4608 * 4608 * 3 / 2
    assert source.names() == ["a.svs#x=0,y=0", "a.svs#x=512,y=512"]
    assert np.array_equal(values(source, 1), content)
