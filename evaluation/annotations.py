"""Boxes and masks from Pascal VOC or COCO files, both brought to COCO's form."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..common.errors import UserError
from ..pipelines.images.sources.base import is_image_name
from ..pipelines.images.sources.folder import walk
from ..pipelines.tables import read_text


@dataclass(frozen=True)
class Annotated:
    path: Path
    # Each has `name`, `bbox` as (left, top, width, height), `iscrowd`, and perhaps `segmentation` and `area`.
    objects: list[dict[str, Any]]


def read_annotations(where: Path, splits: tuple[str, ...]) -> list[Annotated]:
    """A COCO JSON file, a VOC split's text file, or the first of `splits` that a VOC folder has."""
    if not where.exists():
        raise UserError(f"{where} does not exist.")
    if where.is_dir():
        lists = [path for split in splits if (path := where / "ImageSets" / "Main" / f"{split}.txt").exists()]
        pictures = _read_voc(where, lists[0] if lists else None)
    else:
        pictures = (
            _read_coco(where) if where.suffix.lower() == ".json" else _read_voc(where.absolute().parents[2], where)
        )
    if not any(picture.objects for picture in pictures):
        raise UserError(f"{where} holds no boxes.")
    return pictures


def _has_area(found: dict[str, Any]) -> bool:
    """Real files hold boxes of zero width, which detectors refuse."""
    return min(found["bbox"][2:]) > 0


def _read_voc(root: Path, listing: Path | None) -> list[Annotated]:
    if not ((root / "Annotations").is_dir() and (root / "JPEGImages").is_dir()):
        raise UserError(
            f"{root} is not in Pascal VOC's layout (Annotations, JPEGImages). For COCO, give the JSON file."
        )
    files = {
        name.rpartition(".")[0]: root / "JPEGImages" / name for name in walk(str(root / "JPEGImages"), is_image_name)
    }
    pictures = []
    for key in [line.strip() for line in read_text(listing).splitlines() if line.strip()] if listing else files:
        xml = root / "Annotations" / f"{key}.xml"
        if key not in files:
            raise UserError(f"{listing} names {key!r}, which is not in {root / 'JPEGImages'}.")
        try:
            objects = [_voc_object(entry) for entry in ElementTree.parse(xml).findall("object")]
        except (OSError, ElementTree.ParseError, ValueError) as error:
            raise UserError(f"Cannot read {xml}: {getattr(error, 'strerror', None) or error}.") from error
        pictures.append(Annotated(files[key], list(filter(_has_area, objects))))
    return pictures


def _voc_object(entry: ElementTree.Element) -> dict[str, Any]:
    left, top, right, bottom = (
        float(entry.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")
    )
    difficult = entry.findtext("difficult", "0").strip() == "1"  # neither taught nor counted, like a crowd
    return {
        "name": entry.findtext("name", "").strip(),
        "bbox": [left, top, right - left, bottom - top],
        "iscrowd": int(difficult),
    }


def _read_coco(path: Path) -> list[Annotated]:
    try:
        content = json.loads(read_text(path))
        names = {category["id"]: category["name"] for category in content["categories"]}
        objects: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in content["images"]}
        for found in filter(_has_area, content["annotations"]):
            objects[found["image_id"]].append({"iscrowd": 0, **found, "name": names[found["category_id"]]})
        files = {image["id"]: image["file_name"].replace("\\", "/") for image in content["images"]}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a COCO annotation file: {type(error).__name__} {error}.") from error
    split, here = path.stem.rpartition("_")[2], path.absolute().parent
    folders = [
        base / name for base in (here, here.parent) for name in ("", split, "images", f"images/{split}", "JPEGImages")
    ]
    first = next(iter(files.values()), "")
    folder = next((folder for folder in folders if (folder / first).is_file()), None)
    if folder is None:
        raise UserError(
            f"Cannot find {first!r} beside {path}, or in a folder named images or {split} next to or above it."
        )
    return [Annotated(folder / name, objects[key]) for key, name in files.items()]
