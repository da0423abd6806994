import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from support import encoded, picture
from viewmill.pipelines.images.decode import open_picture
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


def test_every_shared_odd_file_matches_pillow(real_data):
    paths = [path for path in real_data("odd-files").glob("*/*") if path.parent.name != "licences"]
    assert len(paths) == 104
    for path in paths:
        image, pixels = Image.open(path), decoded(path.read_bytes(), RGB)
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
    imagecodecs = pytest.importorskip("imagecodecs")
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
