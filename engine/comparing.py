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
from ..evaluation.label_free import LabelFreeScores, embed_sample, sample_size
from ..evaluation.pairs import LabelledPair, Sides
from ..evaluation.standings import Scored, Standing, embed_sides, relations, standings
from ..models.encoders.base import WEIGHTS_FILE
from ..models.encoders.images import ImageEncoder, load_image_encoder
from ..models.encoders.loading import domain_of
from ..models.encoders.public import is_public
from ..pipelines.images.sources import Dataset, Source, open_dataset
from .reporting import recorded_paths, run_series
from .run_record import read_record

QUERIES = 3
EXTRA_PASSES = 0.5  # beside kNN, the scores without labels may add this share to its passes through the network


class Entry(NamedTuple):
    """What is kept of a model once it is scored."""

    scored: Scored | None  # by kNN, if there are labels
    label_free: LabelFreeScores
    weights: str
    size: int
    parameters: int
    neighbours: list[list[report.Shown]]


class Compared(NamedTuple):
    """Best first. Without labels there are no standings or sides, and the order is that of RankMe."""

    standings: list[Standing]
    entries: dict[str, Entry]
    sides: Sides | None
    dataset: Dataset

    def verdict(self) -> str:
        best = next(iter(self.entries))
        if len(self.entries) == 1:
            return f"{best} is the only model given, so there is nothing to compare it with."
        if self.standings:
            return f"{best} scores highest. It is {relations(self.standings)}."
        by_lidar = max(self.entries, key=lambda name: self.entries[name].label_free.lidar)
        leaders = "RankMe and LiDAR" if by_lidar == best else f"RankMe, and {by_lidar} the highest LiDAR"
        return f"Without labels, viewmill cannot know which model is best. {best} has the highest {leaders}."

    def caveat(self) -> str:
        """On the scores that need no labels."""
        widths = {entry.label_free.width for entry in self.entries.values()}
        if len(widths) > 1:
            return "These models' features differ in width, so their RankMe and LiDAR cannot be compared."
        return "RankMe and LiDAR show a collapse, but are only weak hints of quality, even among runs of one method."

    def as_json(self) -> Result:
        models = [self._row(name) for name in self.entries]
        for row, standing in zip(models, self.standings, strict=False):
            row |= _knn_row(standing)
        counts = self.sides.counts() if self.sides else {}
        return {"verdict": self.verdict(), "caveat": self.caveat(), "models": models, **counts}

    def _row(self, name: str) -> Result:
        entry = self.entries[name]
        about: Result = {"name": name, "weights": entry.weights, "size": entry.size, "parameters": entry.parameters}
        return about | entry.label_free.named() | {"width": entry.label_free.width}

    def page(self) -> str:
        summary = {
            name: f"{entry.weights}: {entry.parameters / 1e6:.1f} million parameters, at {entry.size} px"
            for name, entry in self.entries.items()
        }
        dataset = self.dataset
        summary["bank" if self.standings else "data"] = f"{dataset.train.path} ({dataset.train_name})"
        if self.standings:
            held_out = f"{dataset.val.path} ({dataset.val_name})" if dataset.val else "a held-out fifth of it"
            summary["scored on"] = held_out
        series = {name: run_series(run) for name, run in _runs(list(self.entries)).items()}
        return report.render(
            name="Comparison",
            verdict=self.verdict(),
            standings=self.standings,
            sides=self.sides,
            label_free={name: entry.label_free for name, entry in self.entries.items()},
            caveat=self.caveat(),
            subject="Models and data",
            summary=summary,
            account=self.dataset.account().splitlines(),
            neighbours_by_model={name: entry.neighbours for name, entry in self.entries.items()},
            **report.curve_sections(series, only_main=True),
        )


def _knn_row(standing: Standing) -> Result:
    row: Result = {**standing.top1.named("top1")}
    if standing.balanced_top1:
        row |= standing.balanced_top1.named("balanced_top1")
    lead = standing.lead.model_dump(include={"outcome", "difference", "low", "high"}) if standing.lead else None
    return row | {"lead_of_best": lead}


def compare_models(
    names: Sequence[str],
    data: Sequence[Path] | None,
    val: Sequence[Path] | None,
    size: int | None,
    device: torch.device,
    samples: int | None = None,
) -> Compared:
    """One model is in memory at a time. Without `data`, the images are those of the first run.

    `samples` is the number of images for the scores that need no labels.
    """
    for name in names:
        if domain_of(name) != "images":
            raise UserError(f"`compare` is for images, and {name} is an encoder of {domain_of(name)}. Use `eval`.")
    dataset = _open_dataset(names, data, val)
    say(dataset.account())
    pair = _labelled_pair(dataset)
    entries = {}
    sides = None
    for name in dict.fromkeys(names):
        say(f"Scoring {name}.")
        encoder = load_image_encoder(name, size=size)
        encoder.preprocessing = encoder.preprocessing.for_data(pair.train if pair else dataset.train)
        entries[name] = _score(name, encoder, dataset.train, pair, device, samples)
        sides = pair.sides(encoder, device) if pair else None
        del encoder
    ranked = dict(sorted(entries.items(), key=lambda item: -_merit(item[1])))
    scored = {name: entry.scored for name, entry in ranked.items() if entry.scored}
    return Compared(standings(scored) if scored else [], ranked, sides, dataset)


def _merit(entry: Entry) -> float:
    return int(entry.scored.hits.sum()) if entry.scored else entry.label_free.rankme


def _runs(names: Sequence[str]) -> dict[str, Path]:
    folders = {name: Path(name).expanduser() for name in names}
    return {name: folder for name, folder in folders.items() if is_run_folder(folder)}


def _open_dataset(names: Sequence[str], data: Sequence[Path] | None, val: Sequence[Path] | None) -> Dataset:
    if data:
        return open_dataset(data, val)
    run = next(iter(_runs(names).values()), None)
    if run is None:
        raise UserError("Give images with --data: none of the models is a run, whose own could be used.")
    recorded_data, recorded_val = recorded_paths(run, read_record(run))
    say(f"Using the data of {run}.")
    return open_dataset(recorded_data, val or recorded_val)


def _labelled_pair(dataset: Dataset) -> LabelledPair | None:
    if len(dataset.train.classes) > 1:
        return LabelledPair(dataset.train, dataset.val)
    return None if dataset.val is None else LabelledPair(dataset.val, None)


def _score(
    name: str,
    encoder: ImageEncoder,
    train: Source,
    pair: LabelledPair | None,
    device: torch.device,
    samples: int | None,
) -> Entry:
    if pair is None:
        scored = None
        sample = embed_sample(encoder, train, device, samples)
        neighbours = report.neighbours_within(encoder, train, sample.ids, sample.features, QUERIES)
    else:
        bank, val = embed_sides(name, encoder, pair, device)
        scored = Scored.of(bank, val, encoder)
        neighbours = _neighbours(encoder, pair, bank, val, device)
        passes = int(EXTRA_PASSES * (len(bank.labels) + len(val.labels)))
        sample = embed_sample(encoder, train, device, samples or sample_size(encoder, passes))
    parameters = sum(parameter.numel() for parameter in encoder.backbone.parameters())
    return Entry(scored, sample.scores(), _weights_of(name), encoder.preprocessing.size, parameters, neighbours)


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
