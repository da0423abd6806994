"""One tar file. A plain one is read in place, and a compressed one only in order."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO

from ....common.byte_files import HEADER_BUFFER, STREAM_BUFFER, ByteFile
from ....common.errors import UserError
from .compression import COMPRESSED_MAGICS, DAMAGE_ERRORS
from .labels import with_escaped_bytes
from .reading import may_be_dicom, starts_as_dicom
from .webdataset import Member, is_sidecar, stated_label

TAR_ERRORS: tuple[type[Exception], ...] = (tarfile.TarError, OverflowError, *DAMAGE_ERRORS)
END_MARK_BYTES = 2 * tarfile.BLOCKSIZE
USTAR_AT = 257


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
            f"in or after {with_escaped_bytes(members[-1].name)} (byte {members[-1].offset:,})"
            if members
            else "at its start"
        )
        cause = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{shard} is damaged or unreadable {place}: {cause}. Copy or download it again.") from error


class Tar:
    def __init__(self, file: ByteFile) -> None:
        self.file = file
        start = file.read_at(0, tarfile.BLOCKSIZE)
        self.sequential = start.startswith(COMPRESSED_MAGICS) and not start.startswith(b"ustar", USTAR_AT)

    def members(self) -> list[Member]:
        members: list[Member] = []
        latest: dict[str, tarfile.TarInfo] = {}
        stream = self.file.stream(STREAM_BUFFER if self.sequential else HEADER_BUFFER)
        with _reading(self.file.path, members), tarfile.open(fileobj=stream, tarinfo=_StrictHeader) as archive:
            for header in archive:
                if header.isdir():
                    continue
                if not header.name:  # a long name is kept outside the header, where no checksum covers it
                    raise tarfile.ReadError(f"the file at byte {header.offset:,} has lost its name")
                # tar stores a repeated file once. Any other link has no bytes here, and so counts as an empty file.
                stored = latest.get(header.linkname, header) if header.islnk() else header
                latest[header.name] = stored
                members.append(Member(str(PurePosixPath(header.name)), stored.offset_data, stored.size))
                members[-1] = _inspected(members[-1], archive)
            _check_end(archive)
        return members

    def read(self, member: Member) -> bytes:
        with _reading(self.file.path, [member]):
            if self.sequential:
                return _extract(_open_compressed(self.file), member).read()
            data = self.file.read_at(member.offset, member.size)
            if len(data) < member.size:
                raise tarfile.ReadError("it is cut short")
            return data

    def open(self, member: Member) -> BinaryIO:
        if self.sequential:
            return io.BytesIO(self.read(member))
        return self.file.stream(HEADER_BUFFER, member.offset, member.size)


@lru_cache(maxsize=1)
def _open_compressed(file: ByteFile) -> tarfile.TarFile:
    """It stays open, so that reading in order decompresses it once."""
    return tarfile.open(fileobj=file.stream())


def _extract(archive: tarfile.TarFile, member: Member) -> IO[bytes]:
    header = tarfile.TarInfo(member.name)
    header.offset_data = member.offset
    header.size = member.size
    return archive.extractfile(header) or io.BytesIO()


def _inspected(member: Member, archive: tarfile.TarFile) -> Member:
    if is_sidecar(member.name):
        return member._replace(label=stated_label(member.name, _extract(archive, member))) if member.size else member
    if may_be_dicom(member.name):
        return member._replace(is_dicom=starts_as_dicom(_extract(archive, member)))
    return member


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
