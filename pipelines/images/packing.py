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
from .decode import Jpeg, Picture, encode_raw, open_picture
from .pack_writer import Layout, Record, write_records
from .pixels import RGB, BadImage, PixelFormat, Pixels
from .resize.cpu import resize_box
from .sources import Source
from .sources.beton import LONGEST_SIDE, BetonLayout
from .sources.pack import PackLayout
from .survey import survey

ESTIMATE_SAMPLE = 32


@dataclass(frozen=True)
class Conversion:
    """With the defaults, every file's bytes are kept."""

    short_side: int | None = None  # larger pictures shrink to this
    raw: bool = False
    quality: int = 90
    format: Literal["viewmill", "beton"] = "viewmill"

    def __call__(self, data: bytes) -> Record:
        picture = open_picture(data)
        reduction = max(min(picture.height, picture.width) / (self.short_side or math.inf), 1)
        height, width = round(picture.height / reduction), round(picture.width / reduction)
        beton = self.format == "beton"
        if beton and max(height, width) > LONGEST_SIDE:
            raise BadImage(f"a .beton file holds no side over {LONGEST_SIDE} pixels")
        if not self.raw and reduction == 1 and self._can_keep(picture):
            picture.decode(reduction=8)  # only to find damage
            return Record(data, height, width)

        # JPEG would cost deep and multi-band pictures their data, and a .beton of originals its exactness.
        holds_as_jpeg = beton or (picture.bits == 8 and picture.channels in (1, 3))
        as_jpeg = not self.raw and holds_as_jpeg and (self.short_side is not None or data.startswith(b"\xff\xd8"))
        grey = as_jpeg and picture.channels == 1
        pixels, factor = picture.decode((PixelFormat(1) if grey else RGB) if beton else None, reduction)
        if reduction > 1:
            whole = np.array([0, 0, picture.width / factor, picture.height / factor], np.float32)
            pixels, large = np.empty((height, width, pixels.shape[2]), pixels.dtype), pixels
            resize_box(large, whole, pixels)
        fits_jpeg = max(height, width) <= 65500
        return Record(self._jpeg(pixels) if as_jpeg and fits_jpeg else encode_raw(pixels), height, width)

    def _can_keep(self, picture: Picture) -> bool:
        if self.format == "beton":
            return isinstance(picture, Jpeg) and picture.is_plain
        return True

    def _jpeg(self, pixels: Pixels) -> bytes:
        space, sampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
        return simplejpeg.encode_jpeg(pixels, self.quality, space, sampling, fastdct=False)


def estimate_size(source: Source, conversion: Conversion, workers: Workers) -> int:
    results = [result for _, result in source.map(conversion, sample_ids(len(source), ESTIMATE_SAMPLE), workers)]
    return int(len(source) * np.mean([0 if isinstance(each, BadImage) else len(each.data) for each in results]))


def pack(source: Source, out: Path, conversion: Conversion, threads: int | None = None) -> int:
    """Write `out`, leaving out bad files, and return the number of images in it. Call it again to continue."""
    refuse_existing(out)
    workers, beton = Workers(threads), conversion.format == "beton"
    if beton != (out.suffix.lower() == ".beton"):
        raise UserError(f"{out}: a name ends in .beton if, and only if, the format is beton.")
    if beton and (found := survey(source, workers).format) not in (RGB, PixelFormat(1)):
        raise UserError(f"A .beton file holds 8-bit RGB, but this data is {found}. Use --format viewmill.")

    size = estimate_size(source, conversion, workers)
    say(f"{len(source):,} files will take about {size / 1e6:,.1f} MB.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    partial = work_path(out, "partial")
    written = partial.stat().st_size if partial.exists() else 0
    free = shutil.disk_usage(folder).free
    if size > free + written:
        raise UserError(f"{folder} has only {free / 1e6:,.1f} MB free. Make room, or lower --short-side.")
    layout: Layout = BetonLayout() if beton else PackLayout()
    return write_records(source, out, layout, conversion, repr(conversion), workers)
