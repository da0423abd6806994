"""One self-contained HTML page about a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
import numpy as np
import torch

from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import Source
from ..pipelines.randomness import sample_ids
from . import figures
from .features import centre_batches, embed
from .intervals import is_detail, readable
from .knn import knn_scores, nearest
from .pairs import LabelledPair
from .pictures import contact_sheet, displayable

MAPPED = 1500  # images, at most
SCORED = 10_000  # images on each side, at most
QUERIES = 6
NEIGHBOURS = 7
NOT_CURVES = ("step", "epoch", "skipped", "knn_k", "knn_shared_images", "knn_bad_files")


def curves(metrics: Sequence[Mapping[str, float]]) -> dict[str, str]:
    steps = defaultdict(list)
    values = defaultdict(list)
    for row in metrics:
        for name, value in row.items():
            if isinstance(value, int | float) and name not in NOT_CURVES and not is_detail(name, row):
                steps[name].append(row["step"])
                values[name].append(value)
    return {name.replace("_", " "): figures.curve(steps[name], values[name]) for name in values}


def feature_sections(encoder: ImageEncoder, source: Source, device: torch.device) -> dict[str, object]:
    """Nearest neighbours and the map, on a sample of the data."""
    ids, features = embed(encoder, source, device, np.array(sample_ids(len(source), MAPPED)))
    if len(ids) <= NEIGHBOURS:
        return {}
    queries = torch.linspace(0, len(ids) - 1, QUERIES).long()
    _, rows = nearest(features, features[queries], NEIGHBOURS + 1)
    shown = ids[rows].T.flatten().cpu().numpy()
    views = torch.cat([views for _, views in centre_batches(encoder, source, shown, device, len(shown))])
    sheet = contact_sheet([displayable(column, encoder.preprocessing) for column in views.split(QUERIES)])
    points = figures.feature_map(features.cpu().numpy(), source.labels[ids.cpu().numpy()], source.classes)
    return {"neighbours": figures.inline(sheet), "map": points, "mapped": len(ids)}


def side_by_side(encoders: Mapping[str, ImageEncoder], pair: LabelledPair, device: torch.device) -> dict[str, object]:
    """The kNN scores of each encoder, all on the same images."""
    compared = {}
    for name, encoder in encoders.items():
        bank, val = pair.embed(encoder, device, SCORED)
        compared[name] = readable(knn_scores(bank, val, temperature=encoder.knn_temperature))
    return {"compared": compared, "sides": pair.sides(encoder, device, SCORED)}


def render(**sections: object) -> str:
    text = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(text)
    return template.render(**sections)
