"""The parts of a self-contained HTML page about a run, or about several models."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import Source
from ..pipelines.randomness import sample_ids
from . import figures
from .features import Ids, at_size, centre_batches, embed
from .figures import Series
from .intervals import is_detail
from .knn import nearest
from .pictures import displayable

MAPPED = 1500  # images, at most
QUERIES = 6
NEIGHBOURS = 6
SHOWN_SIDE = 112
NOT_CURVES = ("step", "epoch", "skipped", "knn_k", "knn_shared_images", "knn_bad_files")
# These come first. The other curves are folded away.
MAIN_CURVES = {
    "knn_top1": "held-out kNN accuracy (%)",
    "loss": "loss",
    "rankme": "RankMe",
    "lidar": "LiDAR",
    "online_probe": "linear probe on training views (%)",
    "spread": "spread (0 means collapse)",
    "effective_rank": "effective rank",
}
Row = Mapping[str, object]  # of metrics.jsonl


class Shown(NamedTuple):
    name: str
    picture: str


def series_of(metrics: Sequence[Row]) -> dict[str, Series]:
    """Each metric that has two readings or more, with its intervals if it has any."""
    points = defaultdict(list)
    for row in metrics:
        for name, value in row.items():
            if _is_number(value) and name not in NOT_CURVES and not is_detail(name, row):
                bounds = [row.get(f"{name}_{end}") for end in ("low", "high")]
                points[name].append([row["step"], value, *(bound if _is_number(bound) else value for bound in bounds)])
    return {name: Series(*np.array(rows, float).T) for name, rows in points.items() if len(rows) > 1}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def curve_sections(runs: Mapping[str, Mapping[str, Series]], only_main: bool = False) -> dict[str, object]:
    """A chart for each metric, with a line for each run."""

    def chart(metric: str) -> str:
        return figures.curve({run: series.get(metric) for run, series in runs.items()})

    metrics = dict.fromkeys(metric for series in runs.values() for metric in series)
    others = [] if only_main else [metric for metric in metrics if metric not in MAIN_CURVES]
    return {
        "curves": {title: chart(metric) for metric, title in MAIN_CURVES.items() if metric in metrics},
        "other_curves": {metric.replace("_", " "): chart(metric) for metric in others},
    }


def shown(encoder: ImageEncoder, source: Source, ids: Ids, device: torch.device) -> list[Shown]:
    """The images as evaluation crops them, each with its file's name."""
    viewer = at_size(encoder, SHOWN_SIDE)
    pictures = []
    for readable, views in centre_batches(viewer, source, ids, device, len(ids)):
        for image, pixels in zip(readable.tolist(), displayable(views, encoder.preprocessing), strict=True):
            pictures.append(Shown(source.name(image), figures.inline(Image.fromarray(pixels))))
    return pictures


def spread_rows(count: int, wanted: int) -> Ids:
    return np.linspace(0, count - 1, min(wanted, count)).astype(np.int64)


def feature_sections(encoder: ImageEncoder, source: Source, device: torch.device) -> dict[str, object]:
    """Nearest neighbours and the map, on a sample of the data."""
    readable, features = embed(encoder, source, device, np.array(sample_ids(len(source), MAPPED)))
    ids = readable.cpu().numpy()
    if len(ids) <= NEIGHBOURS:
        return {}
    neighbours = neighbours_within(encoder, source, ids, features, QUERIES)
    points = figures.feature_map(features.cpu().numpy(), source.labels[ids], source.classes)
    return {"neighbours": neighbours, "map": points, "mapped": len(ids)}


def neighbours_within(
    encoder: ImageEncoder, source: Source, ids: Ids, features: Tensor, count: int
) -> list[list[Shown]]:
    """`count` of these images, each followed by the others that are nearest to it."""
    queries = spread_rows(len(ids), count)
    nearest_rows = nearest(features, features[queries], NEIGHBOURS + 1)[1].cpu().numpy()
    neighbours = []
    for query, rows in zip(queries, nearest_rows, strict=True):
        others = rows[rows != query][:NEIGHBOURS]
        neighbours.append(shown(encoder, source, ids[[query, *others]], features.device))
    return neighbours


def render(**sections: object) -> str:
    text = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(text)
    return template.render(**sections)
