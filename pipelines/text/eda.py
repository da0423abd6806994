"""EDA's four edits (Wei and Zou 2019), on whole batches of word ids."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.ragged import EMPTY, Ragged, counting, whole_share
from ..resident import Draw
from ..tables import read_text
from .edits import chosen, compacted, lengths
from .synonyms import Thesaurus

WORDS_AT_ONCE = 2**20


def cleaned(sentence: str) -> str:
    """The paper's cleaning, which keeps only a to z."""
    return " ".join(re.findall("[a-z]+", re.sub("['’]", "", sentence.lower())))


def stop_words(path: Path | None) -> Collection[str]:
    if path is not None:
        return set(read_text(path.expanduser()).lower().split())
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return ENGLISH_STOP_WORDS


class Words:
    """Sentences as ids of their words, which are parted by spaces. A synonym of several words has one id."""

    def __init__(
        self, sentences: Sequence[str], thesaurus: Thesaurus, stopped: Collection[str], device: torch.device
    ) -> None:
        ids: dict[str, int] = {}

        def numbered(words: list[str]) -> list[int]:
            return [ids.setdefault(word, len(ids)) for word in words]

        self.sentences = Ragged.from_lists(numbered(sentence.split()) for sentence in sentences).to(device)
        keys = [re.sub(r"^\W+|\W+$", "", word).lower() for word in ids] or [""]
        self.synonyms = Ragged.from_lists(numbered([] if key in stopped else thesaurus(key)) for key in keys).to(device)
        self.names = list(ids)


def _edits(rows: Tensor, alpha: float) -> Tensor:
    return whole_share(lengths(rows), alpha).clamp_min(1)


def _most_edits(rows: Tensor, alpha: float) -> int:
    return max(int(alpha * rows.shape[1] + 1e-9), 1)


def replace(rows: Tensor, alpha: float, synonyms: Ragged, draw: Draw) -> Tensor:
    """Some distinct words give way to a synonym, at every occurrence."""
    words, order = rows.sort(1)
    is_first = words != F.pad(words, (1, -1), value=EMPTY)
    first = (counting(rows.shape[1], rows) * is_first).cummax(1).values
    others = synonyms.pick(words, draw.uniform(*rows.shape))
    replaced = chosen(is_first & (others != EMPTY), _edits(rows, alpha), draw)
    return rows.scatter(1, order, torch.where(replaced, others, words).gather(1, first))


def insert(rows: Tensor, alpha: float, synonyms: Ragged, draw: Draw) -> Tensor:
    """Synonyms of random words go in before random words."""
    most = _most_edits(rows, alpha)
    which, synonym, where = draw.uniform(3, len(rows), most)
    sources = compacted(rows, (rows != EMPTY) & (synonyms.counts.take(rows) > 0))
    new = synonyms.pick(sources.gather(1, (which * lengths(sources)).long()), synonym)
    new = torch.where(counting(most, rows) < _edits(rows, alpha), new, EMPTY)
    new_places = (where * lengths(rows)).floor() - 0.5
    places = torch.cat([new_places, counting(rows.shape[1], rows).expand_as(rows)], 1)
    mixed = torch.cat([new, rows], 1).gather(1, places.argsort(dim=1, stable=True))
    return compacted(mixed, mixed != EMPTY)


def swap(rows: Tensor, alpha: float, synonyms: Ragged, draw: Draw) -> Tensor:
    rows = rows.clone()
    words = lengths(rows).clamp_min(1)
    edits = _edits(rows, alpha)
    for done, (start, distance) in enumerate(draw.uniform(_most_edits(rows, alpha), 2, len(rows), 1)):
        first = (start * words).long()
        offset = 1 + (distance * (words - 1)).long()
        second = (first + offset * (done < edits)) % words
        pair = torch.cat([first, second], 1)
        rows.scatter_(1, pair, rows.gather(1, pair.flip(1)))
    return rows


def delete(rows: Tensor, alpha: float, synonyms: Ragged, draw: Draw) -> Tensor:
    """Each word goes with chance `alpha`, but the luckiest always stays."""
    luck = draw.uniform(*rows.shape) - (rows == EMPTY).float()
    return compacted(rows, (rows != EMPTY) & (luck >= luck.amax(1, keepdim=True).clamp_max(alpha)))


EDITS: tuple[Callable[[Tensor, float, Ragged, Draw], Tensor], ...] = (replace, insert, swap, delete)


def edited(rows: Tensor, kinds: Tensor, alpha: float, synonyms: Ragged, draw: Draw) -> Tensor:
    """Each row gets the edit whose number is in `kinds`."""
    result = rows.new_full((len(rows), rows.shape[1] + _most_edits(rows, alpha)), EMPTY)
    for kind, edit in enumerate(EDITS):
        own = (kinds == kind).nonzero()[:, 0]
        if len(own):
            part = edit(rows[own], alpha, synonyms, draw)
            result[own, : part.shape[1]] = part
    return result


def augmented(words: Words, alpha: float, copies: int, seed: int) -> list[list[str]]:
    """For each sentence, `copies` edited ones: a random choice from an equal number of each kind."""
    draw = Draw(seed, words.sentences.values.device)
    pool = len(EDITS) * (copies // len(EDITS) + 1)
    result: list[list[str]] = [[] for _ in range(len(words.sentences))]
    for ids in words.sentences.of_like_length(WORDS_AT_ONCE // copies):
        kinds = draw.uniform(len(ids), pool).argsort(1)[:, :copies].flatten() % len(EDITS)
        ids = ids.repeat_interleave(copies)
        rows = edited(words.sentences.padded(ids), kinds, alpha, words.synonyms, draw)
        for sentence, row in zip(ids.tolist(), rows.tolist(), strict=True):
            result[sentence].append(" ".join([words.names[word] for word in row if word != EMPTY]))
    return result
