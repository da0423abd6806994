"""Sentences."""

import hashlib
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ...common.errors import UserError
from ...evaluation.text_scores import LabelledSentences, ScoredPairs
from ...models.encoders.text import TextEncoder, load_text_encoder
from ...models.text import Pooling
from ...pipelines.tables.account import Account
from ...pipelines.tables.names import numbered, repeats
from ...pipelines.text.feed import TextFeed, TextViews
from ...pipelines.text.files import TextFile
from ..config import Names
from ..run_record import weights_to_build_from
from .resident import ResidentConfig, ResidentTask


class TextConfig(ResidentConfig):
    views: TextViews = TextViews()
    """The edits that make a sentence's views."""
    columns: Names = ()
    """The columns that hold the text, by heading or number. By default they are found."""
    paired: bool = False
    """Each row is an anchor, its positive, and perhaps a hard negative."""
    pooling: Pooling | None = None
    """How the tokens become one vector. Null takes the way of the starting weights."""
    dense: bool = False
    """End the encoder with a tanh layer."""
    synonyms: Path | None = None
    """A table of synonyms, or a folder of WordNet's files. Null means Debian's WordNet."""
    stop_words: Path | None = None
    """A file of words that get no synonyms. Null means scikit-learn's English ones."""


class TextTask(ResidentTask[TextConfig]):
    Config = TextConfig
    samples_are = "sentences"
    encoder: TextEncoder

    def __init__(self, config: TextConfig, device: torch.device, dtype: torch.dtype, network: nn.Module | None) -> None:
        super().__init__(config, device, dtype, network)
        rows, account = self._read_rows(config)
        # A repeated sentence would be its own negative, and a validation sentence would flatter the score.
        repeated = repeats(numbered(rows, list(dict.fromkeys(rows))))
        account = account.without(repeated, "it has come before")
        rows = list(compress(rows, ~repeated))
        self._val: ScoredPairs | LabelledSentences | None = None
        if config.val:
            val = TextFile(config.val)
            self._val = ScoredPairs.read([config.val]) if len(val.text_columns) > 1 else LabelledSentences([config.val])
            held_out = set(val.sentences())
            shared = np.array([not held_out.isdisjoint(row) for row in rows])
            if shared.all():
                raise UserError("Every sentence of --data is also in --val, and those are never trained on.")
            account = account.without(shared, "it is also in --val")
            rows = list(compress(rows, ~shared))
        self.accounts = [account.describe("rows" if config.paired else "sentences")]
        if self._val:
            self.accounts.append(self._val.account)
        self._columns = [list(column) for column in zip(*rows, strict=True)]
        self.samples = len(rows)
        edited_views = max(len(self._columns), 2)
        self.views = (edited_views, 1) if config.views.masked else (edited_views,)

        start = weights_to_build_from(config.weights or config.backbone, config.out)
        self.encoder = load_text_encoder(start, config.pooling, config.backbone_options)
        self.backbone.pretrained = True
        if config.dense:
            self.encoder.add_dense()
        if self.encoder.vocabulary.room(config.views.tokens) < 2:
            raise UserError(f"views.tokens is {config.views.tokens}, which leaves no room beside the special tokens.")
        if config.views.masked and self.encoder.vocabulary.mask is None:
            raise UserError(f"{config.weights or config.backbone} has no mask token, which views.masked needs.")
        self._marker = self.encoder.spare_token() if config.views.deletes else 0

    def _read_rows(self, config: TextConfig) -> tuple[list[tuple[str, ...]], Account]:
        """A row for each sample, of one sentence unless they are paired."""
        files = [TextFile(path, config.columns) for path in config.data]
        if not config.paired:
            accounts = [file.table.account.repeated(len(file.text_columns)) for file in files]
            return [(sentence,) for file in files for sentence in file.sentences()], Account.joined(accounts)
        rows = [row for file in files for row in self._paired_rows(file)]
        if len({len(file.text_columns) for file in files}) > 1:
            raise UserError("Only some of the files in --data have negatives. Name two columns with --columns.")
        return rows, Account.joined([file.table.account for file in files])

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

    def summary(self) -> str:
        what = "rows of sentences" if self.config.paired else "sentences"
        return f"{self.samples:,} {what}; backbone {self.config.weights or self.config.backbone}"

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for column in self._columns:
            digest.update("\0".join(column).encode())
        return digest.hexdigest()

    def open_feed(self) -> TextFeed:
        config = self.config
        vocabulary = self.encoder.vocabulary
        return TextFeed(
            self._columns, config.views, vocabulary, self.device, self._marker, config.synonyms, config.stop_words
        )

    def evaluate(self, samples: int, board: object) -> dict[str, float]:
        if self._val is None:
            return {}
        if isinstance(self._val, ScoredPairs):
            return self._val.score(self.encoder, self.device).named("spearman")
        scores = self._val.probe(self.encoder, self.device)
        return {f"probe_{name}": value for name, value in scores.items() if name.startswith("top1")}
