"""CLEAR's edits (Wu et al. 2020) and the masked-token task, on a whole batch of rows that are filled up with EMPTY."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.ragged import EMPTY, Ragged, counting
from ..resident import Draw

# Shares of the tokens to be predicted. The rest stay as they are.
MASKED = 0.8
REPLACED = 0.1


def lengths(rows: Tensor) -> Tensor:
    return (rows != EMPTY).sum(1, keepdim=True)


def compacted(rows: Tensor, keep: Tensor) -> Tensor:
    """The kept entries, moved to the left."""
    places = keep.cumsum(1) * keep  # the others go to a first column that is then dropped
    return rows.new_full((len(rows), rows.shape[1] + 1), EMPTY).scatter_(1, places, rows)[:, 1:]


def chosen(candidates: Tensor, counts: Tensor, draw: Draw) -> Tensor:
    """A mask of `counts` random candidates in each row, or of all where there are fewer."""
    order = (draw.uniform(*candidates.shape) + ~candidates).argsort(1)
    return torch.empty_like(candidates).scatter_(1, order, counting(order.shape[1], order) < counts) & candidates


def _share_of(rows: Tensor, share: float) -> Tensor:
    return (share * lengths(rows)).round().long()


def _spans(rows: Tensor, size: Tensor, counts: Tensor, most: int, draw: Draw) -> tuple[Tensor, Tensor]:
    """Spans that never overlap, in random order: their (rows, spans) starts, and a (rows, spans, places) mask."""
    places = counting(rows.shape[1], rows)
    most = min(most, rows.shape[1])
    # With each span shrunk to one place, any distinct places will do. Growing them again moves the later ones along.
    free = places < lengths(rows) - counts * (size - 1)
    slots = (draw.uniform(*rows.shape) + ~free).topk(most, largest=False).indices
    used = places[:most] < counts
    earlier_spans = ((slots[:, :, None] > slots[:, None]) & used[:, None]).sum(2)
    starts = slots + earlier_spans * (size - 1)
    ends = starts + size * used
    return starts, (places >= starts[..., None]) & (places < ends[..., None])


def _deleted(rows: Tensor, gone: Tensor, marker: int) -> Tensor:
    """Each run of deleted tokens becomes one marker."""
    follows = gone & F.pad(gone, (1, -1))
    return compacted(rows.masked_fill(gone, marker), (rows != EMPTY) & ~follows)


def delete_words(rows: Tensor, share: float, marker: int, draw: Draw) -> Tensor:
    real = (rows != EMPTY) & (rows != marker)
    counts = torch.minimum(_share_of(rows, share), real.sum(1, keepdim=True) - 1)
    return _deleted(rows, chosen(real, counts, draw) | (rows == marker), marker)


def delete_spans(rows: Tensor, spans: int, span: float, marker: int, draw: Draw) -> Tensor:
    size = _share_of(rows, span).clamp_min(1)
    _, inside = _spans(rows, size, (lengths(rows) // 2 // size).clamp_max(spans), spans, draw)
    return _deleted(rows, inside.any(1), marker)


def reorder(rows: Tensor, pairs: int, span: float, draw: Draw) -> Tensor:
    size = _share_of(rows, span).clamp_min(1)
    pairs = min(pairs, rows.shape[1] // 2)
    counts = 2 * (lengths(rows) // size // 2).clamp_max(pairs)
    starts, inside = _spans(rows, size, counts, 2 * pairs, draw)
    shifts = starts.unflatten(1, (pairs, 2)).flip(2).flatten(1) - starts
    shift_of_place = (shifts[:, None].float() @ inside.float())[:, 0].long()
    return rows.gather(1, counting(rows.shape[1], rows) + shift_of_place)


def substitute(rows: Tensor, share: float, synonyms: Ragged, draw: Draw) -> Tensor:
    others = synonyms.pick(rows, draw.uniform(*rows.shape))
    return torch.where(chosen(others != EMPTY, _share_of(rows, share), draw), others, rows)


def mask_tokens(rows: Tensor, share: float, mask: int, vocabulary: int, draw: Draw) -> tuple[Tensor, Tensor]:
    """The rows, and their targets."""
    asked = chosen(rows != EMPTY, _share_of(rows, share).clamp_min(1), draw)
    fate = draw.uniform(*rows.shape)
    stand_ins = torch.where(fate < MASKED, mask, (vocabulary * draw.uniform(*rows.shape)).long())
    masked = torch.where(asked & (fate < MASKED + REPLACED), stand_ins, rows)
    return masked, torch.where(asked, rows, EMPTY)
