"""`viewmill compare`: runs and public models, scored on the same images."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ..common.errors import UserError
from ..common.ownership import is_run_folder
from ..common.progress import say
from ..evaluation import report
from ..evaluation.features import Labelled
from ..evaluation.intervals import Result
from ..evaluation.knn import nearest
from ..evaluation.pairs import LabelledPair, Sides
from ..evaluation.standings import Scored, Standing, embed_sides, relations, standings
from ..models.encoders.base import WEIGHTS_FILE
from ..models.encoders.images import ImageEncoder, load_image_encoder
from ..models.encoders.loading import domain_of
from ..models.encoders.public import is_public
from ..pipelines.images.sources import Dataset, open_dataset
from .reporting import recorded_paths, run_series
from .run_record import read_record

QUERIES = 3


class Entry(NamedTuple):
    """What is kept of a model once it is scored."""

    scored: Scored
    weights: str
    size: int
    parameters: int
    neighbours: list[list[report.Shown]]


class Compared(NamedTuple):
    """Best first."""

    standings: list[Standing]
    entries: dict[str, Entry]
    sides: Sides
    dataset: Dataset

    def verdict(self) -> str:
        best = self.standings[0].name
        if len(self.standings) == 1:
            return f"{best} is the only model given, so there is nothing to compare it with."
        return f"{best} scores highest. It is {relations(self.standings)}."

    def as_json(self) -> Result:
        return {"verdict": self.verdict(), "models": list(map(self._row, self.standings)), **self.sides.counts()}

    def _row(self, standing: Standing) -> Result:
        entry = self.entries[standing.name]
        row: Result = {"name": standing.name, "weights": entry.weights, **standing.top1.named("top1")}
        if standing.balanced_top1:
            row |= standing.balanced_top1.named("balanced_top1")
        lead = standing.lead.model_dump(include={"outcome", "difference", "low", "high"}) if standing.lead else None
        return row | {"size": entry.size, "parameters": entry.parameters, "lead_of_best": lead}

    def page(self) -> str:
        summary = {
            name: f"{entry.weights}: {entry.parameters / 1e6:.1f} million parameters, at {entry.size} px"
            for name, entry in self.entries.items()
        }
        dataset = self.dataset
        summary["bank"] = f"{dataset.train.path} ({dataset.train_name})"
        summary["scored on"] = f"{dataset.val.path} ({dataset.val_name})" if dataset.val else "a held-out fifth of it"
        series = {name: run_series(run) for name, run in _runs(list(self.entries)).items()}
        return report.render(
            name="Comparison",
            verdict=self.verdict(),
            standings=self.standings,
            sides=self.sides,
            subject="Models and data",
            summary=summary,
            account=self.dataset.account().splitlines(),
            neighbours_by_model={name: entry.neighbours for name, entry in self.entries.items()},
            **report.curve_sections(series, only_main=True),
        )


def compare_models(
    names: Sequence[str],
    data: Sequence[Path] | None,
    val: Sequence[Path] | None,
    size: int | None,
    device: torch.device,
) -> Compared:
    """One model is in memory at a time. Without `data`, the images are those of the first run."""
    for name in names:
        if domain_of(name) != "images":
            raise UserError(f"`compare` is for images, and {name} is an encoder of {domain_of(name)}. Use `eval`.")
    dataset = _open_dataset(names, data, val)
    say(dataset.account())
    pair = _labelled_pair(dataset)
    entries = {}
    for name in dict.fromkeys(names):
        say(f"Scoring {name}.")
        encoder = load_image_encoder(name, size=size)
        encoder.preprocessing = encoder.preprocessing.for_data(pair.train)
        entries[name] = _score(name, encoder, pair, device)
        sides = pair.sides(encoder, device)
        del encoder
    ranked = dict(sorted(entries.items(), key=lambda item: -int(item[1].scored.hits.sum())))
    return Compared(standings({name: entry.scored for name, entry in ranked.items()}), ranked, sides, dataset)


def _runs(names: Sequence[str]) -> dict[str, Path]:
    folders = {name: Path(name).expanduser() for name in names}
    return {name: folder for name, folder in folders.items() if is_run_folder(folder)}


def _open_dataset(names: Sequence[str], data: Sequence[Path] | None, val: Sequence[Path] | None) -> Dataset:
    if data:
        return open_dataset(data, val)
    run = next(iter(_runs(names).values()), None)
    if run is None:
        raise UserError("Give labelled images with --data: none of the models is a run, whose own could be used.")
    recorded_data, recorded_val = recorded_paths(run, read_record(run))
    say(f"Using the data of {run}.")
    return open_dataset(recorded_data, val or recorded_val)


def _labelled_pair(dataset: Dataset) -> LabelledPair:
    if dataset.val is not None and len(dataset.train.classes) < 2:
        return LabelledPair(dataset.val, None)
    return LabelledPair(dataset.train, dataset.val)


def _score(name: str, encoder: ImageEncoder, pair: LabelledPair, device: torch.device) -> Entry:
    bank, val = embed_sides(name, encoder, pair, device)
    return Entry(
        Scored.of(bank, val, encoder),
        _weights_of(name),
        encoder.preprocessing.size,
        sum(parameter.numel() for parameter in encoder.backbone.parameters()),
        _neighbours(encoder, pair, bank, val, device),
    )


def _weights_of(name: str) -> str:
    path = Path(name).expanduser()
    if is_public(name):
        return "public model"
    if not path.is_dir():
        return name
    return str(path / WEIGHTS_FILE) if (path / WEIGHTS_FILE).exists() else f"the latest checkpoint in {name}"


def _neighbours(
    encoder: ImageEncoder, pair: LabelledPair, bank: Labelled, val: Labelled, device: torch.device
) -> list[list[report.Shown]]:
    sides = pair.sides(encoder, device)
    queries = report.spread_rows(len(sides.val), QUERIES)
    nearest_rows = nearest(bank.features, val.features[queries], report.NEIGHBOURS)[1].cpu().numpy()
    shown_queries = report.shown(encoder, pair.val, sides.val[queries], device)
    return [
        [query, *report.shown(encoder, pair.train, sides.bank[rows], device)]
        for query, rows in zip(shown_queries, nearest_rows, strict=True)
    ]
