"""What the loop needs to know of a kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from ...common.timing import StageTimer
from ...methods import Method
from ...models.backbone import Backbone
from ...models.encoders.base import Encoder
from ...pipelines.batch import Batch
from ...pipelines.order import Order
from ..config import Config as BaseConfig

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


TaskConfig = TypeVar("TaskConfig", bound=BaseConfig, default=BaseConfig)


class BatchMemory(NamedTuple):
    """What one process's share of a batch takes."""

    shapes: Sequence[tuple[int, ...]]  # of its stacks
    reserved: int  # bytes on the device for the loader, the views and their making


class Task(ABC, Generic[TaskConfig]):
    Config: ClassVar[type[BaseConfig]]
    samples_are: ClassVar[str]  # what the progress line counts

    samples: int
    views: tuple[int, ...] = (2,)
    encoder: Encoder
    labels: Tensor | None = None  # by sample id, for the online probe

    def __init__(
        self, settings: TaskConfig, device: torch.device, dtype: torch.dtype, network: nn.Module | None
    ) -> None:
        """Check the data and build the backbone. Slow preparation belongs in `open_loader`."""
        self.config = settings
        self.device = device
        self.dtype = dtype
        self.stage_seconds = StageTimer()

    @property
    def backbone(self) -> Backbone:
        return self.encoder.backbone

    @property
    def backbone_name(self) -> str:
        """Weights bring their own network, whatever the recipe says."""
        architecture = self.encoder.description().get("architecture") if self.config.weights else None
        return architecture["name"] if architecture else self.config.backbone

    @property
    def takes_new_data(self) -> bool:
        """When a finished run is trained further. The networks of graphs and interactions are shaped by their data."""
        return self.encoder.description()["domain"] in ("images", "text")

    @property
    def has_validation_set(self) -> bool:
        return self.config.val is not None

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    def describe_change(self, stored: str) -> str:
        """How the data differs from that whose fingerprint was `stored`."""
        return "other names, labels or contents"

    @abstractmethod
    def open_loader(self, scratch: Path) -> str:
        """Get ready to give batches, and say how they will be made."""

    @abstractmethod
    def batches(self, order: Order, steps: Iterable[int]) -> Iterator[Batch[Any]]: ...

    def check_method(self, method: Method) -> None:
        """Refuse a method that cannot train on these views."""

    def batch_memory(self, order: Order) -> BatchMemory | None:
        """None where no two batches have the same size. Such a run takes the chunks that it is given."""
        return None

    def size_scoring(self, spare: int) -> int | None:
        """Choose the batch for scoring that fits in these bytes."""
        return None

    def work(self, steps: range, order: Order) -> float:
        """What these steps cost, counted in steps of full size."""
        return len(steps)

    def sweep(self, order: Order, step: int, augmented: bool) -> Iterator[Batch[Any]]:
        raise NotImplementedError

    def evaluate(self, samples: int, board: "SummaryWriter | None") -> dict[str, float]:
        """Scores on at most `samples` samples, where the data allows any. Every rank calls it."""
        return {}

    def read_method(self, method: Method) -> dict[str, float]:
        """At logging time: scores of the method's state against labels that the method never sees."""
        return {}

    def show(self, batch: Batch[Any], board: "SummaryWriter") -> None:
        """Put a sample of the views on TensorBoard."""

    def bad_files(self) -> dict[str, str]:
        return {}

    def write_outputs(self, method: Method, order: Order, run: Path | None) -> dict[str, float]:
        """Write what the method makes besides a backbone, and return its scores. Only the first rank gets `run`."""
        return {}
