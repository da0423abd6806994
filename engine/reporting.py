"""Gathering what a run's report shows."""

from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image

from ..common.devices import default_device
from ..common.errors import UserError
from ..common.ownership import RECORD_FILE
from ..evaluation import figures, report
from ..evaluation.features import untrained_baseline
from ..evaluation.intervals import readable
from ..evaluation.pairs import NoScore
from ..evaluation.pictures import view_sheet
from ..models.encoders.base import described_by
from ..models.encoders.images import ImageEncoder, load_image_encoder, starting_weights
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.loaders import Loading
from ..pipelines.images.sources import Dataset, open_dataset
from ..pipelines.images.sources.opening import Paths
from ..pipelines.images.views import View
from ..pipelines.order import Order
from .checkpoints import read_latest
from .recipes import flattened
from .run_record import RunRecord, read_evaluations, read_metrics, read_record
from .tasks.image_scores import scored_on
from .throughput import REMEDIES, limiting_stage

SHOWN_IMAGES = 6
Sections = dict[str, object]  # the variables of the page's template


def report_page(run: Path, data: Paths | None = None, val: Path | None = None) -> str:
    """Of a finished or a running run. `data` and `val` say where its data is now, if that has moved."""
    record = read_record(run)
    metrics = read_metrics(run)
    results: dict[str, Mapping[str, object]] = {
        "Before training": record.starting_scores,
        "After training": record.scores,
        **{f"eval {kind}": flattened(result) for kind, result in read_evaluations(run).items()},
    }
    with described_by(run / RECORD_FILE):
        summary = _summary(record, metrics[-1]["step"] if metrics else 0)
    sections: Sections = {
        "summary": summary,
        "scores": {title: readable(result) for title, result in results.items()},
        "alarms": [row["alarm"] for row in metrics if "alarm" in row],
        "curves": report.curves(metrics),
        **_time_sections(run, record),
    }
    if (run / "config.yaml").exists():
        sections["settings"] = (run / "config.yaml").read_text(encoding="utf-8", errors="backslashreplace")
    if (run / "pictures.png").exists():
        sections["pictures"] = figures.inline(Image.open(run / "pictures.png"))
    if "loader" in record.settings:  # only runs on images have one
        try:
            sections |= _image_sections(run, record, data, val)
        except UserError as error:
            if data or val:
                raise
            sections["missing"] = f"Views, neighbours and the map are left out. {error}"
    return report.render(name=run.resolve().name, **sections)


def _data_paths(record: RunRecord) -> list[str]:
    data = record.settings["data"]
    return data if isinstance(data, list) else [data]


def _summary(record: RunRecord, step: int) -> dict[str, str]:
    settings = record.settings
    return {
        "method": settings["method"]["name"],
        "backbone": settings["weights"] or settings["backbone"],
        "data": f"{', '.join(_data_paths(record))}, {record.data.samples:,} samples",
        "steps": f"{step:,} of {record.steps:,}",
        "batch size": settings["batch_size"],
        "hardware": f"{record.ranks} × {record.device}, {record.precision}",
        "loader": record.loader,
    }


def _time_sections(run: Path, record: RunRecord) -> Sections:
    seconds = record.seconds
    if not seconds:  # the run has not finished
        checkpoint = read_latest(run)
        seconds = checkpoint.values.get("seconds", {}) if checkpoint else {}
    stages = {stage: seconds[stage] for stage in REMEDIES if stage in seconds}
    if not stages:
        return {}
    limit = limiting_stage(stages)
    return {"time": figures.time_bars(seconds), "limit": f"The limit was the {limit} stage: {REMEDIES[limit]}."}


def _as_launched(record: RunRecord, path: str) -> Path:
    return Path(record.directory, Path(path).expanduser())


def _image_sections(run: Path, record: RunRecord, data: Paths | None, val: Path | None) -> Sections:
    settings = record.settings
    with described_by(run / RECORD_FILE):
        paths = data or [_as_launched(record, path) for path in _data_paths(record)]
        if val is None and settings["val"]:
            val = _as_launched(record, settings["val"])
        views = [View(**view) for view in settings["views"].values()]
        seed = int(settings["seed"])
    device = default_device()
    encoder = load_image_encoder(run)
    dataset = open_dataset(paths, val)
    source = dataset.train
    encoder.preprocessing = encoder.preprocessing.for_data(source)
    feed = ImageFeed(source, views, encoder.preprocessing, device, loading=Loading(resident=False, max_bad_share=1))
    sheet = view_sheet(feed, Order(len(source), min(SHOWN_IMAGES, len(source)), seed))
    sections: Sections = {"views": figures.inline(sheet), "account": dataset.account().splitlines()}
    try:
        sections |= _comparison(record, encoder, dataset, device)
    except NoScore as reason:
        sections["no_score"] = str(reason)
    return sections | report.feature_sections(encoder, source, device)


def _comparison(record: RunRecord, trained: ImageEncoder, dataset: Dataset, device: torch.device) -> Sections:
    pair = scored_on(dataset.train, dataset.val)
    if pair is None:
        return {}
    encoders = {"random weights": untrained_baseline(trained, dataset.train, device)}
    with described_by(RECORD_FILE):
        backbone = record.settings["backbone"]
        start = starting_weights(record.settings["weights"], backbone)
        local = _as_launched(record, start or "")
    if start:
        where = local if local.exists() else start
        encoders["source weights"] = load_image_encoder(where, trained.preprocessing, backbone)
    encoders["trained"] = trained
    return report.side_by_side(encoders, pair, device)
