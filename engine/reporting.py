"""Gathering what a run's report shows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from ..common.devices import default_device
from ..common.errors import UserError
from ..common.ownership import RECORD_FILE
from ..common.urls import Url, as_path
from ..evaluation import figures, report
from ..evaluation.features import untrained_baseline
from ..evaluation.figures import Series
from ..evaluation.intervals import Estimate, readable, share
from ..evaluation.pairs import NoScore, Sides
from ..evaluation.standings import Scored, Standing, embed_sides, relations, standings
from ..evaluation.view_sheet import view_sheet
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
SCORED = 10_000  # images on each side, at most
TRAINED = "trained"
SOURCE = "the source weights"
RANDOM = "random weights"
NO_LABELS = (
    "Without labels, viewmill cannot know how good the result is. Five labelled images of each class would show a "
    "large change: give them to `viewmill compare`. Until then, go by RankMe and the neighbours."
)
START_KEPT = "Training made the weights worse on labelled images, so the run handed over the source weights."
Sections = dict[str, object]  # the variables of the page's template


class ImageRun(NamedTuple):
    encoder: ImageEncoder
    dataset: Dataset
    device: torch.device


def report_page(run: Path, data: Paths | None = None, val: Path | None = None) -> str:
    """Of a finished or a running run. `data` and `val` say where its data is now, if that has moved."""
    record = read_record(run)
    metrics = read_metrics(run)
    with described_by(run / RECORD_FILE):
        summary = _summary(record, metrics[-1]["step"] if metrics else 0)
    sections: Sections = {
        "subject": "The run",
        "summary": summary,
        **report.curve_sections({run.name: run_series(run)}),
        **_time_sections(run, record),
    }
    if (run / "config.yaml").exists():
        sections["settings"] = (run / "config.yaml").read_text(encoding="utf-8", errors="backslashreplace")
    if (run / "pictures.png").exists():
        sections["pictures"] = figures.inline(Image.open(run / "pictures.png"))

    # On data that is given anew, the run's own verdict may not hold.
    rows = [] if data or val else _recorded_standings(record)
    alarms = [row["alarm"] for row in metrics if "alarm" in row]
    if record.verdict and record.verdict.kept == "start":
        alarms.insert(0, START_KEPT)
    if "loader" in record.settings:  # only runs on images have one
        try:
            images = _open_images(run, record, data, val)
            sections |= _picture_sections(run, record, images)
            rows, sections["sides"] = _measured_standings(record, images, rows)
        except NoScore as reason:
            sections["verdict"] = str(reason)
        except UserError as error:
            if data or val:
                raise
            sections["missing"] = f"Views, neighbours and the map are left out. {error}"
    if rows:
        sections["verdict"] = f"The trained weights are {relations(rows)}."
    scores = _other_scores(run, record, rows)
    return report.render(name=run.resolve().name, standings=rows, alarms=alarms, scores=scores, **sections)


def run_series(run: Path) -> dict[str, Series]:
    """The curves of a run's metrics. The scores before training are their first points."""
    record = read_record(run)
    rows = read_metrics(run)
    if not record.first_step:  # a run that was trained further has logged that step
        rows.insert(0, {"step": 0, **record.starting_scores})
    return report.series_of(rows)


def _other_scores(run: Path, record: RunRecord, rows: Sequence[Standing]) -> dict[str, dict[str, str]]:
    """The run's own scores and those of `eval`, without any that the page has shown before."""
    results: dict[str, Mapping[str, object]] = {
        "Before training": record.starting_scores,
        "After training": record.scores,
        **{f"eval {kind}": flattened(result) for kind, result in read_evaluations(run).items()},
    }
    shown = {f"top1 {row.top1}" for row in rows} | {f"balanced_top1 {row.balanced_top1}" for row in rows}
    tables = {}
    for title, result in results.items():
        texts = readable(result)
        is_knn = title == "eval knn" or "knn_top1" in result
        scores = {name: f"{name.removeprefix('knn_')} {text}" for name, text in texts.items() if "top1" in name}
        repeated = [name for name, score in scores.items() if is_knn and score in shown]
        if texts and (not repeated or len(repeated) < len(scores)):
            tables[title] = {name.replace("_", " "): text for name, text in texts.items() if name not in repeated}
        elif title == "eval knn":
            tables[title] = {"scores": "the same as above"}
        if title == "After training":
            shown.update(scores.values())
    return tables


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
    given = as_path(path).expanduser()
    return given if isinstance(given, Url) else Path(record.directory, given)


def recorded_paths(run: Path, record: RunRecord) -> tuple[list[Path], Path | None]:
    """The run's data, and its validation set."""
    with described_by(run / RECORD_FILE):
        val = record.settings["val"]
        data = [_as_launched(record, path) for path in _data_paths(record)]
        return data, _as_launched(record, val) if val else None


def _open_images(run: Path, record: RunRecord, data: Paths | None, val: Path | None) -> ImageRun:
    recorded_data, recorded_val = recorded_paths(run, record)
    encoder = load_image_encoder(run)
    dataset = open_dataset(data or recorded_data, val or recorded_val)
    encoder.preprocessing = encoder.preprocessing.for_data(dataset.train)
    return ImageRun(encoder, dataset, default_device())


def _picture_sections(run: Path, record: RunRecord, images: ImageRun) -> Sections:
    encoder, dataset, device = images
    with described_by(run / RECORD_FILE):
        views = [View(**view) for view in record.settings["views"].values()]
        seed = int(record.settings["seed"])
    source = dataset.train
    feed = ImageFeed(source, views, encoder.preprocessing, device, loading=Loading(resident=False, max_bad_share=1))
    order = Order(len(source), min(SHOWN_IMAGES, len(source)), seed)
    sheet = view_sheet(feed, order, list(record.settings["views"]))
    names = []
    for image in order.ids(0).tolist():
        remark = " is a bad file, so another stands in" if image in feed.reader.bad else ""
        names.append(source.name(image) + remark)
    sections: Sections = {"views": figures.inline(sheet), "view_names": names}
    sections["account"] = dataset.account().splitlines()
    return sections | report.feature_sections(encoder, source, device)


def _recorded_standings(record: RunRecord) -> list[Standing]:
    """From the verdict that the run reached, if it had labels and something to compare with."""
    if record.verdict is None:
        return []
    references = {SOURCE: record.verdict.start, "the teacher": record.verdict.teacher}
    rows: list[Standing] = []
    for role, lead in references.items():
        if lead is None:
            continue
        with described_by(RECORD_FILE):
            if not rows:
                rows.append(Standing(TRAINED, _accuracy(lead.score, lead.samples)))
            rows.append(Standing(f"{role} ({lead.name})", _accuracy(lead.reference, lead.samples), lead=lead))
    return rows


def _accuracy(percent: float, samples: int) -> Estimate:
    return share(round(percent * samples / 100), samples).percent()


def _measured_standings(record: RunRecord, images: ImageRun, recorded: list[Standing]) -> tuple[list[Standing], Sides]:
    """What the run has recorded is not measured again."""
    trained, dataset, device = images
    pair = scored_on(dataset.train, dataset.val)
    if pair is None:
        raise NoScore(NO_LABELS)
    encoders = {} if recorded else {TRAINED: trained, **_source_weights(record, trained)}
    encoders[RANDOM] = untrained_baseline(trained, dataset.train, device)
    scored = {}
    for name, encoder in encoders.items():
        bank, val = embed_sides(name, encoder, pair, device, SCORED)
        scored[name] = Scored.of(bank, val, encoder)
    return [*recorded, *standings(scored)], pair.sides(trained, device, SCORED)


def _source_weights(record: RunRecord, trained: ImageEncoder) -> dict[str, ImageEncoder]:
    with described_by(RECORD_FILE):
        backbone = record.settings["backbone"]
        start = starting_weights(record.settings["weights"], backbone)
        local = _as_launched(record, start or "")
    if not start:
        return {}
    where = local if local.exists() else start
    return {f"{SOURCE} ({start})": load_image_encoder(where, trained.preprocessing, backbone)}
