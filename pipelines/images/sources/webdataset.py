"""Grouping the files of an archive into samples, each with one image and at most one label."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import IO, NamedTuple

from .base import is_hidden
from .masks import MASK_WORDS

SIDECAR_SUFFIXES = (".cls", ".json", ".txt")  # in the order in which their labels count
SECONDARY_FIELDS = {*MASK_WORDS, "depth", "normal", "normals", "alpha", "thumb", "thumbnail"}


class Member(NamedTuple):
    name: str
    offset: int  # of its bytes in a tar file; its number in a zip file
    size: int
    label: str | None = None  # that a sidecar states
    is_dicom: bool = False  # by its content, where its name says nothing


@dataclass
class Samples:
    images: list[Member] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    extra_images: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # files that are neither an image nor its label


def is_sidecar(name: str) -> bool:
    return name.lower().endswith(SIDECAR_SUFFIXES) and not is_hidden(name.rpartition("/")[2])


def stated_label(name: str, file: IO[bytes]) -> str | None:
    if name.lower().endswith(".cls"):
        label = file.read().decode("utf-8-sig").strip()
        if "\0" in label:
            raise ValueError("its label is not text")
        return label
    if name.lower().endswith(".json"):
        fields = json.load(file)
        if isinstance(fields, dict) and fields.get("label") is not None:
            return str(fields["label"])
    return None


def samples(members: list[Member], image_names: Collection[str]) -> Samples:
    found = Samples()
    for stretch in _stretches(members):
        _add_samples(stretch, image_names, found)
    return found


def _prefixes(name: str) -> list[str]:
    """`a/b.c.jpg` gives `a/b.c` and `a/b`. The last is the key by which WebDataset groups files."""
    folder, slash, file = name.rpartition("/")
    fields = file.split(".")
    return [folder + slash + ".".join(fields[:count]) for count in range(max(len(fields) - 1, 1), 0, -1)]


def _stretches(members: list[Member]) -> Iterator[list[Member]]:
    """Runs in which no name comes twice. A tar that was appended to may use a key for several samples."""
    stretch: dict[str, Member] = {}
    for _, group in groupby(members, lambda member: _prefixes(member.name)[-1]):
        neighbours = list(group)
        starts_again = any(member.name in stretch for member in neighbours)
        for member in neighbours:
            if starts_again or member.name in stretch:
                yield list(stretch.values())
                stretch = {}
                starts_again = False
            stretch[member.name] = member
    yield list(stretch.values())


def _add_samples(members: list[Member], image_names: Collection[str], found: Samples) -> None:
    images = [member for member in members if member.name in image_names]
    sidecars = _sidecars(members, {prefix for image in images for prefix in _prefixes(image.name)})
    main_keys = {_prefixes(image.name)[-1] for image in images if not _is_secondary(image)}

    groups: dict[str, list[Member]] = defaultdict(list)
    for image in images:
        prefixes = _prefixes(image.name)
        if _is_secondary(image) and prefixes[-1] in main_keys:
            found.extra_images.append(image.name)
        else:
            # The longest match wins, so that `cat.1.jpg` and `cat.2.jpg` keep their own labels.
            key = next((prefix for prefix in prefixes if prefix in sidecars), image.name)
            groups[key].append(image)

    used = {image.name for image in images}
    for key, group in groups.items():
        main = min(group, key=lambda image: (image.name.count("."), not image.name.lower().endswith(("jpg", "jpeg"))))
        sidecar = sidecars.get(key)
        found.images.append(main)
        found.labels.append(sidecar.label if sidecar else None)
        found.extra_images += [image.name for image in group if image is not main]
        if sidecar and sidecar.label is not None:
            used.add(sidecar.name)
    found.unused += [member.name for member in members if member.name not in used]


def _sidecars(members: list[Member], image_prefixes: Collection[str]) -> dict[str, Member]:
    """By the prefix of the images that each describes."""
    sidecars: dict[str, Member] = {}
    for suffix in SIDECAR_SUFFIXES:
        for member in members:
            if not member.name.lower().endswith(suffix):
                continue
            own, *shorter = _prefixes(member.name)
            # `0.output.cls` describes `0.input.jpg`, but `cat.2.cls` says nothing of `cat.1.jpg`.
            names_a_field = shorter and own.rpartition(".")[2].isalpha()
            key = shorter[0] if own not in image_prefixes and names_a_field else own
            if key not in sidecars or sidecars[key].label is None:
                sidecars[key] = member
    return sidecars


def _is_secondary(image: Member) -> bool:
    fields = image.name.rpartition("/")[2].lower().split(".")[1:-1]
    return not SECONDARY_FIELDS.isdisjoint(fields)
