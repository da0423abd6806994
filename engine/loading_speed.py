"""What `viewmill bench` measures: images a second from the user's files to views on the device, without a model."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..common.devices import device_name
from ..common.errors import UserError
from ..common.progress import say
from ..pipelines.images.decode import open_picture
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.loaders.choices import CHOICES, not_usable
from ..pipelines.images.packing import Conversion, pack
from ..pipelines.images.pixels import RGB, BadImage
from ..pipelines.images.sources import Source, open_source
from ..pipelines.images.sources.base import Subset
from ..pipelines.images.usual_loading import Samples, TorchvisionViews, endless_batches
from ..pipelines.order import Order
from ..pipelines.randomness import sample_ids
from .tasks.image_settings import USUAL_CENTRE_SHARE, ImageConfig, open_feed, preprocessing_for

BATCH_SIZE = 64
FEWEST_SAMPLED = 4
MOST_SAMPLED = 512
SAMPLE_BYTES = 2**29  # decoded
WARMUP_BATCHES = 4  # that compile the kernels, and use up what was prefetched meanwhile
CACHE_FILLING_EPOCHS = 3  # a large JPEG is kept at several scales
FEWEST_BATCHES = 4  # that are timed, however long they take
SMALLEST_PACKED_SIDE = 256  # below it, small crops would lose too much
LONG_EPOCH = 100_000  # entries, so that a DataLoader's workers never drain
Rate = float | str  # images a second, or why there is no figure


class LoadingSpeed:
    """The stages are timed on the whole set, so that reading meets the real disk. The loaders share one sample."""

    def __init__(self, config: ImageConfig, source: Source, device: torch.device, seconds: float) -> None:
        self._config = config
        self._source = source
        self._device = device
        self._seconds = seconds
        self._preprocessing = preprocessing_for(config, source)
        self._streamed = self._feed(source, "native")
        self._sample = self._sound_sample()
        self._batch_size = min(BATCH_SIZE, len(self._sample))

    def _sound_sample(self) -> Source:
        loader = self._streamed.loader
        affordable = SAMPLE_BYTES // max(loader.footprint.mean, 1)
        ids = sample_ids(len(self._source), min(max(affordable, FEWEST_SAMPLED), MOST_SAMPLED))
        results = self._source.map(self._check, ids, loader.workers)
        sound = [image for image, result in results if not isinstance(result, BadImage)]
        if not sound:
            raise UserError(f"None of {len(ids)} files tried in {self._source.path} can be read. See `viewmill scan`.")
        return Subset(self._source, np.array(sound))

    def _check(self, data: bytes) -> None:
        open_picture(data).decode(self._preprocessing.format, reduction=8)

    def report(self) -> dict[str, Any]:
        stages = self._stages()
        with tempfile.TemporaryDirectory() as scratch:
            loaders = {name: _attempt(name, partial(self._loader_rate, name, Path(scratch))) for name in CHOICES}
            loaders["torchvision"] = _attempt("torchvision", self._torchvision_rate)
            packing = self._packing(Path(scratch), loaders["native"])
        return {
            "images": len(self._source),
            "views": ["{} of {}×{}".format(view.count, *view.shape) for view in self._config.views.values()],
            "device": device_name(self._device),
            "threads": self._streamed.loader.workers.threads,
            "default loader": self._default_choice(),
            "images a second by stage": stages,
            "slowest stage": min(stages, key=lambda stage: stages[stage]),
            "images a second by loader": loaders,
            "packing": packing,
        }

    def _default_choice(self) -> str:
        config = self._config.model_copy(update={"loader": "auto"})
        return open_feed(config, self._source, self._preprocessing, self._device, torch.float32, None).choice

    def _feed(self, source: Source, choice: str, scratch: Path | None = None) -> ImageFeed:
        loader, settings = CHOICES[choice]
        loading = self._config.loading.model_copy(update=settings)
        config = self._config.model_copy(update={"loader": loader, "loading": loading})
        return open_feed(config, source, self._preprocessing, self._device, torch.float32, scratch)

    def _batches(self, feed: ImageFeed) -> Iterator[object]:
        return feed.batches(Order(len(feed.source), self._batch_size, self._config.seed), count())

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _rate(self, batches: Iterator[object], warmup: int = WARMUP_BATCHES, at_once: int = 1) -> float:
        """Batches are counted `at_once`, as a DataLoader's workers all deliver at about the same time."""
        _drain(batches, warmup)
        started = self._now()
        done = 0
        while done < FEWEST_BATCHES or time.perf_counter() - started < self._seconds:
            _drain(batches, at_once)
            done += at_once
        return done * self._batch_size / (self._now() - started)

    def _stages(self) -> dict[str, int]:
        """The rate of each stage if it had all the threads to itself. On a GPU, `augment` is only its launching."""
        say("Timing the stages.")
        feed = self._streamed
        batches = self._batches(feed)
        _drain(batches, WARMUP_BATCHES)
        before = feed.reader.seconds.totals()
        started = time.perf_counter()
        rate = self._rate(batches, warmup=0)
        elapsed = time.perf_counter() - started
        busy = {stage: (total - before[stage]) / elapsed for stage, total in feed.reader.seconds.totals().items()}
        # The workers' times are summed over the threads. Augmenting is timed once, by the caller.
        threads = dict.fromkeys(("read", "decode", "crop"), feed.loader.workers.threads) | {"augment": 1}
        return {stage: round(rate * each / busy[stage]) for stage, each in threads.items()}

    def _loader_rate(self, choice: str, scratch: Path) -> float:
        """For those that decode once, this is the rate of later epochs."""
        epochs = {"cached": CACHE_FILLING_EPOCHS, "resident": 1}.get(choice, 0)
        warmup = WARMUP_BATCHES + epochs * len(self._sample) // self._batch_size
        return self._rate(self._batches(self._feed(self._sample, choice, scratch)), warmup)

    def _torchvision_rate(self) -> Rate:
        if self._preprocessing.format != RGB:
            return f"not timed: it would turn {self._preprocessing.format} into {RGB}"
        workers = self._streamed.loader.workers.threads
        load = TorchvisionViews(list(self._config.views.values()), self._preprocessing.statistics)
        files = [self._sample.read(image) for image in range(len(self._sample))]
        samples = Samples(files * math.ceil(LONG_EPOCH / len(files)), load)
        batches = endless_batches(samples, self._batch_size, workers, self._device)
        return self._rate(batches, workers, at_once=workers)

    def _packing(self, scratch: Path, unpacked: Rate) -> dict[str, Any]:
        say("Timing a pack.")
        largest_view = max(max(view.shape) for view in self._config.views.values())
        side = max(math.ceil(largest_view / USUAL_CENTRE_SHARE), SMALLEST_PACKED_SIDE)
        path = scratch / "sample.pack"
        pack(self._sample, path, Conversion(short_side=side), self._config.loading.threads)
        rate = self._rate(self._batches(self._feed(open_source(path), "native")))
        found: dict[str, Any] = {"option": f"--short-side {side}", "images a second": round(rate)}
        if not isinstance(unpacked, str):
            found["times the native loader"] = round(rate / max(unpacked, 1), 2)
        return found | {"megabytes": round(path.stat().st_size * len(self._source) / len(self._sample) / 1e6, 1)}


def _drain(batches: Iterator[object], number: int) -> None:
    for _ in islice(batches, number):
        pass


def _attempt(name: str, measure: Callable[[], Rate]) -> Rate:
    say(f"Timing {name}.")
    try:
        rate = measure()
    except Exception as error:  # whatever stops an optional library is the finding
        return not_usable(error)
    return rate if isinstance(rate, str) else round(rate)
