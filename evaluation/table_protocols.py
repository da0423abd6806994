"""`viewmill eval` on text, graphs and interactions. Each imports only its own libraries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..common.errors import UserError


def sts(where: str, data: Path, device: torch.device, pooling: Any = None) -> dict[str, Any]:
    from ..models.encoders.text import load_text_encoder
    from ..pipelines.text.files import TextFile
    from .text_scores import Pairs

    pairs, encoder = Pairs.read(TextFile(data)), load_text_encoder(where, pooling)
    scores = {"spearman": pairs.score(encoder, device), "word_overlap": pairs.word_overlap()}
    return scores | {"pairs": len(pairs.scores), "pooling": encoder.backbone.pooling}


def probe(where: str, data: Path, val: Path | None, device: torch.device, pooling: Any = None) -> dict[str, Any]:
    from ..models.encoders.text import load_text_encoder
    from ..pipelines.text.files import TextFile
    from . import text_scores

    if val and val.resolve() == data.resolve():
        raise UserError("--val is the same as --data, so the probe would be scored on what it learnt. Leave --val out.")
    train, test = TextFile(data), TextFile(val) if val else None
    return text_scores.probe(load_text_encoder(where, pooling), train, test, device)


def folds(where: str, data: Path, device: torch.device, labels: Path | None = None, seed: int = 0) -> dict[str, Any]:
    from ..models.encoders.graphs import load_graph_encoder
    from ..pipelines.graphs.files import read_graphs
    from .folds import score_folds

    file, encoder = read_graphs(data, labels), load_graph_encoder(where)
    trained = score_folds(encoder, file, device, seed % 2**32)
    return trained | {"untrained": score_folds(encoder.untrained_baseline(file, device), file, device, seed % 2**32)}


def rank(where: str, data: Path, device: torch.device, k: int = 20, columns: Sequence[str] = ()) -> dict[str, Any]:
    from ..models.encoders.recommender import load_recommender
    from .ranking import HeldOutPairs

    pairs = HeldOutPairs(load_recommender(where), data, columns)
    return pairs.score(device, k) | {"k": k, "popularity": pairs.score(device, k, popularity=True)}
