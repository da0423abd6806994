"""Batches from data that is held whole on the device: text, graphs and interactions.

Every rank makes the views of the global batch from the same seed and keeps its own rows, so the views do not depend
on the number of ranks.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.devices import to_device
from ..common.ragged import counting
from ..common.timing import StageTimer
from .batch import Batch, Samples
from .order import Order
from .randomness import Purpose, derived_seed


class Draw:
    """Random numbers on the device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._options: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, **self._options)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self._options)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, **self._options)

    def below(self, limits: Tensor) -> Tensor:
        """A whole number under each limit. Float32 would skip some numbers above 16 million."""
        return (torch.rand(limits.shape, dtype=torch.float64, **self._options) * limits).long()


class ResidentFeed(ABC):
    device: torch.device
    samples_at_once: int  # views are made for several steps together, since a small batch is all launches

    def steps_at_once(self, order: Order) -> int:
        return max(self.samples_at_once // order.batch_size, 1)

    @abstractmethod
    def make(self, ids: Tensor, own: slice, draw: Draw) -> Sequence[Batch[Any]]:
        """From (steps, global batch) ids, this rank's batches: the `own` columns."""

    def batches(self, order: Order, steps: Iterable[int], timer: StageTimer | None = None) -> Iterator[Batch[Any]]:
        """Views have sizes that the host must read. On a stream of their own, that does not wait for the last step."""
        side_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        own = slice(int(order.places[0]), int(order.places[-1]) + 1)
        together = self.steps_at_once(order)
        if side_stream:
            side_stream.wait_stream(torch.cuda.current_stream(self.device))
        for block, wanted in groupby(steps, lambda step: step // together):
            started = time.perf_counter()
            draw = Draw(derived_seed(Purpose.VIEWS, order.seed, block), self.device)
            ids = np.stack([order.global_ids(block * together + place) for place in range(together)])
            with torch.cuda.StreamContext(side_stream):
                made = self.make(to_device(ids, self.device), own, draw)
            if side_stream:
                main_stream = torch.cuda.current_stream(self.device)
                main_stream.wait_stream(side_stream)
                for tensor in _tensors(made):
                    tensor.record_stream(main_stream)
            if timer is not None:
                timer.add("views", time.perf_counter() - started)
            for step in wanted:
                yield replace(made[step % together], seed=order.begin(step))


def by_step(ids: Tensor, *stacks: Samples) -> list[Batch[Any]]:
    """From (steps, samples) ids, and stacks that hold one step after another."""
    chunks = [stack.chunk(len(ids)) for stack in stacks]
    return [Batch(step_ids, tuple(parts)) for step_ids, *parts in zip(ids, *chunks, strict=True)]


def own_rows(ids: Tensor, own: slice, views: int = 1) -> Tensor:
    """This rank's, among rows that go by step, then by view, then by sample."""
    return counting(views * ids.numel(), ids).view(-1, ids.shape[1])[:, own].flatten()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from _tensors(list(vars(value).values()))
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _tensors(member)
