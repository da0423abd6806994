"""`viewmill curate`: from a data set to a list or a pack of the images that are worth training on."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from ..common.devices import default_device
from ..common.errors import UserError
from ..common.files import refuse_existing
from ..common.progress import say
from ..common.settings import Settings
from ..evaluation.curation import Selection, select_images
from ..evaluation.features import Ids, map_all, scoring_function
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.packing import Conversion, pack
from ..pipelines.images.sources import Source, open_dataset, open_source
from ..pipelines.images.sources.base import select
from ..pipelines.images.sources.labels import label_names
from ..pipelines.images.sources.opening import LISTING_SUFFIXES
from ..pipelines.images.sources.skipped import examples
from ..pipelines.tables import write_table
from .auto import DINOV2, Network, is_at_hand
from .config import Paths, UsablePath
from .inference import open_for_inference, require_images

# The second finds neighbours as well at four times the cost, and `auto` may have downloaded it already.
DEFAULT_NETWORKS = (Network("timm/convnext_tiny.fb_in22k", 9.0, (96,)), DINOV2._replace(sizes=(168,)))


class Curating(Settings):
    data: Annotated[Paths, Field(min_length=1)]
    """The images to choose from."""
    out: UsablePath
    """The list or the pack to write."""
    keep: float = Field(default=1, gt=0, allow_inf_nan=False)
    """The share of the distinct images to keep, or above 1 their number. 1 drops only the copies."""
    seed: NonNegativeInt = Field(default=0, lt=2**63)
    """Of the draw."""
    dropped: UsablePath | None = None
    """A table to write, with each image that was not kept and the reason."""
    encoder: str | Path | None = None
    """The run, weights file or public model that describes the images. Null takes a public one."""
    backbone: str = ""
    """The network's name, for weights that viewmill did not write."""
    size: PositiveInt | None = None
    """Of the images that the encoder sees, in pixels. Null is the encoder's own."""
    value_range: str | tuple[float, float] | None = None
    """The values of black and white in deep images."""
    no_data: float | None = None
    """The value that marks missing pixels."""


class Curated(NamedTuple):
    """`images` counts the training split, and is the sum of the next four."""

    out: str
    images: int
    kept: int
    copies: int
    thinned: int
    bad_files: int
    held_out: int  # the images of the val and test splits, which are left as they are
    left_out: dict[str, int]  # by reason, the files that are not part of the data


def _open_encoder(request: Curating) -> ImageEncoder:
    name = request.encoder
    size = request.size
    if name is None:
        network = next(filter(is_at_hand, DEFAULT_NETWORKS), None)
        if network is None:
            raise UserError(
                f"{DEFAULT_NETWORKS[0].name} is neither in the cache nor within reach. "
                "Name a run or a model to describe the images: viewmill curate RUN --data ..."
            )
        name = network.name
        size = size or network.sizes[0]
        say(f"The images are described by {name}, at {size} px.")
    opened = open_for_inference(name, request.backbone, size, value_range=request.value_range, no_data=request.no_data)
    encoder = require_images(opened, name)
    return replace(encoder, preprocessing=replace(encoder.preprocessing, centre_share=1.0))


def curate_data(request: Curating) -> Curated:
    """Everything that can be refused is refused before the images are embedded."""
    out = request.out.expanduser()
    dropped = request.dropped and request.dropped.expanduser()
    as_pack = out.suffix.lower() == ".pack"
    if not (as_pack or out.name.lower().endswith(LISTING_SUFFIXES)):
        raise UserError(f"{out} must end in .csv, .tsv, .txt or .jsonl for a list, or in .pack for a pack.")
    if dropped and dropped.resolve() == out.resolve():
        raise UserError(f"The kept and the dropped images cannot both be written to {out}.")
    for path in filter(None, (out, dropped)):
        refuse_existing(path)
    dataset = open_dataset(request.data)
    say(dataset.account())
    source = dataset.train
    source.require_random_access()
    if not as_pack:
        _require_listable(source, out)

    encoder = _open_encoder(request)
    device = default_device()
    pixel_format = encoder.preprocessing.for_data(source).format
    describe = scoring_function(encoder, device, cpu_bfloat16=True)
    ids, features = map_all(encoder, source, device, describe)
    selection = select_images(source, ids, features, pixel_format, request.keep, request.seed)
    kept = select(source, np.isin(np.arange(len(source)), selection.kept))
    if as_pack:
        pack(kept, out, Conversion())
    else:
        _write_list(kept, out)
    if dropped:
        write_table(dropped, ("name", "reason", "copy_of"), _dropped_rows(source, ids, selection))

    if "keep" not in request.model_fields_set:
        say("Only copies were dropped. To thin out the common kinds of image too, give a share such as --keep 0.2.")
    lost = sorted(set(source.classes) - set(kept.classes))
    if lost:
        say(f"No image is left of {len(lost):,} class(es): {examples(lost)}. Raise --keep if you need them.")
    held_out = sum(map(len, filter(None, (dataset.val, *dataset.unused.values()))))
    if held_out:
        say(f"{out} holds only training images. To score a run on the held-out ones, give them with --val.")
    return Curated(
        out=str(out),
        images=len(source),
        kept=len(kept),
        copies=len(selection.originals),
        thinned=len(selection.thinned),
        bad_files=len(source) - len(ids),
        held_out=held_out,
        left_out={reason: len(names) for reason, names in dataset.left_out.items()},
    )


def _entries(source: Source) -> list[tuple[str, str]]:
    """Each image's absolute path and its label. Either is empty if the image has none."""
    labels = label_names(source.labels, source.classes)
    return [(source.local_path(image) or "", label or "") for image, label in enumerate(labels)]


def _write_list(source: Source, out: Path) -> None:
    write_table(out, ("file", "label"), _entries(source))


def _require_listable(source: Source, out: Path) -> None:
    """A trial list must read back as the same files with the same labels."""
    remedy = f"Write a pack instead, with --out {shlex.quote(out.name.partition('.')[0])}.pack"
    entries = _entries(source)
    if not all(path for path, _ in entries):
        raise UserError(f"A list names whole files on a local disk, and {source.path} holds other images. {remedy}")
    with TemporaryDirectory() as folder:
        trial = Path(folder, out.name)
        _write_list(source, trial)
        try:
            listed = set(_entries(open_source(trial)))
        except UserError as error:
            reason = str(error).replace(str(trial), "the list")
            raise UserError(f"A list cannot hold the names in {source.path} ({reason}). {remedy}") from error
    for path, label in entries:
        if (path, label) not in listed:
            raise UserError(f"A list cannot hold the name {path!r} with the label {label!r}. {remedy}")


def _dropped_rows(source: Source, readable: Ids, selection: Selection) -> Iterator[tuple[str, str, str]]:
    for copy, original in sorted(selection.originals.items()):
        yield source.name(copy), "copy", source.name(original)
    for image in selection.thinned.tolist():
        yield source.name(image), "thinned", ""
    for image in np.setdiff1d(np.arange(len(source)), readable).tolist():
        yield source.name(image), "bad file", ""
