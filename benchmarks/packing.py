"""Packing against FFCV's writer, opening and reading a pack of two million images, and tiling a huge TIFF."""

import contextlib
import io
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import psutil
import tifffile
import torch
from PIL import Image

import harness
import peers
from harness import CORES, OURS, Figures
from viewmill.common.workers import Workers
from viewmill.models.encoders.images import IMAGENET
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.pack_writer import Record, write_records
from viewmill.pipelines.images.packing import Conversion, pack
from viewmill.pipelines.images.sources import Source, open_source
from viewmill.pipelines.images.sources.folder import Files
from viewmill.pipelines.images.sources.pack import PackLayout
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order

SHORT_SIDE = 256
QUALITY = 90
TIFF_TILE = 256
CASES = ("writing", "large", "tiles")


class ForFfcv:
    """FFCV's writer limits the longer side only. This does its resize for it, with its filter, to equal size."""

    def __init__(self, files: list[str]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import cv2

        image = peers.decode_rgb(Path(self.files[index]).read_bytes(), SHORT_SIDE, fast=False)
        scale = SHORT_SIDE / min(image.shape[:2])
        return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) if scale < 1 else image, 0


def against_ffcv(data: Path, entries: int, rounds: int, scratch: Path) -> tuple[Figures, dict[str, float]]:
    import cv2
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    cv2.setNumThreads(0)
    source = open_source(data)
    files = [str(data.absolute() / source.name(entry % len(source))) for entry in range(entries)]
    paths = {OURS: scratch / "ours.pack", f"{OURS}, .beton": scratch / "ours.beton", "ffcv": scratch / "ffcv.beton"}

    def ours(path: Path, kind: Any) -> None:
        path.unlink(missing_ok=True)
        pack(Files(data, data, files, [None] * entries), path, Conversion(SHORT_SIDE, quality=QUALITY, format=kind))

    def theirs() -> None:
        fields = {"image": RGBImageField("jpg", jpeg_quality=QUALITY), "label": IntField()}
        with contextlib.redirect_stdout(sys.stderr):
            DatasetWriter(str(paths["ffcv"]), fields, num_workers=CORES).from_indexed_dataset(ForFfcv(files))

    calls = {
        OURS: lambda: ours(paths[OURS], "viewmill"),
        f"{OURS}, .beton": lambda: ours(paths[f"{OURS}, .beton"], "beton"),
        "ffcv": theirs,
    }
    figures = harness.compare(calls, rounds, entries)
    return figures, {name: open_source(path).sizes().mean() for name, path in paths.items()}


class Copies(Source):
    """One small JPEG under many names."""

    def __init__(self, count: int) -> None:
        self.path = Path()
        self.classes = []
        self.labels = np.full(count, -1, np.int32)
        file = io.BytesIO()
        Image.radial_gradient("L").convert("RGB").resize((16, 16)).save(file, "JPEG", optimize=True)
        self._data = file.getvalue()

    def name(self, image: int) -> str:
        return f"class{image % 1000:04d}/image{image:08d}.jpg"

    def read(self, image: int) -> bytes:
        return self._data

    def sizes(self) -> Any:
        return np.full(len(self), len(self._data))


def large_pack(count: int, steps: int, scratch: Path) -> dict[str, Any]:
    """Memory is the growth of the process's private pages, after the first steps of each of five epochs."""
    path = scratch / "large.pack"
    write_records(Copies(count), path, PackLayout(), Record, "", Workers(1))

    def private() -> float:
        harness.extra_memory(lambda: None)  # hands freed pages back
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6

    before = private()
    started = time.perf_counter()
    source = open_source(path)
    opening = time.perf_counter() - started
    order = Order(count, 256, seed=0)
    memory = []
    feed = ImageFeed(source, [View(size=32, count=2)], IMAGENET, torch.device("cpu"))
    for epoch in range(5):
        for _ in islice(feed.batches(order, range(epoch * order.steps_per_epoch, sys.maxsize)), steps):
            pass
        memory.append(round(private() - before, 1))
    return {"images": count, "open_seconds": opening, "loader": feed.choice, "loader_mb_by_epoch": memory}


def huge_tiff(side: int, scratch: Path) -> dict[str, Any]:
    """The whole `viewmill pack` command. The file repeats two encoded tiles: tissue on its left half, and glass."""
    coarse = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    tissue = imagecodecs.jpeg8_encode(np.asarray(Image.fromarray(coarse).resize((TIFF_TILE, TIFF_TILE))))
    glass = imagecodecs.jpeg8_encode(np.full((TIFF_TILE, TIFF_TILE, 3), 240, np.uint8))
    across = -(-side // TIFF_TILE)
    tiles = (tissue if column < across // 2 else glass for _, column in np.ndindex(across, across))
    slide = scratch / "slide.tif"
    tifffile.imwrite(slide, tiles, shape=(side, side, 3), dtype=np.uint8, tile=(TIFF_TILE,) * 2, compression="jpeg")

    out = scratch / "slide.pack"
    command = "from viewmill.engine.cli import main; main(); print(open('/proc/self/status').read())"
    words = ["pack", str(slide), str(out), "--tile", "512", "--jpeg"]
    started = time.perf_counter()
    status = subprocess.check_output([sys.executable, "-c", command, *words], text=True)
    seconds = time.perf_counter() - started
    peak = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6
    return {"side": side, "tiles": len(open_source(out)), "seconds": seconds, "peak_mb": peak}


def main() -> None:
    options = harness.parser(__doc__, CASES, "photos").parse_args()
    cases = options.cases or CASES
    results = {}
    more = {}
    with tempfile.TemporaryDirectory() as scratch:
        if "tiles" in cases:
            more["huge_tiff"] = huge_tiff(10_000 if options.quick else 30_000, Path(scratch))
        if "large" in cases:
            more["large_pack"] = large_pack(
                300_000 if options.quick else 2_000_000, 50 if options.quick else 300, Path(scratch)
            )
        if "writing" in cases and harness.installed("ffcv"):
            data = options.data or harness.shared_images("photos")
            results["writing"], more["mean_record_bytes"] = against_ffcv(
                data, 1000 if options.quick else 5000, 3, Path(scratch)
            )
    harness.report(results, options.json, **more)


if __name__ == "__main__":
    main()
