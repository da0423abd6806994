"""`viewmill eval` on text, graphs and interactions. Each imports only its own libraries, and says what it has read."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..common.errors import UserError
from ..common.progress import say
from ..models.text import Pooling
from ..pipelines.tables.words import column_names
from .intervals import Result

Data = Path | Sequence[Path]


def _several(data: Data) -> Sequence[Path]:
    return [data] if isinstance(data, Path) else data


def sts(
    where: str, data: Data, device: torch.device, pooling: Pooling | None = None, columns: Sequence[str] = ()
) -> Result:
    from ..models.encoders.text import load_text_encoder
    from .text_scores import ScoredPairs

    pairs = ScoredPairs.read(_several(data), column_names(columns))
    say(pairs.account)
    encoder = load_text_encoder(where, pooling)
    scores = pairs.score(encoder, device).named("spearman") | pairs.word_overlap().named("word_overlap")
    return {**scores, "pairs": len(pairs.scores), "pooling": encoder.backbone.pooling}


def probe(
    where: str,
    data: Data,
    val: Path | None,
    device: torch.device,
    pooling: Pooling | None = None,
    columns: Sequence[str] = (),
) -> Result:
    from ..models.encoders.text import load_text_encoder
    from .text_scores import LabelledSentences

    if val and any(val.resolve() == path.resolve() for path in _several(data)):
        raise UserError("--val is the same as --data, so the probe would be scored on what it learnt. Leave --val out.")
    sentences = LabelledSentences(_several(data), val, column_names(columns))
    say(sentences.account)
    return {**sentences.probe(load_text_encoder(where, pooling), device), "shared": sentences.shared}


def folds(
    where: str,
    data: Data,
    device: torch.device,
    labels: Path | None = None,
    seed: int = 0,
    columns: Sequence[str] = (),
    keep_repeats: bool = False,
) -> Result:
    from ..models.encoders.graphs import load_graph_encoder
    from ..pipelines.graphs.files import read_graphs
    from .folds import Folds

    encoder = load_graph_encoder(where)
    file = read_graphs(data, labels, column_names(columns), encoder.columns)
    scored = Folds(file, seed, keep_repeats=keep_repeats)
    say(f"{file.account}\n{scored.describe()}")
    if scored.shortage:
        raise UserError(scored.shortage)
    say("Scoring the encoder (1 of 3).")
    trained = scored.score(encoder, device)
    say("Scoring the untrained network (2 of 3).")
    untrained = scored.score(encoder.untrained_baseline(file, device), device)
    say("Scoring the degrees alone (3 of 3).")
    return {**trained, "repeats": scored.repeats, "untrained": untrained, "degree": scored.degree_baseline}


def rank(
    where: str,
    data: Data,
    device: torch.device,
    k: int = 20,
    columns: Sequence[str] = (),
    min_rating: float | None = None,
) -> Result:
    from ..models.encoders.recommender import load_recommender
    from .ranking import TRAINED_ON, VALIDATED_ON, HeldOutPairs, without_trained

    recommender = load_recommender(where)
    file = without_trained(recommender.read(data, column_names(columns), min_rating), recommender)
    masked = recommender.validation
    if masked:
        validated = file.pairs.among(masked)
        if validated.all():
            say("These are the run's validation pairs. They chose its weights, so they flatter it a little.")
            masked = None
        else:
            file = file.without(validated, VALIDATED_ON)
    say(file.account.describe("pairs"))
    pairs = HeldOutPairs(recommender, file.pairs, masked)
    name, baseline = pairs.baseline
    return {
        **pairs.score(device, k),
        "k": k,
        "pairs": len(file.pairs),
        "left_out": {reason: file.account.count(reason) for reason in (TRAINED_ON, VALIDATED_ON)},
        name: pairs.score(device, k, baseline),
        "popularity": pairs.score(device, k, recommender.by_popularity),
    }
