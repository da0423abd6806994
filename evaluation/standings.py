"""Several encoders' kNN scores on the same images, each set against one of them, and the verdict in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..common.errors import UserError
from ..models.encoders.images import ImageEncoder
from .accuracy import balanced_accuracy
from .features import Labelled
from .intervals import Estimate, share
from .knn import knn_predict, suitable_k
from .pairs import LabelledPair
from .verdict import RELATIONS, Comparison, compare


@dataclass(frozen=True)
class Standing:
    """A row of the table. `lead` compares the table's first row with this one."""

    name: str
    top1: Estimate
    balanced_top1: Estimate | None = None
    lead: Comparison | None = None


@dataclass(frozen=True)
class Scored:
    """Which validation images an encoder's kNN gets right."""

    hits: Tensor
    labels: Tensor

    @classmethod
    def of(cls, bank: Labelled, val: Labelled, encoder: ImageEncoder) -> "Scored":
        predicted = knn_predict(bank, val.features, suitable_k(bank.labels), encoder.knn_temperature)
        return cls((predicted == val.labels).cpu(), val.labels.cpu())


def embed_sides(
    name: str, encoder: ImageEncoder, pair: LabelledPair, device: torch.device, samples: int | None = None
) -> tuple[Labelled, Labelled]:
    """Every encoder must read all of the images that the first one read, or the scores could not be paired."""
    bank, val = pair.embed(encoder, device, samples)
    sides = pair.sides(encoder, device, samples)
    if len(bank.labels) < len(sides.bank) or len(val.labels) < len(sides.val):
        raise UserError(f"{name} takes {encoder.preprocessing.format} images, and cannot read all that the others do.")
    return bank, val


def standings(scored: Mapping[str, Scored]) -> list[Standing]:
    """In the order given. The first is compared with each of the others."""
    first = next(iter(scored.values()))
    return [
        Standing(
            name,
            share(int(each.hits.sum()), len(each.hits)).percent(),
            balanced_accuracy(each.hits, each.labels).percent(),
            None if each is first else compare(name, first.hits, each.hits),
        )
        for name, each in scored.items()
    ]


def relations(rows: Sequence[Standing]) -> str:
    """How the first row stands, such as "better than a and b, and level with c"."""
    phrases = []
    for outcome, relation in RELATIONS.items():
        names = [row.name for row in rows if row.lead and row.lead.outcome == outcome]
        if names:
            phrases.append(f"{relation} {_listed(names)}")
    return ", and ".join(phrases)


def _listed(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
