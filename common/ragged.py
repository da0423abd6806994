"""Rows of different lengths in two flat tensors, and sparse products over them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

EMPTY = -1  # in the unused places of a padded row


def offsets_of(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def whole_share(counts: Tensor, share: float) -> Tensor:
    """Rounded down, without letting 0.29 × 100 fall to 28."""
    return (share * counts.double() + 1e-9).long()


def counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


@dataclass(frozen=True)
class Ragged:
    values: Tensor
    offsets: Tensor  # (rows + 1,)

    @classmethod
    def from_lists(cls, rows: Iterable[Sequence[int]]) -> "Ragged":
        """`rows` is read once, so it need never be whole in memory."""
        counts: list[int] = []

        def counted(row: Sequence[int]) -> Sequence[int]:
            counts.append(len(row))
            return row

        values = np.fromiter(chain.from_iterable(map(counted, rows)), np.int64)
        return cls(torch.from_numpy(values), offsets_of(torch.tensor(counts, dtype=torch.long)))

    @classmethod
    def from_keys(cls, keys: Tensor, rows: int, width: int) -> "Ragged":
        """From rising keys, each row × width + value."""
        owners = keys // width
        return cls(keys - owners * width, offsets_of(owners.bincount(minlength=rows)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to(self, device: torch.device) -> "Ragged":
        return Ragged(self.values.to(device), self.offsets.to(device))

    @cached_property
    def counts(self) -> Tensor:
        return self.offsets.diff()

    @cached_property
    def owners(self) -> Tensor:
        """The row of each value."""
        # Five times as fast as repeat_interleave on a CPU.
        ends = self.offsets[1:]
        steps = self.offsets.new_zeros(len(self.values) + 1)
        return steps.scatter_add_(0, ends, torch.ones_like(ends))[:-1].cumsum_(0)

    def spread(self, by_row: Tensor) -> Tensor:
        """Each row's entry of `by_row`, once for each of its values."""
        return by_row.index_select(0, self.owners)

    @cached_property
    def places(self) -> Tensor:
        """The position of each value within its row."""
        return counting(len(self.values), self.values) - self.spread(self.offsets)

    def take(self, rows: Tensor) -> "Ragged":
        offsets = offsets_of(self.counts.index_select(0, rows))
        taken = Ragged(counting(int(offsets[-1]), rows), offsets)
        places = taken.spread(self.offsets.index_select(0, rows) - offsets[:-1]).add_(taken.values)
        torch.index_select(self.values, 0, places, out=taken.values)  # in place, to keep what `taken` has cached
        return taken

    def with_rows(self, rows: Tensor, new: "Ragged") -> "Ragged":
        """These rows give way to those of `new`."""
        offsets = torch.cat([self.offsets[:-1], new.offsets + len(self.values)])
        both = Ragged(torch.cat([self.values, new.values]), offsets)
        sources = counting(len(self), rows).scatter_(0, rows, len(self) + counting(len(rows), rows))
        return both.take(sources)

    def filtered(self, keep: Tensor) -> "Ragged":
        return Ragged(self.values.masked_select(keep), offsets_of(keep).index_select(0, self.offsets))

    def padded(self, rows: Tensor) -> Tensor:
        """(rows, the longest one's length), filled up with EMPTY."""
        counts = self.counts[rows, None]
        places = counting(max(int(counts.max()), 1), rows)
        return self._read(self.offsets[rows, None] + places, places < counts)

    def pick(self, rows: Tensor, draws: Tensor) -> Tensor:
        """A value of each row, chosen by a number in [0, 1). EMPTY where the row is, or has no values."""
        counts = self.counts.take(rows)
        return self._read(self.offsets.take(rows) + (draws * counts).long(), (counts > 0) & (rows != EMPTY))

    def of_like_length(self, budget: int) -> Iterator[Tensor]:
        """All rows' numbers, longest first, in runs whose padded size is within the budget."""
        order = self.counts.argsort(descending=True, stable=True)
        done = 0
        while done < len(order):
            longest = int(self.counts[order[done]]) + 2  # with the special tokens
            rows = order[done : done + max(budget // longest, 1)]
            yield rows
            done += len(rows)

    def _read(self, places: Tensor, wanted: Tensor) -> Tensor:
        if not len(self.values):
            return torch.full_like(places, EMPTY)
        return torch.where(wanted, self.values.take(places * wanted), EMPTY)


@dataclass(frozen=True)
class Sparse:
    """A matrix whose rows list their columns. Its product saves nothing for the backward pass."""

    rows: Ragged
    weights: Tensor | None = None  # default: ones
    transposed: "Sparse | None" = None  # default: the matrix is symmetric

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _Product.apply(dense, self)


def normalised(links: Ragged, kept: Tensor | None = None) -> Sparse:
    """D^−½ A D^−½, of the graph of the `kept` entries and with its own degrees."""
    degrees = links.counts if kept is None else offsets_of(kept).index_select(0, links.offsets).diff()
    scales = degrees.clamp_min(1).float().rsqrt()
    weights = links.spread(scales) * scales.index_select(0, links.values)
    return Sparse(links, weights if kept is None else weights * kept)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: Sparse) -> Tensor:
        ctx.matrix = matrix
        rows = matrix.rows
        weights = None if matrix.weights is None else matrix.weights.to(dense.dtype)
        return F.embedding_bag(
            rows.values, dense.detach().contiguous(), rows.offsets[:-1], mode="sum", per_sample_weights=weights
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return (ctx.matrix.transposed or ctx.matrix) @ upstream, None
