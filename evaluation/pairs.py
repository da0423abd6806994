"""The two sides of a score: the bank that a protocol learns from, and the validation images, which it has not seen."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..common.collectives import rank
from ..common.errors import UserError
from ..common.progress import say
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.pixels import PixelFormat
from ..pipelines.images.sources import UNLABELLED, Source
from ..pipelines.images.sources.labels import labels_among
from ..pipelines.randomness import held_out_mask, sample_ids
from .copies import Thumbnails, has_copy, thumbnails
from .features import HELD_OUT_SHARE, Ids, Labelled, at_size, map_views, scoring_function

THUMBNAIL_VIEW_SIDE = 64
THUMBNAIL_BATCH = 256


class NoScore(UserError):
    """The data is sound, but no meaningful score can be had from it."""


@dataclass(frozen=True)
class Sides:
    """The ids on each side, which are readable and share no picture, and the counts of what was left out."""

    bank: Ids
    val: Ids
    shared_images: int
    bad_files: int

    def counts(self) -> dict[str, int]:
        return {"bank_images": len(self.bank), "shared_images": self.shared_images, "bad_files": self.bad_files}


def read_thumbnails(encoder: ImageEncoder, source: Source, ids: Ids, device: torch.device) -> Thumbnails:
    """Without running the network."""
    viewer = at_size(encoder, min(encoder.preprocessing.size, THUMBNAIL_VIEW_SIDE))
    readable, (pixels,) = map_views(viewer, source, ids, device, [thumbnails], THUMBNAIL_BATCH)
    return Thumbnails(source, readable.cpu().numpy(), pixels)


def separate(bank: Thumbnails, val: Thumbnails, given: int, pixel_format: PixelFormat) -> Sides:
    """Leave the copies of validation images out of the bank. `given` counts both sides' files, bad ones too."""
    bad_files = given - len(bank.ids) - len(val.ids)
    shared = has_copy(bank, val, pixel_format)
    shared_images = int(shared.sum())
    remedy = "They are left out of the images that the score is learnt from."
    if shared_images > (1 - HELD_OUT_SHARE) * len(bank.ids):  # too few would be left
        val = val.rows(held_out_mask(len(val.ids), HELD_OUT_SHARE))
        shared = has_copy(bank, val, pixel_format)
        remedy = f"So a fifth of those are scored, and the {shared.sum():,} copies of that fifth are left out."
    if shared_images and rank() == 0:
        say(f"{shared_images:,} of {len(bank.ids):,} training images are also among the validation images. {remedy}")
    if shared.all() or not len(val.ids):
        raise NoScore("There is no score: without bad files and copies, one of the two sides has no image left.")
    return Sides(bank.ids[~shared], val.ids, shared_images, bad_files)


def labelled_ids(source: Source) -> Ids:
    if not source.classes:
        raise UserError(
            f"{source.path} has no labels, which this needs. Put its images in a folder for each class. "
            "`viewmill eval label-free` scores without labels."
        )
    ids = np.flatnonzero(source.labels != UNLABELLED)
    require_classes(source, ids)
    return ids


def require_classes(source: Source, ids: Ids) -> None:
    if len(np.unique(source.labels[ids])) < 2:
        raise NoScore(
            f"There is no score: the usable images of {source.path} are all of one class, and scoring needs two."
        )


def embed_labelled(
    encoder: ImageEncoder,
    source: Source,
    ids: Ids,
    labels: NDArray[np.int32],
    device: torch.device,
    block: int | None = None,
    batch_size: int | None = None,
) -> Labelled:
    """`labels` has an entry for each image of `source`."""
    functions = [scoring_function(encoder, device, block)]
    readable, (features,) = map_views(encoder, source, ids, device, functions, batch_size)
    return Labelled(features, _labels_of(readable, labels))


def _labels_of(ids: Tensor, labels: NDArray[np.int32]) -> Tensor:
    return torch.tensor(labels, dtype=torch.long, device=ids.device)[ids]


class LabelledPair:
    """The labelled images of a training set and a validation set, whose classes are matched by name.

    Without a validation set, a fixed fifth of the training set stands in for one. `samples` limits each side.
    """

    def __init__(self, train: Source, val: Source | None) -> None:
        self.train = train
        self.val = val or train
        self.classes = train.classes
        self.batch_size: int | None = None  # a run sets the one that it planned for; otherwise, what fits
        self._train_ids = labelled_ids(train)
        if val is None:
            held_out = held_out_mask(len(self._train_ids), HELD_OUT_SHARE)
            self._val_ids = self._train_ids[held_out]
            self._train_ids = self._train_ids[~held_out]
        else:
            self._val_ids = labelled_ids(val)

        unknown = sorted(set(self.val.classes) - set(train.classes))
        if unknown:
            raise UserError(f"{self.val.path} has classes that {train.path} lacks: {', '.join(unknown[:5])}.")
        self.val_labels = labels_among(self.val.labels, self.val.classes, train.classes)
        self._sides: dict[int | None, Sides] = {}  # so that every encoder is scored on the same images

    def sides(self, encoder: ImageEncoder, device: torch.device, samples: int | None = None) -> Sides:
        """After `embed`, this is known without reading the images again."""
        if samples not in self._sides:
            bank = read_thumbnails(encoder, self.train, _sampled(self._train_ids, samples), device)
            val = read_thumbnails(encoder, self.val, _sampled(self._val_ids, samples), device)
            self._separate(encoder, bank, val, samples)
        return self._sides[samples]

    def embed(
        self, encoder: ImageEncoder, device: torch.device, samples: int | None = None, block: int | None = None
    ) -> tuple[Labelled, Labelled]:
        """The bank and the validation images."""
        if samples in self._sides:
            ids = self._sides[samples].bank
            bank = embed_labelled(encoder, self.train, ids, self.train.labels, device, block, self.batch_size)
            return bank, self.embed_val(encoder, device, samples, block)

        # The first time, the thumbnails come from the same pass over the files as the features.
        def read(source: Source, ids: Ids, labels: NDArray[np.int32]) -> tuple[Labelled, Thumbnails]:
            functions = [scoring_function(encoder, device, block), thumbnails]
            ids = _sampled(ids, samples)
            readable, (features, pixels) = map_views(encoder, source, ids, device, functions, self.batch_size)
            return Labelled(features, _labels_of(readable, labels)), Thumbnails(source, readable.cpu().numpy(), pixels)

        bank, bank_thumbnails = read(self.train, self._train_ids, self.train.labels)
        val, val_thumbnails = read(self.val, self._val_ids, self.val_labels)
        sides = self._separate(encoder, bank_thumbnails, val_thumbnails, samples)
        return _kept(bank, bank_thumbnails.ids, sides.bank), _kept(val, val_thumbnails.ids, sides.val)

    def embed_val(
        self, encoder: ImageEncoder, device: torch.device, samples: int | None = None, block: int | None = None
    ) -> Labelled:
        ids = self.sides(encoder, device, samples).val
        return embed_labelled(encoder, self.val, ids, self.val_labels, device, block, self.batch_size)

    def _separate(self, encoder: ImageEncoder, bank: Thumbnails, val: Thumbnails, samples: int | None) -> Sides:
        given = len(_sampled(self._train_ids, samples)) + len(_sampled(self._val_ids, samples))
        sides = separate(bank, val, given, encoder.preprocessing.format)
        require_classes(self.train, sides.bank)
        self._sides[samples] = sides
        return sides


def _sampled(ids: Ids, samples: int | None) -> Ids:
    return ids[sample_ids(len(ids), samples)] if samples else ids


def _kept(data: Labelled, ids: Ids, kept_ids: Ids) -> Labelled:
    if len(kept_ids) == len(ids):
        return data  # the features may be too large to copy
    return data.rows(torch.from_numpy(np.isin(ids, kept_ids)))
