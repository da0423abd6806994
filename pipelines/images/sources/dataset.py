"""One account of a data set: what is trained on, what is scored on, and what was left out and why."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from .base import Source, Split, select
from .joined import prefixed
from .labels import UNLABELLED
from .opening import Paths, given_paths, join, name_prefix, open_parts
from .reading import Reading
from .skipped import describe_left_out, examples

UNKNOWN_CLASSES = "held-out images of classes that the training split lacks"


class SplitJson(TypedDict):
    use: str
    images: int
    unlabelled: int
    classes: int


class LeftOutJson(TypedDict):
    count: int
    names: list[str]


class AccountJson(TypedDict):
    splits: dict[str, SplitJson]
    left_out: dict[str, LeftOutJson]


@dataclass(frozen=True)
class Dataset:
    train: Source
    val: Source | None = None
    val_name: str = "val"
    """The split that `val` is, or `--val` if it was given apart."""
    unused: Mapping[str, Source] = field(default_factory=dict)
    """The splits that are neither trained on nor scored on."""
    left_out: Mapping[str, list[str]] = field(default_factory=dict)
    train_name: str = "train"

    def _splits(self) -> list[tuple[str, str, Source]]:
        """Name, use and images."""
        scored = [] if self.val is None else [(self.val_name, "scoring", self.val)]
        unused = [(name, "not used", source) for name, source in self.unused.items()]
        return [(self.train_name, "training", self.train), *scored, *unused]

    def account(self) -> str:
        splits = self._splits()
        if len(splits) == 1:
            lines = [f"Data: {_describe(self.train)}."]
        else:
            lines = [f"Data, {name} ({use}): {_describe(source)}." for name, use, source in splits]
        return "\n".join([*lines, *describe_left_out(self.left_out)])

    def as_json(self, most_names: int | None = 20) -> AccountJson:
        splits = {
            name: SplitJson(use=use, images=len(source), unlabelled=_unlabelled(source), classes=len(source.classes))
            for name, use, source in self._splits()
        }
        left_out = {
            reason: LeftOutJson(count=len(names), names=names[:most_names]) for reason, names in self.left_out.items()
        }
        return {"splits": splits, "left_out": left_out}


def _unlabelled(source: Source) -> int:
    return int(np.count_nonzero(source.labels == UNLABELLED))


def _describe(source: Source) -> str:
    images = f"{len(source):,} image{'s' * (len(source) != 1)}"
    if not source.classes:
        return f"{images} without labels"
    classes = f"{len(source.classes):,} class{'es' * (len(source.classes) != 1)} ({examples(source.classes)})"
    unlabelled = _unlabelled(source)
    return f"{images} in {classes}" + (f"; {unlabelled:,} have no label" if unlabelled else "")


def open_dataset(paths: Paths, val: Paths | None = None, label_column: str | None = None) -> Dataset:
    """The images to train on, and those to score on: `val`, or else the data's own val or test split."""
    reading = Reading(label_column, at_random=True)
    parts = open_parts(paths, reading)
    if not val:
        return _divide(parts)
    own_roots = {part.path.resolve() for part in parts if part.splits is not None}
    if all(path.resolve() in own_roots for path in given_paths(val)):
        return _divide(parts)
    return _divide(parts, open_parts(val, reading))


def open_whole(paths: Paths, reading: Reading) -> tuple[Source, Dataset]:
    """The images of all splits, and the account of them."""
    parts = open_parts(paths, reading)
    return join(parts), _divide(parts)


def _divide(parts: Sequence[Source], val_parts: Sequence[Source] | None = None) -> Dataset:
    splits = _by_split(parts)
    train_name = str(min(splits))
    train = splits.pop(min(splits))
    held_out = {str(split): source for split, source in splits.items()}
    left_out = _merged([*parts, *(val_parts or [])])

    if val_parts:
        given = _by_split(val_parts)
        candidates = [source for split, source in given.items() if split != Split.TRAIN or len(given) == 1]
        val = next((source for source in candidates if source.classes), candidates[0])
        return Dataset(train, val, "--val", held_out, left_out, train_name)

    for name, source in held_out.items():
        is_unknown = _of_unknown_class(source, train)
        val = select(source, ~is_unknown)
        if val.classes:
            if is_unknown.any():
                left_out[UNKNOWN_CLASSES] = [source.name(image) for image in np.flatnonzero(is_unknown).tolist()]
            del held_out[name]
            return Dataset(train, val, name, held_out, left_out, train_name)
    return Dataset(train, unused=held_out, left_out=left_out, train_name=train_name)


def _by_split(parts: Sequence[Source]) -> dict[Split, Source]:
    """The splits that have images, in order. A part without splits is all for training."""
    pieces = defaultdict(list)
    for part in parts:
        if part.splits is None:
            pieces[Split.TRAIN].append(part)
            continue
        for split in np.unique(part.splits).tolist():
            pieces[Split(split)].append(select(part, part.splits == split))
    return {split: join(pieces[split]) for split in sorted(pieces)}


def _merged(sources: Sequence[Source]) -> dict[str, list[str]]:
    """What several sources left out, each name with its source's path."""
    left_out: dict[str, list[str]] = {}
    for source in sources:
        prefix = name_prefix(source) if len(sources) > 1 else ""
        for reason, names in source.left_out.items():
            left_out.setdefault(reason, []).extend(prefixed(prefix, name) for name in names)
    return left_out


def _of_unknown_class(held_out: Source, train: Source) -> NDArray[np.bool_]:
    """Beside training data without classes, none is unknown: the held-out split is scored within itself."""
    known = set(train.classes if len(train.classes) > 1 else held_out.classes)
    unknown = [label for label, name in enumerate(held_out.classes) if name not in known]
    return np.isin(held_out.labels, unknown)
