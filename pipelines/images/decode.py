"""From a file's bytes to upright pixels, for every loader. The content decides the format, not the name."""

import io
import struct
from abc import ABC, abstractmethod
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from .pixels import BadImage, PixelFormat, Pixels, as_unsigned, over_white

MAX_PIXELS = 2**28  # a 200-megapixel phone photo fits
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
# These write straight into an array, which saves a sixth to a half of Pillow's time.
DIRECT_DECODERS = {"PNG": "spng_decode", "WEBP": "webp_decode"}
RAW_MAGIC = b"VMPX"
RAW_HEADER = struct.Struct("<4sIIHH")  # magic, height, width, channels, bits
TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
START_OF_SCAN = 0xDA


def raw_header(height: int, width: int, channels: int = 3, bits: int = 8) -> bytes:
    return RAW_HEADER.pack(RAW_MAGIC, height, width, channels, bits)


def encode_raw(pixels: Pixels) -> bytes:
    height, width, channels = pixels.shape
    return raw_header(height, width, channels, pixels.itemsize * 8) + pixels.tobytes()


class Picture(ABC):
    """A file of which only the header has been read. `height` and `width` are those of the upright picture."""

    def __init__(self, data: bytes, height: int, width: int, channels: int, bits: int, orientation: int = 1) -> None:
        if not 0 < height * width * max(channels, 3) <= 3 * MAX_PIXELS:
            raise BadImage(f"its size, {width}×{height}×{channels}, is outside the limit of {MAX_PIXELS:,} pixels")
        self.data, self.channels, self.bits = data, channels, bits
        self.orientation = orientation if orientation in range(1, 9) else 1
        self.height, self.width = (width, height) if self.orientation > 4 else (height, width)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def decode(self, wanted: PixelFormat | None = None, reduction: float = 1) -> tuple[Pixels, int]:
        """The pixels, and the factor by which they were shrunk, which is at most `reduction`."""
        try:
            pixels, factor = self._stored_pixels(wanted, reduction)
        except Exception as error:  # decoders report damage through many types
            raise BadImage(str(error) or type(error).__name__) from error
        if self.orientation > 4:
            pixels = pixels.swapaxes(0, 1)
        if self.orientation in (2, 3, 6, 7):
            pixels = pixels[:, ::-1]
        if self.orientation in (3, 4, 7, 8):
            pixels = pixels[::-1]
        return (wanted.conform(pixels) if wanted else np.ascontiguousarray(pixels)), factor

    @abstractmethod
    def _stored_pixels(self, wanted: PixelFormat | None, reduction: float) -> tuple[Pixels, int]: ...


class Raw(Picture):
    """Uncompressed pixels, as packs hold them."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data, *RAW_HEADER.unpack_from(data)[1:])

    def _stored_pixels(self, wanted: PixelFormat | None, reduction: float) -> tuple[Pixels, int]:
        values = np.frombuffer(self.data, f"<u{self.bits // 8}", offset=RAW_HEADER.size)
        return values.reshape(self.height, self.width, self.channels), 1


class Jpeg(Picture):
    """A grey or colour JPEG, through libjpeg-turbo, which frees the GIL and can decode at 1/2, 1/4 and 1/8."""

    def __init__(self, data: bytes) -> None:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
        if space in ("CMYK", "YCCK"):
            raise ValueError("left to Pillow")
        orientation = _orientation(_pillow_open(data)) if _has_exif(data) else 1
        self._stored_size = height, width
        super().__init__(data, height, width, 1 if space == "Gray" else 3, 8, orientation)

    @property
    def is_plain(self) -> bool:
        """Upright and not cut short, so that any library's decoder gives the same picture."""
        return self.orientation == 1 and self.data.endswith(b"\xff\xd9")

    def _stored_pixels(self, wanted: PixelFormat | None, reduction: float) -> tuple[Pixels, int]:
        factor = 8 if reduction >= 8 else 4 if reduction >= 4 else 2 if reduction >= 2 else 1
        if min(self._stored_size) < 8 * factor:
            factor = 1  # the library picks the scale from the size asked for, which is ambiguous down here
        height, width = (-(-side // factor) if factor > 1 else 0 for side in self._stored_size)
        space = "GRAY" if (wanted or self).channels == 1 else "RGB"
        try:
            return simplejpeg.decode_jpeg(self.data, space, min_height=height, min_width=width), factor
        except ValueError:
            # It stops at harmless blemishes too. Pillow accepts those and refuses real damage.
            return Common(self.data)._stored_pixels(wanted, 1)


class Common(Picture):
    """Whatever Pillow reads without loss. Of several frames, the first."""

    def __init__(self, data: bytes) -> None:
        self._image = image = _pillow_open(data)
        deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
        # Pillow reads 16-bit colour and 16-bit transparency as 8 bits.
        self._deep_png = image.format == "PNG" and data[24] == 16 and not deep
        grey = data[25] == 4 if self._deep_png else Image.getmodebase(image.mode) == "L" and image.mode != "P"
        bits = 16 if deep or self._deep_png else 32 if image.mode in ("I", "F") else 8
        orientation = 1 if image.format == "TIFF" else _orientation(image)  # Pillow turns TIFFs itself
        super().__init__(data, image.height, image.width, 1 if grey else 3, bits, orientation)

    def _stored_pixels(self, wanted: PixelFormat | None, reduction: float) -> tuple[Pixels, int]:
        image, mode = self._image, "L" if self.channels == 1 else "RGB"
        if self._deep_png:
            pixels = import_module("imagecodecs").png_decode(self.data)
            return (over_white(pixels) if pixels.shape[2] > self.channels else pixels), 1
        if self.bits > 8:
            values = np.asarray(image)
            return np.atleast_3d(values.astype(np.uint16) if self.bits == 16 else as_unsigned(values)), 1
        plain = image.mode == "RGB" and not image.has_transparency_data and not getattr(image, "is_animated", False)
        if plain and image.format in DIRECT_DECODERS:
            with suppress(ImportError, RuntimeError, ValueError):  # Pillow has the last word on damage
                return getattr(import_module("imagecodecs"), DIRECT_DECODERS[image.format])(self.data)[..., :3], 1
        if image.has_transparency_data:
            image = image.convert("RGBA")
            flat = Image.new("RGB", image.size, "white")
            flat.paste(image, mask=image)
            image = flat
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), 1


class Bands(Picture):
    """A TIFF of measurements: deeper than 8 bits, or with bands that are not colours."""

    def __init__(self, data: bytes) -> None:
        import tifffile

        tiff = tifffile.TiffFile(io.BytesIO(data))
        page: Any = tiff.pages.first
        series = tiff.series[0]
        # Array software stores bands as pages and records the shape. Other files' pages are frames.
        stacked = len(series.shape) == 3 and series.axes[0] in "CQ" and series.kind != "generic"
        self._stored = series if stacked else page
        shape, axes = list(self._stored.shape), self._stored.axes
        named = [axes.index(letter) for letter in "SC" if letter in axes]
        self._band_axis = None if len(shape) == 2 else named[0] if named else int(np.argmin(shape))
        channels = 1 if self._band_axis is None else shape.pop(self._band_axis)

        kind, extra = (tifffile.PHOTOMETRIC(page.photometric).name, [int(sample) for sample in page.extrasamples])
        unnamed_bands = channels > 4 or 0 in extra or (kind == "MINISBLACK" and channels > 1 and not any(extra))
        if kind not in ("MINISBLACK", "RGB") or not (page.bitspersample > 8 or stacked or unnamed_bands):
            raise ValueError("left to Pillow")
        bits = 32 if page.dtype.kind == "f" else min(8 * page.dtype.itemsize, 32)
        height, width = shape
        super().__init__(data, height, width, channels, bits, page.tags.valueof("Orientation", 1))

    def _stored_pixels(self, wanted: PixelFormat | None, reduction: float) -> tuple[Pixels, int]:
        values = as_unsigned(self._stored.asarray(maxworkers=1))
        return (values[..., None] if self._band_axis is None else np.moveaxis(values, self._band_axis, 2)), 1


def _pillow_open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)


def _has_exif(jpeg: bytes) -> bool:
    """Hop over the header's segments, which is far cheaper than having Pillow parse them."""
    at = 2
    while jpeg[at] == 0xFF and jpeg[at + 1] not in (START_OF_SCAN, 0xFF):
        if jpeg.startswith(b"Exif", at + 4):
            return True
        at += 2 + (jpeg[at + 2] << 8 | jpeg[at + 3])
    return jpeg[at + 1] != START_OF_SCAN  # an irregular header is left to Pillow


def _orientation(image: Image.Image) -> int:
    # Asking a PNG for EXIF that its header lacks would decode the whole picture.
    return image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1


def open_picture(data: bytes) -> Picture:
    """Read the header, or raise BadImage."""
    start = data[:4]
    special = (
        Jpeg if start[:2] == b"\xff\xd8" else Raw if start == RAW_MAGIC else Bands if start in TIFF_MAGICS else None
    )
    try:
        try:
            return special(data) if special else Common(data)
        except (ValueError, KeyError):
            return Common(data)
    except UnidentifiedImageError as error:
        raise BadImage("it is not an image of a known format" if data else "the file is empty") from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"its size is outside the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:
        raise BadImage(str(error) or type(error).__name__) from error
