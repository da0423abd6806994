import io
import os
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from support import encoded, picture
from viewmill.pipelines.images.decode import open_picture
from viewmill.pipelines.images.exif import jpeg_orientation
from viewmill.pipelines.images.pixels import RGB, BadImage, PixelFormat


def decoded(data, wanted=None):
    return open_picture(data).decode(wanted)[0]


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def as_viewers_show(image):
    upright = ImageOps.exif_transpose(image)
    upright = upright.convert("RGB") if upright.mode == "LAB" else upright
    return np.asarray(
        Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")).convert("RGB"), int
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_comes_out_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture(0), kind, exif=exif)
    expected = as_viewers_show(Image.open(io.BytesIO(data)))
    assert open_picture(data).shape == expected.shape
    assert np.abs(decoded(data) - expected).max() <= 1


def test_an_orientation_behind_other_large_segments_is_found():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(picture(0), exif=exif)
    comment = b"\xff\xfe" + struct.pack(">H", 60_002) + bytes(60_000)
    assert decoded(data[:2] + comment + data[2:]).shape == (80, 60, 3)


def pillows_orientations(data):
    exif = Image.Exif()
    exif.load(bytes(data[data.find(b"Exif\0\0") : data.index(b"\xff\xdb\0")]) if b"Exif\0\0" in data else b"")
    if b"Exif\0\0" in data and not len(exif):
        return []
    found = exif.get(0x0112, 1)
    return [found if found in range(1, 9) else 1]


def camera_jpeg(orientation, endian, **options):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "A maker", 0x0110: "A model", 0x011A: 72.0, 0x0132: "2024:05:01 12:00:00"})
    if orientation:
        exif[0x0112] = orientation
    return encoded(picture(0, 8, 16), exif=exif, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("endian", "<>")
def test_the_orientation_of_a_mutated_exif_block_is_pillows(endian):
    random = np.random.default_rng(0)
    read_directly = 0
    for _ in range(1000):
        written = int(random.integers(9))
        data = bytearray(camera_jpeg(written, endian))
        start = data.index(b"Exif")
        for at in random.integers(start, data.index(b"\xff\xdb"), random.integers(4)):
            data[at] = random.choice([0, 1, 3, 0x12, random.integers(256)])
        assert decoded(bytes(data)).size == 8 * 16 * 3  # damaged metadata never costs the picture
        if jpeg_orientation(bytes(data)) is not None:  # otherwise Pillow itself is asked
            read_directly += 1
            # Pillow gives up on a whole directory whose length is damaged.
            assert open_picture(bytes(data)).orientation in (pillows_orientations(data) or (1, written)), data.hex()
    assert read_directly > 500


def test_an_orientation_in_xmp_stands_in_for_one_that_the_exif_block_lacks():
    xmp = b'<x tiff:Orientation="6"/>'
    assert open_picture(camera_jpeg(None, "<", xmp=xmp)).orientation == 6
    assert jpeg_orientation(camera_jpeg(3, "<", xmp=xmp)) == 3


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "from viewmill.common.jit import exact_kernel\nprint(exact_kernel(lambda x: 2 * x)(21))"
    )
    (tmp_path / "__pycache__").touch()  # a file in a folder's place stops root too
    home = str(tmp_path / "__pycache__")
    variables = os.environ | {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": home}
    done = subprocess.run([sys.executable, tmp_path / "kernel.py"], env=variables, capture_output=True, text=True)
    assert done.stdout == "42\n", done.stderr


def test_every_shared_odd_file_matches_pillow(real_data):
    paths = [path for path in real_data("odd-files").glob("*/*") if path.parent.name != "licences"]
    assert len(paths) == 104
    for path in paths:
        image, pixels = Image.open(path), decoded(path.read_bytes(), RGB)
        if image.format in ("JPEG", "MPO"):
            assert open_picture(path.read_bytes()).orientation == image.getexif().get(0x0112, 1), path
        if image.mode in ("I;16", "I;16B", "F"):  # Pillow's RGB clips these
            assert np.corrcoef(np.asarray(image).ravel(), pixels[..., 0].ravel())[0, 1] > 0.99, path
            assert pixels.max() > 127, path
        else:
            assert np.abs(pixels - as_viewers_show(image)).mean() < 1, path


def test_a_drawing_on_a_clear_ground_is_not_black():
    drawing = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    drawing.putpixel((3, 3), (0, 0, 0, 255))
    pixels = decoded(encoded(drawing, "PNG"))
    assert pixels[0, 0].tolist() == [255] * 3 and pixels[3, 3].tolist() == [0] * 3


WITH_OPACITY = {
    "8-bit PNG": lambda values: imagecodecs.png_encode(values),
    "16-bit PNG": lambda values: imagecodecs.png_encode(values * np.uint16(257)),
    "8-bit TIFF": lambda values: opacity_tiff(values),
    "16-bit TIFF": lambda values: opacity_tiff(values * np.uint16(257)),
    "float TIFF": lambda values: opacity_tiff(values / np.float32(255)),
}


def opacity_tiff(values):
    photometric = "rgb" if values.shape[2] == 4 else "minisblack"
    return tiff(values, extrasamples=[2], photometric=photometric, planarconfig="contig")


@pytest.mark.parametrize("bands", [2, 4])
@pytest.mark.parametrize("kind", WITH_OPACITY)
def test_transparency_is_alike_in_every_format_and_depth(kind, bands):
    values = np.random.default_rng(0).integers(0, 256, (20, 30, bands), np.uint8)
    data = bytes(WITH_OPACITY[kind](values))
    assert np.abs(decoded(data, RGB) - as_viewers_show(Image.fromarray(values))).max() <= 1
    assert np.array_equal(decoded(data, PixelFormat(bands)), values)


def test_premultiplied_colours_are_not_multiplied_again():
    values = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
    premultiplied = np.asarray(Image.fromarray(values).convert("RGBa")) * np.uint16(257)
    pixels = decoded(tiff(premultiplied, extrasamples=[1]), PixelFormat(3, 16))
    assert np.abs(pixels / 257 - as_viewers_show(Image.fromarray(values))).max() <= 1


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("last", {"photometric": "minisblack", "planarconfig": "contig"}),
        ("first", {"photometric": "minisblack", "planarconfig": "separate"}),
        ("first", {"imagej": True, "metadata": {"axes": "CYX"}}),
        ("first", {}),
        ("last", {}),
    ],
)
def test_thirteen_bands_come_through_however_they_were_saved(layout, options):
    values = np.random.default_rng(0).integers(1000, 1002, (20, 30, 13), np.uint16)
    assert np.array_equal(decoded(tiff(values if layout == "last" else values.transpose(2, 0, 1), **options)), values)


def test_sixteen_bit_png_and_compressed_tiff_keep_every_level():
    values = np.random.default_rng(0).integers(0, 65536, (9, 7, 3), np.uint16)
    for data in (imagecodecs.png_encode(values), tiff(values, compression="lzw"), tiff(values, byteorder=">")):
        assert np.array_equal(decoded(bytes(data)), values)
    assert np.array_equal(decoded(encoded(Image.fromarray(values[..., 0]), "PNG")), values[..., :1])


def test_signed_values_keep_their_order_and_steps():
    assert decoded(tiff(np.array([[-1000, 0, 1]] * 5, np.int16)))[0, :, 0].tolist() == [31768, 32768, 32769]


def test_stray_twelve_bit_data_is_neither_black_nor_white():
    pixels = decoded(tiff(np.linspace(0, 4095, 400).astype(np.uint16).reshape(20, 20)), RGB)
    assert (pixels.min(), pixels.max()) == (0, 255) and pixels.mean() == pytest.approx(127.5, abs=1)


def test_other_bands_than_the_sets_are_a_fault():
    with pytest.raises(BadImage, match="3 channels where the data set has 13"):
        decoded(encoded(picture(0)), PixelFormat(13, 16))


def test_pictures_past_the_limit_are_refused_from_their_headers():
    jpeg, png = bytearray(encoded(picture(0))), bytearray(encoded(picture(0), "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png):
        with pytest.raises(BadImage, match="limit of 268,435,456 pixels"):
            open_picture(bytes(data))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_a_file_cut_anywhere_is_a_bad_image(kind):
    data = encoded(picture(0), kind)
    for length in np.random.default_rng(0).integers(0, 0.9 * len(data), 25):
        with pytest.raises(BadImage):
            decoded(data[:length])
