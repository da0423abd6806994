"""What text, graphs and interactions have in common: their data is held whole on the device."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from ...common.errors import UserError
from ...common.timing import StageTimer
from ...pipelines.batch import Batch
from ...pipelines.order import Order
from ...pipelines.resident import ResidentFeed
from ..config import Config
from .base import Task, TaskConfig


class ResidentConfig(Config):
    compile: Literal[False] = False
    """The network is never compiled, since no two batches have the same shape."""


class ResidentTask(Task[TaskConfig]):
    accounts: list[str]  # of the rows of every file that was read
    stage_seconds: StageTimer

    def __init__(self, config: TaskConfig, device: torch.device, dtype: torch.dtype, network: nn.Module | None) -> None:
        super().__init__(config, device, dtype, network)
        if network is not None:
            raise UserError("Only methods for images take your own module as their backbone.")

    @abstractmethod
    def summary(self) -> str:
        """One line on what is trained on."""

    def describe(self) -> str:
        return "\n".join([*self.accounts, self.summary()])

    @abstractmethod
    def open_feed(self) -> ResidentFeed: ...

    def open_loader(self, scratch: Path) -> str:
        self.feed = self.open_feed()
        return "the data is held on the device"

    def batches(self, order: Order, steps: Iterable[int]) -> Iterator[Batch[Any]]:
        return self.feed.batches(order, steps, self.stage_seconds)
