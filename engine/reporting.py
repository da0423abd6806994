"""Gathering what a run's report shows."""

import json
from pathlib import Path
from typing import Any

from PIL import Image

from ..common.devices import default_device
from ..common.errors import UserError
from ..evaluation import figures, report
from ..evaluation.features import untrained_baseline
from ..evaluation.pictures import view_sheet
from ..models.encoders.images import load_image_encoder, starting_weights
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.loaders import Loading
from ..pipelines.images.sources import open_source
from ..pipelines.images.views import View
from ..pipelines.order import Order
from .checkpoints import read_latest
from .recipes import flattened
from .run_folder import read_evaluations, read_metrics
from .tasks.image_scores import scored_on
from .throughput import REMEDIES, limiting_stage

SHOWN_IMAGES = 6


def report_page(run: Path, data: Path | None = None, val: Path | None = None) -> str:
    """Of a finished or a running run. `data` and `val` say where its data is now, if that has moved."""
    if not (run / "run.json").is_file():
        raise UserError(f"{run} is not a run folder: it has no run.json.")
    record, metrics = json.loads((run / "run.json").read_text()), read_metrics(run)
    settings = record["settings"]
    seconds = record.get("seconds") or (read_latest(run) or ({}, {}))[1].get("seconds", {})
    sections: dict[str, Any] = {
        "summary": {
            "method": settings["method"]["name"],
            "backbone": settings["weights"] or settings["backbone"],
            "data": f"{settings['data']}, {record['data']['samples']:,} samples",
            "steps": f"{metrics[-1]['step'] if metrics else 0:,} of {record['steps']:,}",
            "batch size": settings["batch_size"],
            "hardware": f"{record['ranks']} × {record['device']}, {record['precision']}",
            "loader": record["loader"],
        },
        "scores": {"Before training": record.get("starting_scores"), "After training": record.get("scores")}
        | {f"eval {kind}": flattened(result) for kind, result in read_evaluations(run).items()},
        "alarms": [row["alarm"] for row in metrics if "alarm" in row],
        "curves": report.curves(metrics),
        "settings": (run / "config.yaml").read_text(encoding="utf-8"),
    }
    if seconds:
        limit = limiting_stage({stage: seconds[stage] for stage in REMEDIES if stage in seconds})
        sections |= {
            "time": figures.time_bars(seconds),
            "limit": f"The limit was the {limit} stage: {REMEDIES[limit]}.",
        }
    if (run / "pictures.png").exists():
        sections["pictures"] = figures.inline(Image.open(run / "pictures.png"))
    try:
        sections |= _image_sections(run, record, data, val) if "loader" in settings else {}
    except UserError as error:
        if data or val:
            raise
        sections["missing"] = f"Views, neighbours and the map are left out. {error}"
    return report.render(name=run.resolve().name, **sections)


def _image_sections(run: Path, record: dict[str, Any], data: Path | None, val: Path | None) -> dict[str, Any]:
    settings, device, encoder = record["settings"], default_device(), load_image_encoder(run)

    def as_launched(path: str) -> Path:
        return Path(record["directory"], Path(path).expanduser())

    source = open_source(data or as_launched(settings["data"]))
    views = [View(**view) for view in settings["views"].values()]
    feed = ImageFeed(source, views, encoder.preprocessing, device, loading=Loading(resident=False))
    sections: dict[str, Any] = {
        "views": figures.inline(view_sheet(feed, Order(len(source), min(SHOWN_IMAGES, len(source)), settings["seed"])))
    }
    val = val or (as_launched(settings["val"]) if settings["val"] else None)
    if pair := scored_on(source, open_source(val) if val else None):
        encoders = {"random weights": untrained_baseline(encoder, source, device)}
        if start := starting_weights(settings["weights"], settings["backbone"]):
            where = as_launched(start) if as_launched(start).exists() else start
            encoders["source weights"] = load_image_encoder(where, encoder.preprocessing, settings["backbone"])
        sections["compared"] = report.side_by_side(encoders | {"trained": encoder}, pair, device)
    return sections | report.feature_sections(encoder, source, device)
