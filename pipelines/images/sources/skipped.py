"""Why a file beside the images is not one of them."""

from collections.abc import Mapping, Sequence

from .base import Source, is_image_name
from .labels import printable

UNREAD_PICTURE_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".j2k", ".svg", ".psd", ".exr", ".hdr", ".tga", ".ico", ".pdf"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".dcm", ".nii", ".nii.gz", ".fits", ".svs"),
)
UNREAD_PICTURES = "pictures in a format that viewmill does not read"
NOT_IMAGES = "not named as images"
HIDDEN = "hidden"
EXAMPLES = 3


def leave_out_unread(source: Source, names: Sequence[str]) -> None:
    pictures: list[str] = []
    others: list[str] = []
    for name in names:
        (pictures if name.lower().endswith(UNREAD_PICTURE_SUFFIXES) else others).append(name)
    source.leave_out(UNREAD_PICTURES, pictures)
    source.leave_out(NOT_IMAGES, others)


def leave_out_hidden(source: Source, names: Sequence[str]) -> None:
    """Hidden folders and images count. The likes of .DS_Store are nobody's data."""
    source.leave_out(HIDDEN, [name for name in names if name.endswith("/") or is_image_name(name)])


def describe_left_out(left_out: Mapping[str, list[str]]) -> list[str]:
    """A sentence for each reason."""
    return [f"Left out {len(names):,}, {reason}: {examples(names)}." for reason, names in left_out.items()]


def examples(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in map(printable, names[:EXAMPLES]))
    return f"{shown} and {len(names) - EXAMPLES:,} more" if len(names) > EXAMPLES else shown
