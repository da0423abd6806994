"""One self-contained HTML page about a run."""

from importlib import resources
from typing import Any

import jinja2
import numpy as np
import torch

from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import Source
from ..pipelines.randomness import sample_ids
from . import figures
from .features import LabelledPair, centre_batches, embed
from .knn import knn_accuracy, nearest
from .pictures import contact_sheet, displayable

MAPPED, SCORED = 1500, 10_000  # images, at most
QUERIES, NEIGHBOURS = 6, 7
NOT_CURVES = ("step", "epoch", "skipped")


def curves(metrics: list[dict[str, Any]]) -> dict[str, str]:
    series: dict[str, list[tuple[int, float]]] = {}
    for row in metrics:
        for name, value in row.items():
            if isinstance(value, int | float) and name not in NOT_CURVES:
                series.setdefault(name, []).append((row["step"], value))
    return {name.replace("_", " "): figures.curve(*zip(*points, strict=True)) for name, points in series.items()}


def feature_sections(encoder: ImageEncoder, source: Source, device: torch.device) -> dict[str, Any]:
    """Nearest neighbours and the map, on a sample of the data."""
    ids, features = embed(encoder, source, device, np.array(sample_ids(len(source), MAPPED)))
    if len(ids) <= NEIGHBOURS:
        return {}
    queries = torch.linspace(0, len(ids) - 1, QUERIES).long()
    _, rows = nearest(features, features[queries], NEIGHBOURS + 1)
    shown = ids[rows].T.flatten().cpu().numpy()
    views = torch.cat([views for _, views in centre_batches(encoder, source, shown, device)])
    sheet = contact_sheet([displayable(column, encoder.preprocessing) for column in views.split(QUERIES)])
    points = figures.feature_map(features.cpu().numpy(), source.labels[ids.cpu().numpy()], source.classes)
    return {"neighbours": figures.inline(sheet), "map": points, "mapped": len(ids)}


def side_by_side(encoders: dict[str, ImageEncoder], pair: LabelledPair, device: torch.device) -> dict[str, float]:
    return {
        name: knn_accuracy(*pair.embed(encoder, device, SCORED), temperature=encoder.knn_temperature)
        for name, encoder in encoders.items()
    }


def render(**sections: Any) -> str:
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template).render(scored=SCORED, **sections)
