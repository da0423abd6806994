"""How viewmill recognises its own pictures, pages and run folders: it may replace them, and they are never data.

A picture or a page carries a checksum of its content, so one that the user has edited is the user's.
"""

import json
import re
import zlib
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from .files import replacing

RECORD_FILE = "run.json"
RECORD_KEYS = {"settings", "data", "steps", "directory"}
# All that a run may write at the top of its folder, but for TensorBoard's event files, whose names are unique.
RUN_FILES = (
    RECORD_FILE,
    "config.yaml",
    "metrics.jsonl",
    "checkpoints",
    "backbone.safetensors",
    "best.safetensors",
    "trained.safetensors",
    "bad-files.txt",
    "clusters.csv",
    "pictures.png",
    "trace.json",
    "projector_config.pbtxt",
    "00000",  # the projector's points
)
MARK = "viewmill"
PNG_HEAD_BYTES = 64  # the mark is the first chunk after the header
PAGE_TITLE = re.compile(rb"<!doctype html>\n.{0,200}<title>[^<]*: viewmill report</title>", re.DOTALL)
PAGE_SEAL = b"<!-- viewmill %08x -->\n"


def is_run_folder(folder: Path) -> bool:
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(record, dict) and record.keys() >= RECORD_KEYS


def is_run_file(path: Path) -> bool:
    return path.name in RUN_FILES and is_run_folder(path.parent)


def save_picture(picture: Image.Image, path: Path) -> None:
    """Write a marked PNG. It may take the place of an earlier one."""
    mark = PngInfo()
    mark.add_text(MARK, _pixel_checksum(picture))
    with replacing(path, is_own_picture) as partial:
        picture.save(partial, "PNG", pnginfo=mark)


def is_own_picture(path: Path) -> bool:
    """Only the first bytes of any other file are read."""
    try:
        with path.open("rb") as file:
            if f"tEXt{MARK}\0".encode() not in file.read(PNG_HEAD_BYTES):
                return False
            with Image.open(file) as picture:
                return picture.info.get(MARK) == _pixel_checksum(picture)
    except (OSError, SyntaxError):  # Pillow raises either for a damaged PNG
        return False


def _pixel_checksum(picture: Image.Image) -> str:
    return f"{zlib.crc32(picture.tobytes()):08x}"


def save_page(page: str, path: Path) -> None:
    """Write a sealed HTML page. It may take the place of an earlier one."""
    content = page.encode(errors="backslashreplace")
    with replacing(path, is_own_page) as partial:
        partial.write_bytes(_seal(content) + content)


def is_own_page(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
        if PAGE_TITLE.match(head):  # version 0.1.0 sealed no page
            return path.name == "report.html" and is_run_folder(path.parent)
        file.seek(0)
        seal = file.read(len(PAGE_SEAL % 0))
        return seal.startswith(b"<!-- viewmill") and seal == _seal(file.read())


def _seal(content: bytes) -> bytes:
    return PAGE_SEAL % zlib.crc32(content)
