"""Turning each DICOM file, video and huge image of a source into its frames or tiles."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from ....common.errors import UserError
from ....common.progress import Progress
from ....common.workers import Workers
from ...randomness import sample_ids
from ..decode import encode_raw
from ..pixels import BadImage
from .base import HEIC_SUFFIXES, PLAIN_SUFFIXES, SLIDE_SUFFIXES, NeedsPacking, Source, select
from .dicom import Dicom
from .pieces import Container, Piece
from .reading import Reading, is_video_name
from .tiles import Tiles, is_huge_tiff
from .video import Video

PLAIN_ENDINGS = {suffix[-4:] for suffix in PLAIN_SUFFIXES}
TIFF_SUFFIXES = (".tif", ".tiff", *SLIDE_SUFFIXES)
SIZES_CHECKED = 7
# By the module that they need.
NEEDS_EXTRA = {
    "pi_heif": "HEIC files, which need `pip install pi-heif`",
    "pydicom": "DICOM files, which need `pip install pydicom`",
    "av": "videos, which need `pip install av`",
}
CONTAINERS: dict[str | None, type[Container]] = {"pydicom": Dicom, "av": Video}


def cut(source: Source, reading: Reading) -> Source:
    """The source itself, if each of its files is one image as it stands."""
    has_tiles = reading.tile is not None or _is_mostly_huge(source)
    endings = {name[-4:] for name in source.names()}
    if not has_tiles and {ending.lower() for ending in endings} <= PLAIN_ENDINGS:
        return source
    source = _without_missing_extras(source)
    stills = Tiles if has_tiles else None
    kinds = [CONTAINERS.get(_module(name), stills) for name in source.names()]
    return _cut(source, kinds, reading) if any(kinds) else source


def cut_records(pack: Source, reading: Reading) -> Source:
    """A pack's records and Parquet's rows are single images, whatever their names."""
    return pack if reading.tile is None else _cut(pack, [Tiles] * len(pack), reading)


def _module(name: str) -> str | None:
    """The optional library that reads the file. One without a known suffix is here because it starts as DICOM."""
    if name.lower().endswith(PLAIN_SUFFIXES + SLIDE_SUFFIXES):
        return None
    if name.lower().endswith(HEIC_SUFFIXES):
        return "pi_heif"
    return "av" if is_video_name(name) else "pydicom"


def _without_missing_extras(source: Source) -> Source:
    names = source.names()
    modules = [_module(name) for name in names]
    missing = [module for module in NEEDS_EXTRA if find_spec(module) is None]
    for module in missing:
        source.leave_out(NEEDS_EXTRA[module], [name for name, own in zip(names, modules, strict=True) if own == module])
    return select(source, np.array([module not in missing for module in modules], bool))


def _is_mostly_huge(source: Source) -> bool:
    sample = [] if source.sequential else sample_ids(len(source), SIZES_CHECKED)
    tiffs = [image for image in sample if source.name(image).lower().endswith(TIFF_SUFFIXES)]
    return 2 * sum(_is_huge(source, image) for image in tiffs) > len(sample)


def _is_huge(source: Source, image: int) -> bool:
    try:
        with _blaming_the_file(), source.open(image) as file:
            return is_huge_tiff(file)
    except BadImage:
        return False


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (UserError, BadImage):
        raise
    except Exception as error:  # decoders report damage through many types
        raise BadImage(" ".join(str(error).split()) or type(error).__name__) from error


def _cut(source: Source, kinds: Sequence[type[Container] | None], reading: Reading) -> Source:
    if reading.at_random and any(kind and kind.sequential for kind in kinds):
        raise NeedsPacking
    pieces = Pieces(source, kinds, reading)
    return select(pieces, pieces.is_kept)


class Pieces(Source):
    """Each piece has its file's label and split. A file that cannot be opened is one piece, and bad."""

    def __init__(self, whole: Source, kinds: Sequence[type[Container] | None], reading: Reading) -> None:
        self._whole = whole
        self._kinds = kinds
        self._reading = reading
        self._lock = threading.Lock()
        self._latest: tuple[int, Container] | None = None
        self._faults: dict[int, str] = {}
        by_file = self._list_all()
        self._counts = np.array([len(pieces) for pieces in by_file], np.int64)
        self._files = np.arange(len(whole)).repeat(self._counts)
        self._pieces = [piece for pieces in by_file for piece in pieces]
        self.is_kept = np.array([piece.left_out is None for piece in self._pieces], bool)

        self.path = whole.path
        self.classes = whole.classes
        self.labels = whole.labels[self._files]
        self.splits = None if whole.splits is None else whole.splits[self._files]
        self.sequential = whole.sequential or any(kind and kind.sequential for kind in kinds)
        self.given_one_by_one = whole.given_one_by_one
        self.stored_checksum = whole.stored_checksum
        self.left_out = whole.left_out
        by_reason = defaultdict(list)
        for image, piece in enumerate(self._pieces):
            if piece.left_out is not None:
                by_reason[piece.left_out].append(self.name(image))
        for reason, names in by_reason.items():
            self.leave_out(reason, names)

    def _list_all(self) -> list[list[Piece]]:
        workers = Workers(1 if self._whole.sequential else None)
        by_file: list[list[Piece]] = []
        with Progress("listing frames and tiles", len(self._whole)) as progress:
            for pieces in workers.map(self._list, range(len(self._whole))):
                by_file.append(pieces)
                progress.update(len(by_file))
        return by_file

    def _list(self, file: int) -> list[Piece]:
        if self._kinds[file] is None:
            return [Piece()]
        try:
            with _blaming_the_file(), closing(self._open(file)) as container:
                return list(container.pieces())
        except BadImage as fault:
            self._faults[file] = str(fault)
            return [Piece()]

    def _open(self, file: int) -> Container:
        kind = self._kinds[file]
        assert kind is not None
        with ExitStack() as on_failure:
            container = kind(on_failure.enter_context(self._whole.open(file)), self._reading)
            on_failure.pop_all()
        return container

    def name(self, image: int) -> str:
        return self._whole.name(int(self._files[image])) + self._pieces[image].fragment

    def local_path(self, image: int) -> str | None:
        return None if self._pieces[image].fragment else self._whole.local_path(int(self._files[image]))

    def read(self, image: int) -> bytes:
        file = int(self._files[image])
        kind = self._kinds[file]
        if kind is None:
            return self._whole.read(file)
        if file in self._faults:
            raise BadImage(self._faults[file])
        with _blaming_the_file():
            if kind.sequential:
                with self._lock:
                    return encode_raw(self._kept_open(file).read(self._pieces[image]))
            with closing(self._open(file)) as container:
                return encode_raw(container.read(self._pieces[image]))

    def _kept_open(self, file: int) -> Container:
        if self._latest is not None and self._latest[0] != file:
            self._latest[1].close()
            self._latest = None
        if self._latest is None:
            self._latest = file, self._open(file)
        return self._latest[1]

    def sizes(self) -> NDArray[np.int64]:
        """Each piece's even share of its file."""
        return (self._whole.sizes() // self._counts).repeat(self._counts)
