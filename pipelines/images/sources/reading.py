"""The user's choices in reading a data set, and which files count as pictures beyond those that are named so."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from io import BufferedIOBase
from typing import IO

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv")
DICOM_MAGIC = b"DICM"
DICOM_MAGIC_AT = 128


@dataclass(frozen=True)
class Reading:
    label_column: str | None = None
    fps: float | None = None
    """Frames to take from each second of video."""
    tile: int | None = None
    """Cut every image into squares of this side."""
    keep_blank: bool = False
    """Keep the tiles that show nothing."""
    at_random: bool = False
    """The images will be read in any order, so videos and huge images are refused before any time is spent on them."""

    def further_pictures(self, others: Sequence[str], dicoms: Collection[str], images: int) -> set[str]:
        """Of the files not named as images, the DICOM files and the videos that are data.

        Unless a rate is given, a few videos among photos, as a phone exports them, are not.
        """
        videos = [name for name in others if is_video_name(name)]
        takes_videos = self.fps is not None or len(videos) > images + len(dicoms)
        return {*dicoms, *videos} if takes_videos else set(dicoms)


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def may_be_dicom(name: str) -> bool:
    """Scanners write names such as IM0001, 1.2.840.1234 and 0001.IMA. A DICOMDIR is only their index."""
    file = name.rpartition("/")[2].lower()
    _, dot, suffix = file.rpartition(".")
    return file != "dicomdir" and (not dot or suffix.isdecimal() or suffix == "ima")


def starts_as_dicom(file: IO[bytes] | BufferedIOBase) -> bool:
    return file.read(DICOM_MAGIC_AT + len(DICOM_MAGIC))[DICOM_MAGIC_AT:] == DICOM_MAGIC
