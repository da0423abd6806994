"""`api.Loader`: the trainer's image pipeline, as a stand-in for a `DataLoader` in the user's own loop."""

import copy
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from ..common import collectives
from ..common.devices import default_device, to_device, with_index
from ..common.errors import UserError
from ..common.progress import say
from ..common.settings import Settings
from ..pipelines.batch import Batch
from ..pipelines.epochs import Epochs, RankShare, evaluation_batches
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.sources import Source, open_dataset
from ..pipelines.images.sources.labels import labels_among
from .config import Paths
from .explain import validated
from .interface import Data
from .own_loop import Views, draws_from_torch, making_views, pipeline_settings
from .tasks.image_settings import measured_preprocessing, open_feed


class ImageBatch(NamedTuple):
    """This rank's part of a step. The first three are on the device, and the others on the host."""

    views: list[Tensor]  # each (images, channels, height, width), normalised
    labels: Tensor  # (images,): positions in the loader's `classes`, or -1
    ids: Tensor  # (images,): positions in the loader's `names`
    boxes: Tensor  # (views, images, 4): left, top, width and height, as shares of the picture
    flips: Tensor  # (views, images), boolean: from left to right
    vertical_flips: Tensor  # (views, images), boolean
    turns: Tensor  # (views, images): quarter turns anticlockwise, after the flips


class Arguments(Settings):
    data: Paths
    """Where the images are."""
    batch_size: PositiveInt
    """Images in a batch, on each rank."""
    seed: NonNegativeInt
    """Decides the order of the images and every augmentation."""
    evaluation: bool
    """Give every image once, in order and unaugmented."""
    drop_last: bool
    """In training, leave out the images that do not fill a last batch."""
    rank: NonNegativeInt | None
    """This process's place among those that share the data."""
    world_size: PositiveInt | None
    """The number of those processes."""


class Position(Settings):
    epoch: NonNegativeInt
    """The epoch of the next batch."""
    seen: NonNegativeInt
    """The images that all ranks together have taken in that epoch."""
    seed: NonNegativeInt
    """The loader's seed."""
    data: NonNegativeInt
    """A checksum of the images' names and labels."""


class Loader:
    """Batches of augmented views, on the device. Each pass over it is a new epoch.

    `recipe` or `views` says which views to make, and `settings` are a recipe's other keys for images, such as
    `normalise`, `channels` or `loading`. `batch_size` counts the images of one rank, as a `DataLoader`'s does.
    The ranks and the device are looked up at first use, so the loader can be made before the process group is.
    """

    def __init__(
        self,
        data: Data,
        recipe: str | Path | None = None,
        *,
        views: Views | None = None,
        batch_size: int,
        seed: int = 0,
        evaluation: bool = False,
        drop_last: bool = True,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        ranks = {"rank": rank, "world_size": world_size}
        order = {"batch_size": batch_size, "seed": seed, "evaluation": evaluation, "drop_last": drop_last}
        self._arguments = validated(Arguments, {"data": data, **order, **ranks})
        if (rank, world_size) != (None, None) and rank not in range(world_size or 0):
            raise UserError("Give `rank` and `world_size` together, with the rank below the world size.")
        self._pipeline = pipeline_settings(recipe, views, settings)
        self._device = device
        self._dtype = dtype
        self._takes_held_out = False
        self._epoch = 0
        self._seen = 0
        self._is_restored = False
        self._upcoming: dict[
            tuple[RankShare, int], Iterator[Batch]
        ] = {}  # by its first step, the prefetched next epoch

        self.preprocessing = measured_preprocessing(self._pipeline, self._source)
        self.classes = self._source.classes

    def validation(self, data: Data | None = None, batch_size: int | None = None) -> Self:
        """An evaluation loader for other `data`, or by default for this data's val or test split.

        It normalises as this loader does, and its labels are positions in this loader's `classes`.
        """
        twin = copy.copy(self)
        changed = {
            "evaluation": True,
            "data": data or self._arguments.data,
            "batch_size": batch_size or self.batch_size,
        }
        twin._arguments = validated(Arguments, dict(self._arguments) | changed)
        twin._takes_held_out = data is None
        own_classes = twin._source.classes
        twin.classes = self.classes or own_classes
        return twin

    @property
    def batch_size(self) -> int:
        return self._arguments.batch_size

    @cached_property
    def names(self) -> list[str]:
        """Each image's name, by id."""
        return self._source.names()

    def __len__(self) -> int:
        if self._arguments.evaluation:
            return len(evaluation_batches(len(self._source), self._share()))
        return self._epochs().steps_per_epoch

    def __iter__(self) -> Iterator[ImageBatch]:
        return self._evaluation_epoch() if self._arguments.evaluation else self._training_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Restored in the middle of that epoch, the loader still goes on from there."""
        if epoch < 0:
            raise UserError(f"The epoch cannot be {epoch}. The first is 0.")
        if not (self._is_restored and epoch == self._epoch):
            self._epoch = int(epoch)
            self._seen = 0

    def state_dict(self) -> dict[str, int]:
        """The place after the latest batch that was handed out. It is the same on every rank."""
        return dict(Position(epoch=self._epoch, seen=self._seen, seed=self._arguments.seed, data=self._checksum))

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass gives the rest of the saved epoch."""
        position = validated(Position, state, "state.")
        if position.data != self._checksum:
            raise UserError(f"The state is of other data: the names or labels in {self._source.path} have changed.")
        if position.seed != self._arguments.seed:
            raise UserError(f"The state is of a loader with seed={position.seed}, not {self._arguments.seed}.")
        self._epoch = position.epoch
        self._seen = position.seen
        self._is_restored = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a spawned process, opens its own files and threads."""
        opened = {name for name, member in vars(Loader).items() if isinstance(member, cached_property)}
        return {name: value for name, value in vars(self).items() if name not in opened} | {"_upcoming": {}}

    @cached_property
    def _source(self) -> Source:
        dataset = open_dataset(self._arguments.data)
        if self._takes_held_out:
            if dataset.val is None:
                raise UserError(f"{dataset.train.path} has no labelled val or test split. Give `validation` a path.")
            return dataset.val
        if (dataset.val or dataset.unused or dataset.left_out) and self._share().rank == 0:
            say(dataset.account())
        dataset.train.require_random_access()
        return dataset.train

    @cached_property
    def _checksum(self) -> int:
        return zlib.crc32(self._source.names_and_labels())

    @cached_property
    def _feed(self) -> ImageFeed:
        device = with_index(torch.device(self._device or default_device()))
        if self._arguments.evaluation:
            threads = self._pipeline.loading.threads
            return ImageFeed.for_evaluation(self._source, self.preprocessing, device, threads, self._dtype)
        return open_feed(self._pipeline, self._source, self.preprocessing, device, self._dtype, scratch=None)

    @cached_property
    def _labels(self) -> Tensor:
        labels = labels_among(self._source.labels, self._source.classes, self.classes)
        return to_device(labels, self._feed.device).long()

    def _share(self) -> RankShare:
        if self._arguments.world_size:
            return RankShare(self.batch_size, self._arguments.rank or 0, self._arguments.world_size)
        return RankShare(self.batch_size, collectives.rank(), collectives.ranks())

    def _epochs(self) -> Epochs:
        return Epochs(len(self._source), self._share(), self._arguments.seed, self._arguments.drop_last)

    def _training_epoch(self) -> Iterator[ImageBatch]:
        if self._seen and not self._is_restored:  # the last pass was broken off
            self.set_epoch(self._epoch + 1)
        epochs = self._epochs()
        first = self._epoch * epochs.steps_per_epoch
        steps = range(first + epochs.steps_taken(self._seen), first + epochs.steps_per_epoch)
        self._is_restored = False
        batches = self._upcoming.get((self._share(), steps.start)) or self._endless_batches(epochs, steps.start)
        self._upcoming = {}
        uses_kornia = draws_from_torch(self._pipeline)
        for step in steps:
            with making_views(self._feed.device, restore_generators=uses_kornia):
                batch = self._labelled(next(batches))
            self._epoch, taken = divmod(step + 1, epochs.steps_per_epoch)
            self._seen = taken * epochs.batch_size
            if step == steps[-1]:  # not after the loop, as a caller who knows the length may never ask again
                self._upcoming = {(self._share(), steps.stop): batches}
            yield batch

    def _endless_batches(self, epochs: Epochs, first: int) -> Iterator[Batch]:
        feed = self._feed
        plans = (feed.plan(epochs.order_for(step), step) for step in count(first))
        return feed.batches_of(plans, epochs.begin if draws_from_torch(self._pipeline) else lambda _: 0)

    def _evaluation_epoch(self) -> Iterator[ImageBatch]:
        planned = evaluation_batches(len(self._source), self._share())
        batches = self._feed.centres_of(planned)
        for _ in planned:
            with making_views(self._feed.device, restore_generators=False):
                is_readable, batch = next(batches)
            if is_readable.all():
                yield self._labelled(batch)
            elif is_readable.any():
                yield _selected(self._labelled(batch), torch.from_numpy(is_readable))

    def _labelled(self, batch: Batch) -> ImageBatch:
        geometry = cast("list[Tensor]", [batch.boxes, batch.flips, batch.vertical_flips, batch.turns])
        return ImageBatch(batch.views, self._labels.index_select(0, batch.ids), batch.ids, *geometry)


def _selected(batch: ImageBatch, kept: Tensor) -> ImageBatch:
    views, labels, ids, *geometry = batch
    return ImageBatch([view[kept] for view in views], labels[kept], ids[kept], *(each[:, kept] for each in geometry))
