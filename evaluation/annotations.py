"""Boxes and masks from Pascal VOC or COCO files, both brought to COCO's form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..common.errors import UserError, cannot_read
from ..pipelines.images.decode import open_picture
from ..pipelines.images.pixels import BadImage
from ..pipelines.images.sources.base import is_image_name
from ..pipelines.images.sources.folder import walk
from ..pipelines.tables import read_text

UPRIGHT = 1  # as an EXIF orientation
POLYGON_NUMBERS = 6  # at least: three corners
# As pycocotools takes it: `bbox` as (left, top, width, height), `iscrowd`, and perhaps `segmentation` and `area`.
# Ours also have the class's `name`, and from VOC, `difficult`.
CocoObject = dict[str, Any]


@dataclass(frozen=True)
class Annotated:
    path: Path
    objects: list[CocoObject]
    stated_size: tuple[int, int] | None = None  # width and height
    ignored_orientation: int = UPRIGHT  # the file's EXIF orientation, if the objects were marked without applying it


def read_annotations(where: Path, splits: Sequence[str]) -> list[Annotated]:
    """A COCO JSON file, a VOC split's text file, or the first of `splits` that a VOC folder has."""
    if not where.exists():
        raise UserError(f"{where} does not exist.")
    if where.is_dir():
        listings = (where / "ImageSets" / "Main" / f"{split}.txt" for split in splits)
        pictures = _read_voc(where, next(filter(Path.exists, listings), None))
    elif where.suffix.lower() == ".json":
        pictures = _read_coco(where)
    else:
        pictures = _read_voc(where.absolute().parent.parent.parent, where)
    if not any(picture.objects for picture in pictures):
        raise UserError(f"{where} holds no boxes.")
    return _checked_sizes(pictures, where)


def _checked_sizes(pictures: list[Annotated], origin: Path) -> list[Annotated]:
    """Some labelling tools ignore EXIF orientation. A stated width and height that are swapped give that away.

    Sizes cannot show a half turn, so pictures that do not settle the question follow those that do.
    """
    orientations = []
    ignores_exif: dict[Path, bool] = {}
    for annotated in pictures:
        try:
            picture = open_picture(annotated.path.read_bytes())
        except (OSError, BadImage):  # it is named and left out before scoring
            orientations.append(UPRIGHT)
            continue
        orientations.append(picture.orientation)
        upright_size = (picture.width, picture.height)
        stored_size = upright_size[::-1] if picture.orientation > 4 else upright_size
        if annotated.stated_size is None:
            continue
        if annotated.stated_size not in (upright_size, stored_size):
            width, height = annotated.stated_size
            raise UserError(
                f"{origin} gives the size of {annotated.path} as {width}×{height}, but the picture is "
                f"{picture.width}×{picture.height}, so its boxes would be misplaced. Was it resized or turned?"
            )
        if stored_size != upright_size:
            ignores_exif[annotated.path] = annotated.stated_size == stored_size

    usually_ignored = 2 * sum(ignores_exif.values()) > len(ignores_exif)
    checked = []
    for annotated, orientation in zip(pictures, orientations, strict=True):
        ignored = ignores_exif.get(annotated.path, usually_ignored)
        checked.append(replace(annotated, ignored_orientation=orientation if ignored else UPRIGHT))
    return checked


def _stated_size(width: str | float | None, height: str | float | None) -> tuple[int, int] | None:
    """Tools that do not know a picture's size leave it out, or write 0."""
    size = (round(float(width or 0)), round(float(height or 0)))
    return size if min(size) > 0 else None


def _has_area(found: CocoObject) -> bool:
    """Real files hold boxes of zero width, which detectors refuse."""
    _, _, width, height = found["bbox"]
    return width > 0 and height > 0


def _read_voc(root: Path, listing: Path | None) -> list[Annotated]:
    folder = root / "JPEGImages"
    if not ((root / "Annotations").is_dir() and folder.is_dir()):
        raise UserError(
            f"{root} is not in Pascal VOC's layout (Annotations, JPEGImages). For COCO, give the JSON file."
        )
    files = {name.rpartition(".")[0]: folder / name for name in walk(str(folder), is_image_name)}
    keys = list(files)
    if listing:
        keys = [line.strip() for line in read_text(listing).splitlines() if line.strip()]
    pictures = []
    for key in keys:
        if key not in files:
            raise UserError(f"{listing} names {key!r}, which is not in {folder}.")
        xml = root / "Annotations" / f"{key}.xml"
        try:
            tree = ElementTree.parse(xml)
            objects = [_voc_object(entry) for entry in tree.findall("object")]
            size = _stated_size(tree.findtext("size/width"), tree.findtext("size/height"))
        except (OSError, ElementTree.ParseError, ValueError) as error:
            raise cannot_read(xml, error) from error
        pictures.append(Annotated(files[key], list(filter(_has_area, objects)), size))
    return pictures


def _voc_object(entry: ElementTree.Element) -> CocoObject:
    left, top, right, bottom = (
        float(entry.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")
    )
    return {
        "name": entry.findtext("name", "").strip(),
        "bbox": [left, top, right - left, bottom - top],
        "iscrowd": 0,
        "difficult": entry.findtext("difficult", "0").strip() == "1",
    }


def _coco_object(entry: CocoObject, name: str) -> CocoObject:
    found = {"iscrowd": 0, **entry, "name": name}
    outline = found.get("segmentation")
    if outline and isinstance(outline, list):
        # A polygon of two points has no inside. Tools write a rectangle so, and the box then is the outline.
        left, top, width, height = found["bbox"]
        rectangle = [left, top, left + width, top, left + width, top + height, left, top + height]
        found["segmentation"] = [polygon for polygon in outline if len(polygon) >= POLYGON_NUMBERS] or [rectangle]
    return found


def _read_coco(path: Path) -> list[Annotated]:
    try:
        content = json.loads(read_text(path))
        names = {category["id"]: str(category["name"]) for category in content["categories"]}
        pictures = {}
        for image in content["images"]:
            file = Path(image["file_name"].replace("\\", "/"))
            pictures[image["id"]] = Annotated(file, [], _stated_size(image.get("width"), image.get("height")))
        for entry in filter(_has_area, content["annotations"]):
            pictures[entry["image_id"]].objects.append(_coco_object(entry, names[entry["category_id"]]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a COCO annotation file: {type(error).__name__} {error}.") from error
    if not pictures:
        return []
    folder = _coco_folder(path, [picture.path for picture in pictures.values()])
    return [replace(picture, path=folder / picture.path) for picture in pictures.values()]


def _coco_folder(annotations: Path, files: list[Path]) -> Path:
    """Where the pictures are. A few are looked for, as any one may be missing."""
    split = annotations.stem.rpartition("_")[2]
    here = annotations.absolute().parent
    for base in (here, here.parent):
        for name in ("", split, "images", f"images/{split}", "JPEGImages"):
            if any((base / name / file).is_file() for file in files[:10]):
                return base / name
    raise UserError(
        f"Cannot find {str(files[0])!r} beside {annotations}, or in a folder named images or {split} "
        "next to or above it."
    )
