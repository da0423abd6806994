"""COCO's mean average precision, with intervals. pycocotools matches detections with objects."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.errors import import_extra
from . import intervals
from .annotations import Annotated, CocoObject
from .intervals import Estimate

INSTALL = "pip install pycocotools"
coco = import_extra("pycocotools.coco", INSTALL)
coco_eval = import_extra("pycocotools.cocoeval", INSTALL)
coco_mask = import_extra("pycocotools.mask", INSTALL)

RECALLS = np.linspace(0, 1, 101)
THRESHOLDS = {"map": slice(None), "map50": slice(0, 1), "map75": slice(5, 6)}  # among the IoUs 0.5, 0.55, …, 0.95
RESAMPLES = 200


class Matcher(coco_eval.COCOeval):  # type: ignore[name-defined]
    """Adds VOC's rule: a detection is ignored only if the object that it overlaps most, by IoU, is difficult.

    Difficult objects are passed as crowds, which are not counted and may be found many times. But a crowd's overlap
    is the share of the detection that lies inside it, which would excuse any small false detection there.
    """

    def computeIoU(self, image: int, category: int) -> NDArray[np.float64]:
        overlaps = super().computeIoU(image, category)
        objects = self._gts[image, category]
        difficult = np.array([bool(each.get("difficult")) for each in objects])
        if not len(overlaps) or not difficult.any():
            return overlaps
        detections = sorted(self._dts[image, category], key=lambda each: -each["score"])[: len(overlaps)]
        field = "bbox" if self.params.iouType == "bbox" else "segmentation"
        crowds = [int(each["iscrowd"] and not each.get("difficult")) for each in objects]
        overlaps = coco_mask.iou([each[field] for each in detections], [each[field] for each in objects], crowds)
        nearest_is_difficult = difficult[overlaps.argmax(1)]
        return overlaps * (nearest_is_difficult[:, None] == difficult)


class RankedDetections:
    """One class's detections in all pictures, best first, from pycocotools' matches for each picture."""

    def __init__(self, matches: Sequence[Mapping[str, Any]], pictures: int) -> None:
        order = np.argsort([-score for each in matches for score in each["dtScores"]], kind="stable")
        matched = np.concatenate([each["dtMatches"] for each in matches], 1)[:, order] > 0
        ignored = np.concatenate([each["dtIgnore"] for each in matches], 1)[:, order] > 0
        self._counted = ~ignored  # (thresholds, detections)
        self._right = matched & ~ignored
        self._pictures = np.array([each["image_id"] for each in matches for _ in each["dtScores"]], int)[order]
        self._objects = np.zeros(pictures)
        for each in matches:
            self._objects[each["image_id"]] = np.count_nonzero(each["gtIgnore"] == 0)

    def average_precisions(self, repeats: NDArray[np.int64]) -> NDArray[np.float64] | None:
        """At each IoU threshold, with each picture taken that many times. None if they hold no such object."""
        objects = self._objects @ repeats
        if not objects:
            return None
        weights = repeats[self._pictures]
        averages = []
        for right, counted in zip(self._right, self._counted, strict=True):
            hits = np.cumsum(weights[right])
            precisions = hits / np.maximum(np.cumsum(weights * counted)[right], 1)
            best_later = np.maximum.accumulate(precisions[::-1])[::-1]
            reached = np.searchsorted(hits / objects, RECALLS)
            averages.append(np.append(best_later, 0)[reached].mean())
        return np.array(averages)


def _matches(
    truth: list[Annotated], sizes: list[tuple[int, int]], found: list[CocoObject], numbers: dict[str, int], kind: str
) -> list[Mapping[str, Any]]:
    objects: list[CocoObject] = []
    for image, picture in enumerate(truth):
        for each in picture.objects:
            identity = {"id": len(objects) + 1, "image_id": image, "category_id": numbers[each["name"]]}
            objects.append(each | identity | {"area": 1, "iscrowd": int(not is_counted(each))})
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools narrates
        wanted = coco.COCO()
        wanted.dataset = {
            "info": {},
            "images": [{"id": image, "height": height, "width": width} for image, (height, width) in enumerate(sizes)],
            "categories": [{"id": number} for number in numbers.values()],
            "annotations": objects,
        }
        wanted.createIndex()
        matcher = Matcher(wanted, wanted.loadRes(found) if found else coco.COCO(), kind)
        matcher.params.areaRng = matcher.params.areaRng[:1]  # objects of all sizes together
        matcher.evaluate()
    return [each for each in matcher.evalImgs if each is not None]


def is_counted(found: CocoObject) -> bool:
    """Crowds and difficult objects are neither taught nor counted."""
    return not (found["iscrowd"] or found.get("difficult"))


def mean_average_precision(
    truth: list[Annotated], sizes: list[tuple[int, int]], found: list[CocoObject], numbers: dict[str, int], kind: str
) -> dict[str, Estimate]:
    """In percent, over IoU thresholds 0.5 to 0.95, and at 0.5 and 0.75. `kind` is bbox or segm."""
    by_class = defaultdict(list)
    for match in _matches(truth, sizes, found, numbers, kind):
        by_class[match["category_id"]].append(match)
    rankings = [RankedDetections(matches, len(truth)) for matches in by_class.values()]

    def scores(pictures: NDArray[np.int64]) -> dict[str, float]:
        repeats = np.bincount(pictures, minlength=len(truth))
        averages = [ranking.average_precisions(repeats) for ranking in rankings]
        table = np.array([row for row in averages if row is not None])
        if not len(table):
            return dict.fromkeys(THRESHOLDS, np.nan)
        return {name: 100 * table[:, columns].mean() for name, columns in THRESHOLDS.items()}

    return intervals.bootstrap_several(scores, len(truth), RESAMPLES)
