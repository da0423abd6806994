"""`viewmill eval` on images: each protocol reads its data once, and then scores any number of encoders."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..common.errors import UserError
from ..common.progress import say
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import Source, open_dataset
from ..pipelines.images.sources.base import Split
from ..pipelines.images.sources.folder import Files
from ..pipelines.images.sources.splits import SPLIT_WORDS
from .annotations import Annotated, read_annotations
from .clustering import best_clusters, cluster_scores
from .features import untrained_baseline
from .finetune import finetune
from .intervals import Result
from .knn import knn_scores
from .label_free import embed_sample
from .linear import augmented_probe, linear_probe
from .masks import Masked, find_masked, subfolders, with_readable_masks
from .pairs import LabelledPair, NoScore, embed_labelled, labelled_ids, read_thumbnails, separate
from .segment import segment

Scorer = Callable[..., Result]  # takes an encoder, its data, the device, and the protocol's options
TRAINING_SPLITS = [word for word, split in SPLIT_WORDS.items() if split == Split.TRAIN]
VALIDATION_SPLITS = [
    word for wanted in (Split.TEST, Split.VAL) for word, split in SPLIT_WORDS.items() if split == wanted
]
STATISTICS_SIDE = 256  # of the views that give the untrained network its statistics, for whole pictures
STATISTICS_PICTURES = 64


class Protocol(NamedTuple):
    score: Callable[[ImageEncoder], Result]
    baseline: Callable[[], ImageEncoder]


def open_protocol(
    kind: str,
    encoder: ImageEncoder,
    data: Sequence[Path],
    val: Sequence[Path],
    device: torch.device,
    options: Mapping[str, object],
) -> Protocol:
    """`options` are the protocol's own arguments. It scores `encoder`, and others that take the same images.

    The value range of `encoder` is settled here, so that both sides are read alike.
    """
    scorer = partial(_scorer(kind), **options)
    if kind == "segment":
        train_masked, val_masked = _masked_sides(data, val)
        given = len(train_masked) + len(val_masked)
        return _whole_pictures(
            scorer, encoder, with_readable_masks(train_masked), with_readable_masks(val_masked), given, device
        )
    if kind == "detect":
        train_boxed, val_boxed = _annotated_sides(data, val)
        return _whole_pictures(scorer, encoder, train_boxed, val_boxed, len(train_boxed) + len(val_boxed), device)

    dataset = open_dataset(val or data) if kind == "label-free" else open_dataset(data, val)
    say(dataset.account())
    encoder.preprocessing = encoder.preprocessing.for_data(dataset.train)
    baseline = partial(untrained_baseline, encoder, dataset.train, device)
    if kind == "label-free":
        return Protocol(lambda scored: scorer(scored, dataset.train, device), baseline)
    if kind == "cluster":
        return Protocol(lambda scored: scorer(scored, dataset.val or dataset.train, device), baseline)
    if {path.resolve() for path in val} == {path.resolve() for path in data} and not dataset.unused:
        raise UserError("--val is the same as --data, so each image would be scored against itself. Leave --val out.")
    pair = LabelledPair(dataset.train, dataset.val)

    def score(scored: ImageEncoder) -> Result:
        scores = scorer(scored, pair, device)
        return {**scores, **pair.sides(scored, device).counts()}

    return Protocol(score, baseline)


def _scorer(kind: str) -> Scorer:
    if kind == "detect":
        from .detect import detect  # it needs the extra `detect`

        return detect
    scorers: dict[str, Scorer] = {
        "knn": _knn,
        "linear": _linear,
        "finetune": _finetune,
        "cluster": _cluster,
        "label-free": _label_free,
        "segment": segment,
    }
    return scorers[kind]


def _knn(
    encoder: ImageEncoder,
    pair: LabelledPair,
    device: torch.device,
    block: int | None = None,
    k: int | None = None,
    temperature: float | None = None,
) -> Result:
    bank, val = pair.embed(encoder, device, block=block)
    temperature = temperature or encoder.knn_temperature
    return {**knn_scores(bank, val, k, temperature), "temperature": temperature}


def _linear(
    encoder: ImageEncoder,
    pair: LabelledPair,
    device: torch.device,
    block: int | None = None,
    augmented: bool = False,
    epochs: int = 30,
) -> Result:
    if augmented:
        return augmented_probe(encoder, pair, device, epochs, block)
    bank, val = pair.embed(encoder, device, block=block)
    return linear_probe(bank, val, epochs)


def _finetune(
    encoder: ImageEncoder,
    pair: LabelledPair,
    device: torch.device,
    percent: Sequence[float] = (1, 10),
    epochs: int = 20,
    lr: float = 1e-4,
) -> Result:
    return {f"{share:g}%": finetune(encoder, pair, share / 100, device, epochs, lr) for share in percent}


def _cluster(encoder: ImageEncoder, source: Source, device: torch.device, block: int | None = None) -> Result:
    ids = labelled_ids(source)
    data = embed_labelled(encoder, source, ids, source.labels, device, block)
    classes = len(data.labels.unique())
    if not 1 < classes < len(data.labels):
        raise NoScore(
            f"There is no score: {source.path} has {len(data.labels):,} readable labelled images in {classes:,} "
            "class(es). Clustering needs two classes, and more images than classes."
        )
    scores = cluster_scores(best_clusters(data.features, classes), data.labels)
    return {**scores, "bad_files": len(ids) - len(data.labels)}


def _label_free(encoder: ImageEncoder, source: Source, device: torch.device, samples: int | None = None) -> Result:
    return {**embed_sample(encoder, source, device, samples).scores()._asdict()}


def _split_folder(root: Path, splits: Sequence[str]) -> Path:
    """The first of these splits that `root` has, or else `root` itself."""
    folders = subfolders(root)
    return next((folders[name] for name in splits if name in folders), root)


def _masked_sides(data: Sequence[Path], val: Sequence[Path]) -> tuple[list[Masked], list[Masked]]:
    val_folders = [_split_folder(root, VALIDATION_SPLITS) for root in val or data]
    if not val:
        val_folders = [folder for folder in val_folders if folder not in data]
    if not val_folders:
        raise UserError(f"Give --val, or a --data folder that holds train and test: {data[0]} does not.")
    train = [picture for root in data for picture in find_masked(_split_folder(root, TRAINING_SPLITS))]
    test = [picture for folder in val_folders for picture in find_masked(folder)]
    return train, test


def _annotated_sides(data: Sequence[Path], val: Sequence[Path]) -> tuple[list[Annotated], list[Annotated]]:
    train = [picture for path in data for picture in read_annotations(path, TRAINING_SPLITS)]
    test = [picture for path in val or data for picture in read_annotations(path, VALIDATION_SPLITS)]
    if {picture.path.resolve() for picture in train} == {picture.path.resolve() for picture in test}:
        raise UserError("The training and validation pictures overlap wholly. Give other pictures as --val.")
    return train, test


def _as_source(pictures: Sequence[Masked | Annotated]) -> Source:
    folder = pictures[0].path.parent
    return Files(folder, folder, [str(picture.path.absolute()) for picture in pictures], [None] * len(pictures))


def _whole_pictures[Example: (Masked, Annotated)](
    scorer: Scorer,
    encoder: ImageEncoder,
    train: list[Example],
    val: list[Example],
    given: int,
    device: torch.device,
) -> Protocol:
    """Leaves out unreadable pictures and the copies of validation pictures. `given` counts all that were named."""
    encoder.preprocessing = encoder.preprocessing.for_data(_as_source(train))
    train_thumbnails = read_thumbnails(encoder, _as_source(train), np.arange(len(train)), device)
    val_thumbnails = read_thumbnails(encoder, _as_source(val), np.arange(len(val)), device)
    sides = separate(train_thumbnails, val_thumbnails, given, encoder.preprocessing.format)
    train = [train[index] for index in sides.bank]
    val = [val[index] for index in sides.val]
    say(f"{len(train):,} pictures to learn from, and {len(val):,} to score. {sides.bad_files:,} bad file(s).")
    return Protocol(
        lambda scored: {**scorer(scored, train, val, device), **sides.counts()},
        partial(untrained_baseline, encoder, _as_source(train), device, STATISTICS_SIDE, STATISTICS_PICTURES),
    )
