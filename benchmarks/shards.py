"""Images a second from WebDataset shards to two views: ours, and the webdataset library with Albumentations.

S3 is moto on loopback, whose own work takes from the same cores. Every epoch decodes afresh. A first epoch from S3
starts with an empty cache, and its time includes listing the shards.
"""

import io
import os
import sys
import tarfile
import tempfile
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import harness
import peers
from harness import CORES, OURS, Tick
from pipeline import CHAIN
from viewmill.models.encoders.images import IMAGENET
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.loaders import Loading
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from s3_stand_in import s3_stand_in

PEER = "webdataset"
LOCAL = "local shards"
LATER = "S3, later epochs"
FIRST = "S3, first epoch"
BATCH_SIZE = 32
IMAGES_PER_SHARD = 128
SHUFFLE_BUFFER = 256


def write_shards(data: Path, folder: Path, shards: int) -> list[Path]:
    source = open_source(data)
    paths = [folder / f"{shard:03}.tar" for shard in range(shards)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for sample in range(shard * IMAGES_PER_SHARD, (shard + 1) * IMAGES_PER_SHARD):
                for suffix, content in ("cls", b"%d" % (sample % 10)), ("jpg", source.read(sample % len(source))):
                    header = tarfile.TarInfo(f"{sample:07}.{suffix}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
    return paths


def our_batches(shards: list[str], endless: bool) -> Iterator[Any]:
    source = open_source(shards)
    views = [View(size=size, area=area, **CHAIN) for size, area in peers.TWO_VIEWS]
    feed = ImageFeed(source, views, IMAGENET, harness.device(), loading=Loading(resident=False))
    order = Order(len(source), BATCH_SIZE, seed=0)
    return feed.batches(order, count() if endless else range(order.steps_per_epoch))


def their_batches(shards: list[str], endless: bool) -> Iterator[Any]:
    import fsspec
    import webdataset

    webdataset.gopen_schemes["s3"] = lambda url, *_, **__: fsspec.filesystem("s3").open(url)
    augment = peers.albumentations_views(peers.TWO_VIEWS)

    def views(sample: dict[str, bytes]) -> list[torch.Tensor]:
        return augment(peers.decode_for(peers.TWO_VIEWS, sample["jpg"]))

    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(SHUFFLE_BUFFER).map(views)
    device = harness.device()
    samples = samples.repeat() if endless else samples
    loader = DataLoader(samples, BATCH_SIZE, num_workers=CORES, pin_memory=device.type == "cuda")
    return ([view.to(device, non_blocking=True) for view in batch] for batch in loader)


CONTENDERS = {OURS: our_batches, PEER: their_batches}


def racer(name: str, shards: list[str], tick: Tick) -> None:
    peers.drain(CONTENDERS[name](shards, endless=True), peers.Job([], peers.TWO_VIEWS, BATCH_SIZE), tick)


def first_epoch(name: str, shards: list[str], scratch: str) -> None:
    os.environ["VIEWMILL_CACHE"] = tempfile.mkdtemp(dir=scratch)
    deque(CONTENDERS[name](shards, endless=False), maxlen=0)


def main() -> None:
    options = harness.parser(__doc__, [LOCAL, LATER, FIRST], "photos").parse_args()
    cases = options.cases or [LOCAL, LATER, FIRST]
    shards = CORES * (2 if options.quick else 4)
    rounds = 1 if options.quick else 3
    results = {}
    with tempfile.TemporaryDirectory() as scratch, s3_stand_in() as s3:
        os.environ["VIEWMILL_CACHE"] = f"{scratch}/cache"
        paths = write_shards(options.data or harness.shared_images("photos"), Path(scratch), shards)
        urls = [s3.upload(path, path.name) for path in paths]
        for case, where in (LOCAL, list(map(str, paths))), (LATER, urls):
            if case in cases:
                racers = {name: partial(racer, name, where) for name in CONTENDERS}
                results[case] = harness.race(racers, rounds, 2, ["albumentations", PEER], warmup=2 * CORES)
        if FIRST in cases:
            calls = {name: partial(first_epoch, name, urls, scratch) for name in CONTENDERS}
            results[FIRST] = harness.compare(calls, 1, shards * IMAGES_PER_SHARD)
    harness.report(results, options.json)


if __name__ == "__main__":
    main()
