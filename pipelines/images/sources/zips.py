"""One zip file, read in place."""

import io
import struct
import zipfile
from contextlib import suppress
from pathlib import PurePosixPath
from typing import BinaryIO

from ....common.byte_files import HEADER_BUFFER, ByteFile
from ....common.errors import UserError
from ..pixels import BadImage
from .compression import DAMAGE_ERRORS, ZIP_METHODS
from .reading import may_be_dicom, starts_as_dicom
from .trees import in_folder_order
from .webdataset import Member, is_sidecar, stated_label

ZIP_SUFFIXES = (".zip",)
ZIP_ERRORS: tuple[type[Exception], ...] = (zipfile.BadZipFile, NotImplementedError, *DAMAGE_ERRORS)
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field, which follow it
ENCRYPTED = 1  # a bit of the flags
LARGEST_SIDECAR = 2**20  # a larger JSON file describes the whole set


class UnreadableZip(UserError):
    """Beside loose images, it is only left out."""


class Zip:
    """ZipFile only lists it. Its own reads take a lock, which would put all threads' downloads in a queue."""

    sequential = False

    def __init__(self, file: ByteFile) -> None:
        self.file = file
        try:
            with zipfile.ZipFile(file.stream(HEADER_BUFFER)) as archive:
                self._entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        except ZIP_ERRORS as error:
            raise UnreadableZip(f"{file.path} is damaged or unreadable: {error}. Copy or download it again.") from error
        if any(entry.flag_bits & ENCRYPTED or entry.compress_type not in ZIP_METHODS for entry in self._entries):
            raise UnreadableZip(f"{file.path} is encrypted, or compressed in a way that Python cannot read. Unpack it.")

    def members(self) -> list[Member]:
        members = []
        for number, entry in enumerate(self._entries):
            name = str(PurePosixPath(entry.filename.replace("\\", "/")))
            members.append(self._inspected(Member(name, number, entry.file_size)))
        return sorted(members, key=lambda member: in_folder_order(member.name))

    def _inspected(self, member: Member) -> Member:
        with suppress(BadImage, *ZIP_ERRORS):  # it is then counted as a file that was not used
            if is_sidecar(member.name) and member.size <= LARGEST_SIDECAR and not member.name.endswith(".txt"):
                return member._replace(label=stated_label(member.name, io.BytesIO(self.read(member))))
            if may_be_dicom(member.name):
                return member._replace(is_dicom=starts_as_dicom(self._unpacking(member)))
        return member

    def read(self, member: Member) -> bytes:
        try:
            return self._unpacking(member).read()
        except ZIP_ERRORS as error:
            raise BadImage(f"it is damaged in {self.file.path.name} ({error or 'cut short'})") from error

    def open(self, member: Member) -> BinaryIO:
        if self._entries[member.offset].compress_type == zipfile.ZIP_STORED:
            return self._stored_bytes(member)
        return io.BytesIO(self.read(member))

    def _unpacking(self, member: Member) -> zipfile.ZipExtFile:
        return zipfile.ZipExtFile(self._stored_bytes(member), "r", self._entries[member.offset])

    def _stored_bytes(self, member: Member) -> BinaryIO:
        entry = self._entries[member.offset]
        if not 0 <= entry.header_offset <= self.file.length - LOCAL_HEADER.size:
            raise BadImage(f"it lies outside {self.file.path.name}")
        lengths = LOCAL_HEADER.unpack(self.file.read_at(entry.header_offset, LOCAL_HEADER.size))
        start = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
        size = min(entry.compress_size, self.file.length - start)
        return self.file.stream(HEADER_BUFFER, start, size)
