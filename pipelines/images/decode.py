"""From a file's bytes to upright pixels, for every loader. The content decides the format, not the name."""

import copy
import io
import struct
import weakref
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from ...common.errors import UserError
from .exif import jpeg_orientation
from .heif import is_heif, open_heif
from .jpeg_markers import END_OF_IMAGE, single_scan_frame, with_height
from .picture import MAX_PIXELS, Picture
from .pixels import BadImage, Pixels
from .stored import Alpha, Stored, Values

Image.MAX_IMAGE_PIXELS = MAX_PIXELS

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
PILLOW_DEEP_TYPES = {"I": np.int32, "F": np.float32}
# These write straight into an array, which saves a sixth to a half of Pillow's time.
DIRECT_DECODERS = {"PNG": "spng_decode", "WEBP": "webp_decode"}
FEWEST_JPEG_ROWS = 64  # a block of 8 at the smallest scale, so that a part is decoded at the same scale as the whole
FEWEST_SKIPPED_PIXELS = 6000  # decoding these takes about as long as stopping before them
JPEG_MAGIC = b"\xff\xd8"
PNG_DEPTH_AT = 24
PNG_HAS_COLOUR = 2  # a bit of the byte after the depth
TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_ALPHAS = {(1,): Alpha.PREMULTIPLIED, (2,): Alpha.TAGGED}  # by the ExtraSamples tag

RAW_MAGIC = b"VMPX"
RAW_HEADER = struct.Struct("<4sIIHH")  # magic, height, width, channels, bits
TYPED_RAW_MAGIC = b"VMPT"
# magic, height, width, bands with any alpha, NumPy's code for the type, Alpha, no-data value or NaN
TYPED_RAW_HEADER = struct.Struct("<4sIII3sB4xd")


def raw_header(height: int, width: int, channels: int = 3, bits: int = 8) -> bytes:
    return RAW_HEADER.pack(RAW_MAGIC, height, width, channels, bits)


def encode_raw(picture: Pixels | Stored) -> bytes:
    """A record that loses nothing. Plain unsigned pixels get the shorter header."""
    stored = picture if isinstance(picture, Stored) else Stored(picture)
    values = stored.values
    height, width, bands = values.shape
    if values.dtype in (np.uint8, np.uint16) and not stored.alpha and stored.no_data is None:
        return raw_header(height, width, bands, values.itemsize * 8) + values.tobytes()
    no_data = np.nan if stored.no_data is None else stored.no_data
    type_code = values.dtype.str.encode()
    header = TYPED_RAW_HEADER.pack(TYPED_RAW_MAGIC, height, width, bands, type_code, stored.alpha, no_data)
    return header + values.tobytes()


class Raw(Picture):
    """Uncompressed values, as packs hold them."""

    def __init__(self, data: bytes) -> None:
        if data.startswith(RAW_MAGIC):
            _, height, width, self._bands, bits = RAW_HEADER.unpack_from(data)
            self.dtype = np.dtype(f"<u{bits // 8}")
            self._start = RAW_HEADER.size
        else:
            _, height, width, self._bands, type_code, alpha, no_data = TYPED_RAW_HEADER.unpack_from(data)
            self.dtype = np.dtype(type_code.decode())
            self.alpha = Alpha(alpha)
            self.no_data = None if np.isnan(no_data) else no_data
            self._start = TYPED_RAW_HEADER.size
        _require_numbers(self.dtype)
        super().__init__(data, height, width, self._bands - bool(self.alpha))

    def _read(self, wanted_channels: int, reduction: float) -> tuple[Values, int]:
        values = np.frombuffer(self.data, self.dtype, offset=self._start)
        return values.reshape(self.height, self.width, self._bands), 1


class Jpeg(Picture):
    """A grey or colour JPEG, through libjpeg-turbo, which frees the GIL and can decode at 1/2, 1/4 and 1/8."""

    _is_part = False

    def __init__(self, data: bytes) -> None:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
        if space in ("CMYK", "YCCK"):
            raise ValueError("left to Pillow")
        orientation = jpeg_orientation(data)
        if orientation is None:
            orientation = _orientation(_pillow_open(data))
        self._stored_size = height, width
        super().__init__(data, height, width, 1 if space == "Gray" else 3, orientation)

    @property
    def is_plain(self) -> bool:
        """Upright and not cut short, so that any library's decoder gives the same picture."""
        return self.orientation == 1 and self.data.endswith(END_OF_IMAGE)

    def upper_part(self, rows: int) -> Picture:
        rows = max(rows, FEWEST_JPEG_ROWS)
        if self.orientation != 1 or (self.height - rows) * self.width < FEWEST_SKIPPED_PIXELS:
            return self
        frame = single_scan_frame(self.data)
        if frame is None:
            return self
        part = copy.copy(self)
        part.data = with_height(self.data, frame, rows)
        part.height = rows
        part._stored_size = rows, self.width
        part._is_part = True
        return part

    def _read(self, wanted_channels: int, reduction: float) -> tuple[Values, int]:
        space = "GRAY" if wanted_channels == 1 else "RGB"
        factor = 2 ** min(int(reduction).bit_length() - 1, 3) if reduction >= 2 else 1
        # A blemish must not send a whole picture to Pillow, which does not shrink it, if its parts would be shrunk.
        ignores_blemishes = self._is_part or (factor > 1 and single_scan_frame(self.data) is not None)
        decode = partial(simplejpeg.decode_jpeg, self.data, space, strict=not ignores_blemishes)
        try:
            # The library picks the scale from the size asked for, which is ambiguous for tiny pictures.
            if factor == 1 or min(self._stored_size) < 8 * factor:
                return decode(), 1
            height, width = (-(-side // factor) for side in self._stored_size)
            return decode(min_height=height, min_width=width), factor
        except ValueError:
            # It stops at harmless blemishes too. Pillow accepts those and refuses real damage.
            return Common(self.data)._read(wanted_channels, 1)


class Common(Picture):
    """Whatever Pillow reads. Of several frames, the first."""

    def __init__(self, data: bytes) -> None:
        self._image = image = _pillow_open(data)
        is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        # Pillow reads 16-bit colour and 16-bit transparency as 8 bits.
        self._is_deep_png = image.format == "PNG" and data[PNG_DEPTH_AT] == 16
        if self._is_deep_png:
            is_grey = not data[PNG_DEPTH_AT + 1] & PNG_HAS_COLOUR
            self.alpha = Alpha.OPACITY if image.has_transparency_data else Alpha.NONE
        if self._is_deep_png or image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
            self.dtype = np.dtype(np.uint16)
        elif image.mode in PILLOW_DEEP_TYPES:
            self.dtype = np.dtype(PILLOW_DEEP_TYPES[image.mode])
        orientation = 1 if image.format == "TIFF" else _orientation(image)  # Pillow turns TIFFs itself
        super().__init__(data, image.height, image.width, 1 if is_grey else 3, orientation)

    def _read(self, wanted_channels: int, reduction: float) -> tuple[Values, int]:
        if self._is_deep_png and (self.alpha or self.channels == 3):
            values = import_module("imagecodecs").png_decode(self.data)
        elif self.bits > 8:
            values = np.asarray(self._image).astype(self.dtype, copy=False)
        else:
            values = self._read_8_bits(wanted_channels)
        return np.atleast_3d(values), 1

    def _read_8_bits(self, wanted_channels: int) -> Values:
        image = self._image
        mode = "L" if self.channels == 1 else "RGB"
        if image.has_transparency_data:
            if wanted_channels == self.channels + 1:
                return np.asarray(image.convert(mode + "A"))
            # The same result as `PixelFormat.conform` gives deep pictures, but Pillow is quicker.
            layer = image.convert("RGBA")
            image = Image.new("RGB", layer.size, "white")
            image.paste(layer, mask=layer)
        elif image.mode == "RGB" and image.format in DIRECT_DECODERS and not getattr(image, "is_animated", False):
            with suppress(ImportError, RuntimeError, ValueError):  # Pillow has the last word on damage
                return getattr(import_module("imagecodecs"), DIRECT_DECODERS[image.format])(self.data)[..., :3]
        return np.asarray(image if image.mode == mode else image.convert(mode))


class Bands(Picture):
    """A TIFF that may hold measurements: not of unsigned 8-bit values, or with bands that may not be colours."""

    def __init__(self, data: bytes) -> None:
        import tifffile

        buffer = io.BytesIO(data)
        weakref.finalize(self, buffer.close)  # a TiffFile is a reference cycle, which would keep the bytes alive
        tiff = tifffile.TiffFile(buffer)
        page: Any = tiff.pages.first
        series = tiff.series[0]
        # Array software stores bands as pages and records the shape. Other files' pages are frames.
        stacked = len(series.shape) == 3 and series.axes[0] in "CQ" and series.kind != "generic"
        self._array = series if stacked else page
        shape = list(self._array.shape)
        self._band_axis = _band_axis(shape, self._array.axes)
        bands = 1 if self._band_axis is None else shape.pop(self._band_axis)

        colours = {"MINISBLACK": 1, "RGB": 3}[tifffile.PHOTOMETRIC(page.photometric).name]
        is_photo = page.bitspersample <= 8 and page.dtype.kind in "ub" and bands == colours and not stacked
        if is_photo or page.dtype.kind == "b":
            raise ValueError("left to Pillow")
        _require_numbers(page.dtype)
        self.dtype = np.promote_types(page.dtype, np.float32) if page.dtype.kind == "f" else page.dtype
        if bands == colours + 1 and not stacked:
            untagged = (2,) if colours == 3 else ()  # viewers take an unexplained fourth sample for opacity
            self.alpha = TIFF_ALPHAS.get(tuple(page.extrasamples) or untagged, Alpha.NONE)
        with suppress(TypeError, ValueError):
            self.no_data = float(page.tags.valueof("GDAL_NODATA"))
        height, width = shape
        super().__init__(data, height, width, bands - bool(self.alpha), page.tags.valueof("Orientation", 1))

    def _read(self, wanted_channels: int, reduction: float) -> tuple[Values, int]:
        values = self._array.asarray(maxworkers=1).astype(self.dtype, copy=False)
        if self._band_axis is None:
            return values[..., None], 1
        return np.moveaxis(values, self._band_axis, 2), 1


def _band_axis(shape: list[int], axes: str) -> int | None:
    """The axis that a TIFF names as its samples or channels, or else its shortest."""
    if len(shape) == 2:
        return None
    named = [axes.index(letter) for letter in "SC" if letter in axes]
    return named[0] if named else int(np.argmin(shape))


def _require_numbers(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "uif":
        raise BadImage(f"its values are {dtype}, and not real numbers")


class _PillowJpeg(JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Nothing needs the resolution, and Pillow 13.1 refuses a picture whose EXIF block is cut short in it."""


def _pillow_open(data: bytes) -> Image.Image:
    if data.startswith(JPEG_MAGIC):
        return _PillowJpeg(io.BytesIO(data))
    if is_heif(data):
        return open_heif(data)
    return Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)


def _orientation(image: Image.Image) -> int:
    # Asking a PNG for EXIF that its header lacks would decode the whole picture.
    if "exif" not in image.info:
        return 1
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (IndexError, SyntaxError, struct.error):  # a damaged EXIF block does not spoil the picture
        return 1


def _open_by_content(data: bytes) -> Picture:
    with suppress(ValueError, KeyError):  # what these readers decline goes to Pillow
        if data.startswith(JPEG_MAGIC):
            return Jpeg(data)
        if data.startswith((RAW_MAGIC, TYPED_RAW_MAGIC)):
            return Raw(data)
        if data.startswith(TIFF_MAGICS):
            return Bands(data)
    return Common(data)


def open_picture(data: bytes) -> Picture:
    """Read the header, or raise BadImage."""
    try:
        return _open_by_content(data)
    except UserError:  # a missing library is not the file's fault
        raise
    except UnidentifiedImageError as error:
        raise BadImage("it is not an image of a known format" if data else "the file is empty") from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"its size is outside the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:
        raise BadImage(str(error) or type(error).__name__) from error
