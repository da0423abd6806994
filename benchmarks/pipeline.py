"""Images a second from JPEG files to normalised views: ours and the peers, on the same files and cores."""

import tempfile
from collections import deque
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import harness
import peers
from harness import CORES, EPOCH_ENTRIES, OURS, Figures, Tick
from peers import MULTI_CROP, TWO_VIEWS, Job
from viewmill.common.workers import Workers
from viewmill.engine.process import tune_process
from viewmill.models.encoders.images import IMAGENET
from viewmill.pipelines.images.augment import Augment
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.loaders import Loading
from viewmill.pipelines.images.packing import Conversion, pack
from viewmill.pipelines.images.plan import plan_step
from viewmill.pipelines.images.sources import Source, open_source
from viewmill.pipelines.images.sources.folder import Files
from viewmill.pipelines.images.views import Blur, Jitter, View, by_resolution
from viewmill.pipelines.order import Order, Sweep

tune_process()  # as the command line does; the peers gain from it too
CAMERA_SIZE = (4000, 3000)
CAMERA_PICTURES = 12
CHAIN = {
    "jitter": Jitter(p=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2),
    "grey": 0.2,
    "blur": Blur(p=0.5),
}
# Case → its files and its crops.
LATER_EPOCHS = "later epochs, 2x224"  # in every other case, each sample is decoded
RACES = {
    "originals, 2x224": ("originals", TWO_VIEWS),
    "originals, 2x224 + 6x96": ("originals", MULTI_CROP),
    LATER_EPOCHS: ("originals", TWO_VIEWS),
    "256 px pack, 2x224": ("small", TWO_VIEWS),
    "256 px pack, 2x224 + 6x96": ("small", MULTI_CROP),
    "12 megapixels, 2x224": ("camera", TWO_VIEWS),
    "PNG, 2x224": ("png", TWO_VIEWS),
    "WebP, 2x224": ("webp", TWO_VIEWS),
    "thumbnails, 2x57": ("thumbnails", [(57, (0.2, 1.0))] * 2),
}
COLOUR = "colour chain"
ONE_PROCESS = "albumentations, one process"  # to be compared per CPU-second
LOADERS = ("dali", "ffcv")  # peers on which we have a loader too
PEER_MODULES = {
    "lightly": "lightly",
    "albumentations": "albumentations",
    "torchvision": "torchvision",
    "kornia": "kornia",
    "dali": "nvidia.dali",
    "ffcv": "ffcv",
}


class RepeatedOrder(Order):
    """An epoch of `entries`, in which each image comes several times and is decoded afresh each time."""

    def __init__(self, images: int, entries: int, batch_size: int) -> None:
        super().__init__(entries, batch_size, seed=0)
        self.images = images

    def ids(self, step: int) -> Any:
        return super().ids(step) % self.images


def ours(job: Job, loader: Any, loading: Loading, tick: Tick) -> None:
    path = job.beton if loader == "ffcv" else job.pack
    files = sorted(set(job.files)) if loading.cache_gib else job.files
    source = open_source(path) if path else Files(Path(), Path(), files, [None] * len(files))
    views = [View(size=size, area=area, **CHAIN) for size, area in job.crops]
    feed = ImageFeed(source, views, IMAGENET, harness.device(), loader=loader, loading=loading)
    order = RepeatedOrder(len(source), len(job.files), job.batch_size)
    if loading.cache_gib:  # the first epoch is not timed
        deque(feed.sweep(Sweep(Order(len(source), min(job.batch_size, len(source)), 0), 0), augmented=True), maxlen=0)
    peers.drain(feed.batches(order, count()), job, tick)


def later_epoch_racers(job: Job) -> dict[str, Any]:
    """Albumentations is the fastest peer on the originals."""
    return {
        OURS: partial(ours, job, "auto", Loading(resident=False, cache_gib=4)),
        "albumentations": partial(peers.albumentations, job),
        "albumentations, decoded arrays": partial(peers.albumentations, job, decoded=True),
        f"{ONE_PROCESS}, decoded": partial(peers.albumentations_in_one_process, job, decoded=True),
    }


def racers(job: Job, chosen: list[str], scaling: bool) -> dict[str, Any]:
    streamed = Loading(resident=False, cache_gib=0)
    found = {OURS: partial(ours, job, "auto", streamed)}
    if scaling:
        found[f"{OURS}, 1 thread"] = partial(ours, job, "auto", Loading(resident=False, cache_gib=0, threads=1))
    if torch.cuda.is_available() and harness.installed("nvidia.nvimgcodec"):
        found[f"{OURS}, nvimagecodec"] = partial(ours, job, "auto", Loading(decoder="nvimagecodec"))
    for name, module in PEER_MODULES.items():
        if harness.installed(module) and name in chosen:
            found[name] = partial(getattr(peers, name), job)
            if name == "albumentations":
                found[ONE_PROCESS] = partial(peers.albumentations_in_one_process, job)
            if name in LOADERS:
                found[f"{OURS}, {name} loader"] = partial(ours, job, name, streamed)
    return found


def camera_pictures(source: Source, folder: Path) -> None:
    """Mosaics of the photos, each enlarged to 1000×750: about 2.5 MB at quality 92, as phones write."""
    width, height = CAMERA_SIZE
    tile = count()
    for number in range(CAMERA_PICTURES):
        mosaic = Image.new("RGB", CAMERA_SIZE)
        for left, top in np.ndindex(4, 4):
            photo = peers.open_rgb(str(source.path / source.name(next(tile) % len(source))))
            mosaic.paste(
                photo.resize((width // 4, height // 4), Image.Resampling.BICUBIC),
                (left * width // 4, top * height // 4),
            )
        mosaic.save(folder / f"{number}.jpg", quality=92)


def prepare(kind: str, data: Path, scratch: Path) -> dict[str, Any]:
    """The files of a kind as each contender reads them. A pack and the loose files hold the same bytes."""
    source = open_source(data)
    folder = scratch / kind
    packed = None
    folder.mkdir()
    if kind == "small":
        packed = scratch / "small.pack"
        pack(source, packed, Conversion(short_side=256))
        small = open_source(packed)
        for image in range(len(small)):
            (folder / f"{image:08d}.jpg").write_bytes(small.read(image))
    elif kind == "camera":
        camera_pictures(source, folder)
    elif kind != "originals":
        for image in range(len(source)):
            picture = peers.open_rgb(str(source.path / source.name(image)))
            picture.thumbnail((80, 80) if kind == "thumbnails" else picture.size)
            picture.save(folder / f"{image}.{'jpg' if kind == 'thumbnails' else kind}")
    source = source if kind == "originals" else open_source(folder)
    beton = scratch / f"{kind}.beton"
    pack(source, beton, Conversion(format="beton"))
    files = [str(source.path.absolute() / source.name(image)) for image in range(len(source))]
    return {"files": files * -(-EPOCH_ENTRIES // len(files)), "beton": beton, "pack": packed}


def colour_chain(data: Path, rounds: int) -> tuple[Figures, float]:
    """From crops to a batch of views, on one core each or on the GPU; and our largest difference from Kornia."""
    device = harness.device()
    source = open_source(data)
    view = View(size=224, **CHAIN)
    batch = 512 if device.type == "cuda" else 64
    feed = ImageFeed(source, [view], IMAGENET, device, loading=Loading(resident=False))
    (crops,) = feed.loader.crops([plan_step(RepeatedOrder(len(source), EPOCH_ENTRIES, batch), [view], 0)])
    (resolution,) = by_resolution([view])

    def colouring(backend: Any) -> Any:
        augment = Augment(resolution, IMAGENET.format, IMAGENET.statistics, device, backend=backend, workers=Workers(1))
        return partial(augment, crops.pixels[0], crops.plan.colours)

    fused = colouring("fused")
    portable = colouring("kornia")
    planar = crops.pixels[0][0].permute(0, 3, 1, 2).contiguous()
    chain = peers.kornia_chain()
    calls = {OURS: fused, "kornia": lambda: chain(planar / 255)}
    threads = torch.get_num_threads()
    if harness.installed("albumentations"):
        import albumentations

        compose = albumentations.Compose(peers.albumentations_chain())
        images = crops.pixels[0][0].cpu().numpy()
        out = np.empty(images.shape, np.float32)
        calls["albumentations"] = lambda: [
            np.copyto(place, compose(image=image)["image"]) for place, image in zip(out, images, strict=True)
        ]
    torch.set_num_threads(1)
    figures = harness.compare(calls, rounds)
    torch.set_num_threads(threads)
    return figures, (fused() - portable()).abs().max().item() * max(peers.STD)


def main() -> None:
    parser = harness.parser(__doc__, [*RACES, COLOUR], "photos")
    parser.add_argument(
        "--peers", nargs="+", choices=list(PEER_MODULES), help="default: all; stock FFCV takes minutes to compile"
    )
    options = parser.parse_args()
    chosen = options.peers or [name for name in PEER_MODULES if not (options.quick and name in LOADERS)]
    data = options.data or harness.shared_images("photos")
    cases = options.cases or (["originals, 2x224", COLOUR] if options.quick else [*RACES, COLOUR])
    rounds = 3 if options.quick else 5
    seconds = 1.0 if options.quick else 1.5
    results = {}
    more = {}
    prepared = {}
    with tempfile.TemporaryDirectory() as scratch:
        for case in (case for case in cases if case in RACES):
            kind, crops = RACES[case]
            prepared[kind] = prepared.get(kind) or prepare(kind, data, Path(scratch))
            job = Job(crops=crops, batch_size=(8 if kind == "camera" else 64) * max(CORES // 4, 1), **prepared[kind])
            preload = ["viewmill.models.encoders.images", *(name for name in chosen if name not in LOADERS)]
            if case == LATER_EPOCHS:
                contenders = later_epoch_racers(job)
            else:
                contenders = racers(job, chosen, scaling=case == next(iter(RACES)))
            results[case] = harness.race(contenders, rounds, seconds, preload)
    if COLOUR in cases:
        results[COLOUR], more["largest_difference_from_kornia"] = colour_chain(data, rounds + 4)
    harness.report(results, options.json, **more)


if __name__ == "__main__":
    main()
