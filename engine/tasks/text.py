"""Sentences."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...common.errors import UserError
from ...evaluation.text_scores import Pairs, probe
from ...models.encoders.text import TextEncoder, load_text_encoder
from ...models.text import Pooling
from ...pipelines.text.feed import TextFeed, TextViews
from ...pipelines.text.files import TextFile
from ..config import Columns
from .resident import ResidentConfig, ResidentTask


class TextConfig(ResidentConfig):
    views: TextViews = TextViews()
    columns: Columns = ()  # that hold the text, by heading or number; default: found
    paired: bool = False  # a row is an anchor, its positive, and perhaps a hard negative
    pooling: Pooling | None = None  # default: that of the weights
    dense: bool = False  # end the encoder with a tanh layer
    synonyms: Path | None = None  # a table, or a folder of WordNet's files; default: Debian's WordNet
    stop_words: Path | None = None  # which get no synonyms; default: scikit-learn's English ones


class TextTask(ResidentTask):
    Config = TextConfig
    unit = "sentences"
    encoder: TextEncoder

    def __init__(self, config: TextConfig, device: torch.device, dtype: torch.dtype, network: nn.Module | None) -> None:
        super().__init__(config, device, dtype, network)
        self._val = TextFile(config.val) if config.val else None
        self._pairs = Pairs.read(self._val) if self._val and len(self._val.text_columns) > 1 else None
        if self._val and not self._pairs:
            self._val.labelled()
        file = TextFile(config.data[0], config.columns)
        rows = self._paired_rows(file) if config.paired else [(sentence,) for sentence in file.sentences()]
        # A repeated sentence would be its own negative, and a validation sentence would flatter the score.
        held_out = set(self._val.sentences() if self._val else ())
        kept = [row for row in dict.fromkeys(rows) if held_out.isdisjoint(row)]
        if not kept:
            raise UserError("Every sentence of --data is also in --val, and those are never trained on.")
        self._columns = [list(column) for column in zip(*kept, strict=True)]
        self.samples, self._left_out = len(kept), len(rows) - len(kept)
        self.views = (max(len(self._columns), 2), *[1] * bool(config.views.masked))

        self.encoder = self.facts = load_text_encoder(config.weights or config.backbone, config.pooling)
        self.backbone.pretrained = True
        if config.dense:
            self.encoder.add_dense()
        if self.encoder.vocabulary.room(config.views.tokens) < 2:
            raise UserError(f"views.tokens is {config.views.tokens}, which leaves no room beside the special tokens.")
        if config.views.masked and self.encoder.vocabulary.mask is None:
            raise UserError(f"{config.weights or config.backbone} has no mask token, which views.masked needs.")
        self._marker = self.encoder.spare_token() if config.views.deletes else 0

    @staticmethod
    def _paired_rows(file: TextFile) -> list[tuple[str, ...]]:
        if len(file.text_columns) not in (2, 3):
            raise UserError(
                f"Supervised training takes rows of an anchor, its positive and perhaps a negative, but {file.path} "
                f"has {len(file.text_columns)} column(s) of text. Name them with --columns."
            )
        if file.has_labels_or_scores():
            raise UserError(
                f"{file.path} has labels or scores, but every row would be taken as a matching pair. "
                "Keep only the rows that match, and remove that column."
            )
        return list(zip(*file.texts(), strict=True))

    def describe(self) -> str:
        left_out = f" ({self._left_out:,} more are repeats, or are in --val)" if self._left_out else ""
        what = "rows of sentences" if self.config.paired else "sentences"
        return f"{self.samples:,} {what}{left_out}; backbone {self.config.weights or self.config.backbone}"

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for column in self._columns:
            digest.update("\0".join(column).encode())
        return digest.hexdigest()

    def open_feed(self) -> TextFeed:
        config = self.config
        vocabulary, words = self.encoder.vocabulary, (config.synonyms, config.stop_words)
        return TextFeed(self._columns, config.views, vocabulary, self.device, self._marker, *words)

    def evaluate(self, samples: int, board: Any) -> dict[str, float]:
        if self._pairs:
            return {"spearman": self._pairs.score(self.encoder, self.device)}
        return {"probe_top1": probe(self.encoder, self._val, None, self.device)["top1"]} if self._val else {}
