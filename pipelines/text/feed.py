"""The way from sentences to batches: tokenised once, held on the device, and edited there."""

from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from ...common.ragged import EMPTY, Ragged, offsets_of
from ...common.settings import Settings, Share
from ..batch import Batch
from ..resident import Draw, ResidentFeed, by_step, own_rows
from . import eda, edits
from .synonyms import Thesaurus, open_thesaurus
from .vocabulary import Sentences, Vocabulary


class TextViews(Settings):
    """Each of two views is an independent draw of these edits, in this order. With none, they differ by dropout."""

    eda: Share = 0.0
    """EDA's α: this share of the words is replaced, inserted, swapped or deleted."""
    substitute: Share = 0.0
    """This share of the tokens become synonyms."""
    reorder: NonNegativeInt = 0
    """This many pairs of spans trade places."""
    delete_spans: NonNegativeInt = 0
    """This many spans are deleted."""
    delete_words: Share = 0.0
    """This share of the tokens is deleted."""
    span: Share = 0.05
    """The length of a span, as a share of the sentence."""
    masked: Share = 0.0
    """This share of the tokens of a further, unedited copy is to be predicted."""
    tokens: PositiveInt = 32
    """Sentences are cut to this many tokens, counting the special ones."""

    @property
    def deletes(self) -> bool:
        return bool(self.delete_spans or self.delete_words)


class TextFeed(ResidentFeed):
    samples_at_once = 1024

    def __init__(
        self,
        columns: list[list[str]],
        views: TextViews,
        vocabulary: Vocabulary,
        device: torch.device,
        marker: int = 0,
        synonyms: Path | None = None,
        stop_words: Path | None = None,
    ) -> None:
        """One column gives two views of each sentence; several give a view each. `marker` stands for deleted tokens."""
        self.views = views
        self.vocabulary = vocabulary
        self.device = device
        self._marker = marker
        self._room = vocabulary.room(views.tokens)
        sentences = [sentence for column in columns for sentence in column]
        starts = [0, 0] if len(columns) == 1 else range(0, len(sentences), len(columns[0]))
        self._starts = torch.tensor(starts, device=device)[:, None]
        self._tokens = vocabulary.encode(sentences, self._room).to(device)
        if views.eda or views.substitute:
            thesaurus = open_thesaurus(synonyms)
            stopped = eda.stop_words(stop_words)
        if views.eda:
            cut = [" ".join(sentence.split()[: self._room]) for sentence in sentences]
            self._words = eda.Words(cut, thesaurus, stopped, device)
            self._spellings = _spelt(self._words.names, vocabulary, self._room).to(device)
        if views.substitute:
            self._synonyms = _token_synonyms(lambda word: [] if word in stopped else thesaurus(word), vocabulary)
            self._synonyms = self._synonyms.to(device)

    def make(self, ids: Tensor, own: slice, draw: Draw) -> list[Batch[Sentences]]:
        rows = self._edited((ids[:, None] + self._starts).flatten(), draw)
        stacks = [self.vocabulary.sentences(rows.index_select(0, own_rows(ids, own, len(self._starts))))]
        if self.views.masked:
            assert self.vocabulary.mask is not None
            plain = self._tokens.padded(ids.flatten())
            masked = edits.mask_tokens(plain, self.views.masked, self.vocabulary.mask, self.vocabulary.size, draw)
            stacks.append(self.vocabulary.sentences(*(each.index_select(0, own_rows(ids, own)) for each in masked)))
        return by_step(ids[:, own], *stacks)

    def _edited(self, ids: Tensor, draw: Draw) -> Tensor:
        views = self.views
        rows = self._edited_words(ids, draw) if views.eda else self._tokens.padded(ids)
        if views.substitute:
            rows = edits.substitute(rows, views.substitute, self._synonyms, draw)
        if views.reorder:
            rows = edits.reorder(rows, views.reorder, views.span, draw)
        if views.delete_spans:
            rows = edits.delete_spans(rows, views.delete_spans, views.span, self._marker, draw)
        if views.delete_words:
            rows = edits.delete_words(rows, views.delete_words, self._marker, draw)
        return rows

    def _edited_words(self, ids: Tensor, draw: Draw) -> Tensor:
        kinds = (len(eda.EDITS) * draw.uniform(len(ids))).long()
        words = eda.edited(self._words.sentences.padded(ids), kinds, self.views.eda, self._words.synonyms, draw)
        real = words != EMPTY
        tokens = self._spellings.take(words.masked_select(real))
        by_sentence = Ragged(tokens.values, tokens.offsets[offsets_of(real.sum(1))])
        return by_sentence.padded(torch.arange(len(ids), device=self.device))[:, : self._room]


def _spelt(words: Sequence[str], vocabulary: Vocabulary, room: int) -> Ragged:
    """Some tokenisers spell a word differently after a space."""
    return vocabulary.encode([f" {word}" for word in words], room)


def _token_synonyms(thesaurus: Thesaurus, vocabulary: Vocabulary) -> Ragged:
    """For each token that is a whole word, its synonyms that are single tokens too."""
    names = [name.strip() for name in vocabulary.tokenizer.decode_batch([[token] for token in range(vocabulary.size)])]
    spelt = _spelt(names, vocabulary, 2).padded(torch.arange(len(names))).tolist()
    whole = {name: token for token, name in enumerate(names) if name and spelt[token] in ([token], [token, EMPTY])}
    return Ragged.from_lists(
        [whole[other] for other in thesaurus(name.lower()) if other in whole] if whole.get(name) == token else []
        for token, name in enumerate(names)
    )
