"""Why a file beside the images is not one of them."""

from collections.abc import Mapping, Sequence

from .base import Source, is_image_name
from .labels import with_escaped_bytes
from .reading import VIDEO_SUFFIXES

UNREAD_PICTURE_SUFFIXES = (
    *(".jxl", ".j2k", ".svg", ".psd", ".exr", ".hdr", ".tga", ".ico", ".pdf"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".nii", ".nii.gz", ".fits"),
)
UNREAD_PICTURES = "pictures in a format that viewmill does not read"
VIDEOS = "videos (`viewmill pack --fps 1` takes their frames)"
NOT_IMAGES = "not named as images"
HIDDEN = "hidden"
EXAMPLES = 3


def leave_out_unread(source: Source, names: Sequence[str]) -> None:
    by_reason: dict[str, list[str]] = {UNREAD_PICTURES: [], VIDEOS: [], NOT_IMAGES: []}
    for name in names:
        by_reason[_reason(name.lower())].append(name)
    for reason, unread in by_reason.items():
        source.leave_out(reason, unread)


def _reason(name: str) -> str:
    if name.endswith(UNREAD_PICTURE_SUFFIXES):
        return UNREAD_PICTURES
    return VIDEOS if name.endswith(VIDEO_SUFFIXES) else NOT_IMAGES


def leave_out_hidden(source: Source, names: Sequence[str]) -> None:
    """Hidden folders and images count. The likes of .DS_Store are nobody's data."""
    source.leave_out(HIDDEN, [name for name in names if name.endswith("/") or is_image_name(name)])


def describe_left_out(left_out: Mapping[str, list[str]]) -> list[str]:
    """A sentence for each reason."""
    return [f"Left out {len(names):,}, {reason}: {examples(names)}." for reason, names in left_out.items()]


def examples(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in map(with_escaped_bytes, names[:EXAMPLES]))
    return f"{shown} and {len(names) - EXAMPLES:,} more" if len(names) > EXAMPLES else shown
