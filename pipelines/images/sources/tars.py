"""Tar files and WebDataset shards. They are read in order, to be packed or scanned."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from ....common.errors import UserError
from .base import Source, is_hidden
from .labels import number_classes, printable
from .skipped import leave_out_hidden, leave_out_unread
from .webdataset import SIDECAR_SUFFIXES, Member, samples, stated_label

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TAR_ERRORS = (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError, OverflowError)
END_MARK_BYTES = 2 * tarfile.BLOCKSIZE
EXTRA_IMAGES = "further images of a WebDataset sample"


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except (tarfile.EmptyHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError("it is cut short") from error
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"the header at byte {archive.offset:,} is invalid ({error})") from error


@contextmanager
def _reading(shard: Path, members: list[Member]) -> Iterator[None]:
    """Names the last of `members` as the place of any damage."""
    try:
        yield
    except TAR_ERRORS as error:
        place = (
            f"in or after {printable(members[-1].name)} (byte {members[-1].offset:,})" if members else "at its start"
        )
        cause = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{shard} is damaged or unreadable {place}: {cause}. Copy or download it again.") from error


class Tars(Source):
    """Labels come from a sample's `.cls` file, or the `label` of its `.json` file."""

    sequential = True

    def __init__(self, path: Path, shards: list[Path]) -> None:
        self.path = path
        self._images: list[tuple[Path, Member]] = []
        labels: list[str | None] = []
        for shard in shards:
            labels += self._index(shard, f"{shard.name}/" if len(shards) > 1 else "")
        self.labels, self.classes = number_classes(labels)
        # Shards may each number their files from zero.
        self._qualified = len({member.name for _, member in self._images}) < len(self._images)
        self._open = lru_cache(maxsize=1)(tarfile.open)

    def _index(self, shard: Path, prefix: str) -> list[str | None]:
        """Add the shard's images, and return their labels. `prefix` goes before the names of what is left out."""
        visible = []
        hidden = []
        for member in _list_members(shard):
            if any(map(is_hidden, member.name.split("/"))):
                hidden.append(prefix + member.name)
            else:
                visible.append(member)
        found = samples(visible)
        self._images += [(shard, image) for image in found.images]
        self.leave_out(EXTRA_IMAGES, [prefix + name for name in found.extra_images])
        leave_out_unread(self, [prefix + name for name in found.unused])
        leave_out_hidden(self, hidden)
        return found.labels

    def layout_names(self) -> list[str]:
        return [member.name for _, member in self._images]

    def name(self, image: int) -> str:
        shard, member = self._images[image]
        return f"{shard.name}/{member.name}" if self._qualified else member.name

    def read(self, image: int) -> bytes:
        shard, member = self._images[image]
        header = tarfile.TarInfo(member.name)
        header.offset_data = member.offset
        header.size = member.size
        with _reading(shard, [member]):
            file = self._open(shard).extractfile(header)
            return file.read() if file else b""

    def sizes(self) -> NDArray[np.int64]:
        return np.array([member.size for _, member in self._images], np.int64)


def _list_members(shard: Path) -> list[Member]:
    members: list[Member] = []
    latest: dict[str, tarfile.TarInfo] = {}
    with _reading(shard, members), tarfile.open(shard, tarinfo=_StrictHeader) as archive:
        for header in archive:
            if header.isdir():
                continue
            if not header.name:  # a long name is kept outside the header, where no checksum covers it
                raise tarfile.ReadError(f"the file at byte {header.offset:,} has lost its name")
            # tar stores a repeated file once. Any other link has no bytes here, and so counts as an empty file.
            stored = latest.get(header.linkname, header) if header.islnk() else header
            latest[header.name] = stored
            name = str(PurePosixPath(header.name))
            members.append(Member(name, stored.offset_data, stored.size))
            if name.lower().endswith(SIDECAR_SUFFIXES) and stored.isfile() and not is_hidden(PurePosixPath(name).name):
                file = archive.extractfile(stored)
                assert file is not None
                members[-1] = members[-1]._replace(label=stated_label(name, file))
        _check_end(archive)
    return members


def _check_end(archive: tarfile.TarFile) -> None:
    """Only padding may follow the last file. Reading to the end also checks a compressed file's checksum."""
    assert archive.fileobj is not None
    while chunk := archive.fileobj.read(2**20):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError(f"data follows the blank header at byte {archive.offset:,}")
    length = archive.fileobj.tell()
    padding = length - archive.offset - END_MARK_BYTES
    fills_large_record = length % 2 ** padding.bit_length() == 0  # as `tar --blocking-factor` pads
    if padding >= tarfile.RECORDSIZE and not fills_large_record:
        raise tarfile.ReadError(f"all from byte {archive.offset:,} on is blank, as in an unfinished download")
