"""Square tiles of an image. A large TIFF is never loaded whole."""

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ..decode import TIFF_MAGICS, open_picture
from ..picture import MAX_PIXELS
from ..pixels import BadImage
from ..stored import Stored, Values
from .pieces import Container, Piece
from .reading import Reading

if TYPE_CHECKING:
    from tifffile import TiffPage

DEFAULT_TILE = 512
LARGEST_LOADED = 2**24  # pixels; a larger TIFF is read piece by piece
BLANK_TILES = "blank tiles (`viewmill pack --keep-blank` keeps them)"
# A slide's bare glass or a scene's black border is this bright or dark, and varies by no more than the noise.
WHITE_FROM = 200
BLACK_UP_TO = 16
NOISE_LEVELS = 12
LEAST_CONTENT = 0.01  # the share of a tile's pixels that differ from its background
GDAL_NODATA = 42113
ORIENTATION = 274


def is_huge_tiff(file: BinaryIO) -> bool:
    page = _first_page(file)
    return page is not None and page.imagelength * page.imagewidth > MAX_PIXELS


def _first_page(file: BinaryIO) -> "TiffPage | None":
    """Of a TIFF. In a pyramid, it is the level with the most detail."""
    import tifffile

    is_tiff = file.read(4) in TIFF_MAGICS
    file.seek(0)
    return tifffile.TiffFile(file).pages.first if is_tiff else None


class Tiles(Container):
    """The last tile of a row or column is moved inwards, so that all have one size and no pixel is lost."""

    def __init__(self, file: BinaryIO, reading: Reading) -> None:
        super().__init__(file, reading)
        self._side = reading.tile or DEFAULT_TILE
        page = _first_page(file)
        self._region: Callable[[slice, slice], Stored]
        if page is not None and page.imagelength * page.imagewidth > LARGEST_LOADED and _holds_all_bands(page):
            self._size = page.imagelength, page.imagewidth
            regions = TiffRegions(file, page, self._side)
            self._region = regions.read
            self._resources.callback(regions.close)
        elif page is not None and page.imagelength * page.imagewidth > MAX_PIXELS:
            raise BadImage("it is too large to load, and keeps its bands on separate pages")
        else:
            file.seek(0)
            whole, _ = open_picture(file.read()).stored()
            self._size = whole.values.shape[:2]
            self._region = lambda rows, columns: replace(whole, values=whole.values[rows, columns])

    def pieces(self) -> Iterator[Piece]:
        for top, left in product(*(_starts(length, self._side) for length in self._size)):
            piece = Piece(f"#x={left},y={top}", (top, left))
            yield piece._replace(left_out=BLANK_TILES) if self._is_skipped(piece) else piece

    def _is_skipped(self, piece: Piece) -> bool:
        try:
            return not self._reading.keep_blank and _is_blank(self.read(piece))
        except BadImage:  # it is named when it is read
            return False

    def read(self, piece: Piece) -> Stored:
        top, left = piece.place
        height, width = self._size
        return self._region(slice(top, min(top + self._side, height)), slice(left, min(left + self._side, width)))


def _holds_all_bands(page: "TiffPage") -> bool:
    series = page.parent.series[0]
    return len(series) == 1 or series.axes[0] not in "CQ" or series.kind == "generic"


def _starts(length: int, side: int) -> list[int]:
    return [*range(0, length - side, side), max(length - side, 0)]


def _is_blank(tile: Stored) -> bool:
    sample = tile.sample()
    values = sample.values[~sample.missing().all(axis=2)]
    if not len(values):
        return True
    background = np.median(values, axis=0)
    colour = background[: len(background) - bool(tile.alpha)]
    is_paper = not tile.is_deep and (colour.min() >= WHITE_FROM or colour.max() <= BLACK_UP_TO)
    is_content = (np.abs(values - background) > NOISE_LEVELS * is_paper).any(axis=1)
    return is_content.sum() < LEAST_CONTENT * len(sample.values)


class TiffRegions:
    """Decodes only the file's own tiles or strips that a region touches."""

    def __init__(self, file: BinaryIO, page: "TiffPage", side: int) -> None:
        self._file = file
        self._page = page
        self._planes, _, _, _, self._samples = page.shaped
        self._height = page.tilelength if page.is_tiled else page.rowsperstrip
        self._width = page.tilewidth if page.is_tiled else page.imagewidth
        self._is_plain = page.is_final and not page.is_tiled  # uncompressed rows, often all in one strip
        if self._is_plain:
            self._height = 1
        if self._height * self._width > MAX_PIXELS:
            raise BadImage("it is compressed as one block, which is too large to load. Save it with tiles")
        self._rows = -(-page.imagelength // self._height)
        self._columns = -(-page.imagewidth // self._width)
        touched = self._planes * (side // self._height + 2) * min(side // self._width + 2, self._columns)
        self._segment = lru_cache(maxsize=touched)(self._decode)

    def read(self, rows: slice, columns: slice) -> Stored:
        shape = rows.stop - rows.start, columns.stop - columns.start
        values = np.full((*shape, self._planes, self._samples), self._page.nodata, self._page.dtype)
        tops = range(rows.start - rows.start % self._height, rows.stop, self._height)
        lefts = range(columns.start - columns.start % self._width, columns.stop, self._width)
        for plane, top, left in product(range(self._planes), tops, lefts):
            segment = self._segment((plane * self._rows + top // self._height) * self._columns + left // self._width)
            if segment is None:  # a sparse file leaves out what is empty
                continue
            part = segment[
                max(rows.start - top, 0) : rows.stop - top, max(columns.start - left, 0) : columns.stop - left
            ]
            target = values[max(top - rows.start, 0) :, max(left - columns.start, 0) :, plane]
            target[: part.shape[0], : part.shape[1]] = part
        return self._interpreted(values.reshape(*shape, -1))

    def close(self) -> None:
        self._segment.cache_clear()

    def _decode(self, number: int) -> Values | None:
        page = self._page
        try:
            if self._is_plain:
                size = page.nbytes // (self._planes * self._rows)
                row = self._bytes_at(page.dataoffsets[0] + number * size, size)
                return np.frombuffer(row, page.dtype).reshape(1, -1, self._samples)
            if not page.databytecounts[number]:
                return None
            data = self._bytes_at(page.dataoffsets[number], page.databytecounts[number])
            segment, _, _ = page.decode(data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        except (RuntimeError, ValueError, IndexError) as error:
            raise BadImage(str(error)) from error
        return None if segment is None else segment[0]

    def _bytes_at(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        data = self._file.read(size)
        if len(data) < size:
            raise BadImage("it is cut short")
        return data

    def _interpreted(self, values: Values) -> Stored:
        """As a small TIFF with the same tags, so that palettes, opacity and no-data values mean what they do there."""
        import tifffile

        page = self._page
        # The JPEG decoder gives RGB.
        is_converted = page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
        photometric = tifffile.PHOTOMETRIC.RGB if is_converted else page.photometric
        tags = [page.tags.get(code) for code in (GDAL_NODATA, ORIENTATION)]
        is_upright = page.tags.valueof(ORIENTATION, 1) == 1
        if photometric == tifffile.PHOTOMETRIC.RGB and values.shape[2] == 3 and values.itemsize == 1 and is_upright:
            return Stored(values)
        small = io.BytesIO()
        tifffile.imwrite(
            small,
            values if values.shape[2] > 1 else values[..., 0],
            photometric=photometric,
            planarconfig="contig" if values.shape[2] > 1 else None,
            extrasamples=page.extrasamples or None,
            colormap=page.colormap,
            extratags=[(tag.code, tag.dtype, tag.count, tag.value, True) for tag in tags if tag is not None],
            metadata=None,
        )
        return open_picture(small.getvalue()).stored()[0]
