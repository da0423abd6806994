"""`viewmill pack`: convert each file of a source, and write the results as one file."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import simplejpeg

from ...common.errors import UserError
from ...common.files import refuse_existing, work_path
from ...common.progress import say
from ...common.workers import Workers
from ..randomness import sample_ids
from .decode import JPEG_MAGIC, Jpeg, encode_raw, open_picture
from .pack_writer import Layout, Record, write_records
from .pixels import RGB, BadImage, PixelFormat
from .shrink import shrunk
from .sources import Source
from .sources.beton import LONGEST_SIDE, BetonLayout
from .sources.pack import PackLayout
from .stored import Stored, Values
from .survey import survey

ESTIMATE_SAMPLE = 32
LONGEST_JPEG_SIDE = 65500


@dataclass(frozen=True)
class Conversion:
    """With the defaults, every file's bytes are kept."""

    short_side: int | None = None
    """Larger pictures shrink to this."""
    raw: bool = False
    quality: int = 90
    format: Literal["viewmill", "beton"] = "viewmill"
    jpeg: bool = False
    """Pictures in other formats become JPEGs, if they can."""

    def __call__(self, data: bytes) -> Record:
        picture = open_picture(data)
        reduction = max(min(picture.height, picture.width) / (self.short_side or math.inf), 1)
        height = round(picture.height / reduction)
        width = round(picture.width / reduction)
        beton = self.format == "beton"
        if beton and max(height, width) > LONGEST_SIDE:
            raise BadImage(f"a .beton file holds no side over {LONGEST_SIDE} pixels")
        fits_jpeg = picture.bits == 8 and not picture.alpha and picture.channels in (1, 3)
        is_plain_jpeg = isinstance(picture, Jpeg) and picture.is_plain
        keeps_format = is_plain_jpeg if beton else isinstance(picture, Jpeg) or not (self.jpeg and fits_jpeg)
        if not self.raw and reduction == 1 and keeps_format:
            picture.stored(reduction=8)  # only to find damage
            return Record(data, height, width)

        # A picture that is neither shrunk nor a JPEG already stays exact.
        may_lose = not self.raw and (self.jpeg or reduction > 1 or data.startswith(JPEG_MAGIC))
        as_jpeg = may_lose and max(height, width) <= LONGEST_JPEG_SIDE
        stored = shrunk(picture, height, width)
        if beton:
            wanted = PixelFormat(1) if as_jpeg and picture.channels == 1 else RGB
            stored = Stored(wanted.conform(stored))
        elif not fits_jpeg:
            as_jpeg = False  # it would cost deep and multi-band pictures their data
        return Record(self._jpeg(stored.values) if as_jpeg else encode_raw(stored), height, width)

    def _jpeg(self, pixels: Values) -> bytes:
        is_grey = pixels.shape[2] == 1
        space = "GRAY" if is_grey else "RGB"
        sampling = "Gray" if is_grey else "420"
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), self.quality, space, sampling, fastdct=False)


def estimate_size(source: Source, conversion: Conversion, workers: Workers) -> int:
    results = source.map(conversion, sample_ids(len(source), ESTIMATE_SAMPLE), workers)
    sizes = [0 if isinstance(result, BadImage) else len(result.data) for _, result in results]
    return int(len(source) * np.mean(sizes))


def pack(source: Source, out: Path, conversion: Conversion, threads: int | None = None) -> int:
    """Write `out`, leaving out bad files, and return the number of images in it. Call it again to continue."""
    refuse_existing(out)
    workers = Workers(threads)
    beton = conversion.format == "beton"
    if beton != (out.suffix.lower() == ".beton"):
        raise UserError(f"{out}: a name ends in .beton if, and only if, the format is beton.")
    found = survey(source, workers).format if beton else RGB
    if found not in (RGB, PixelFormat(1)):
        raise UserError(f"A .beton file holds 8-bit RGB, but this data is {found}. Use --format viewmill.")

    size = estimate_size(source, conversion, workers)
    say(f"{len(source):,} files will take about {size / 1e6:,.1f} MB.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    partial = work_path(out, "partial")
    written = partial.stat().st_size if partial.exists() else 0
    free = shutil.disk_usage(folder).free
    if size > free + written:
        raise UserError(f"{folder} has only {free / 1e6:,.1f} MB free. Make room, or use --short-side or --jpeg.")
    layout: Layout = BetonLayout() if beton else PackLayout()
    return write_records(source, out, layout, conversion, repr(conversion), workers)
