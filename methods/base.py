"""What a method is: a module that turns a batch of views into a loss, with its state in buffers."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..common.collectives import gather, own_rows
from ..common.devices import to_device
from ..common.errors import UserError
from ..common.settings import Settings
from ..models.backbone import Backbone
from ..models.encoders.base import Encoder
from ..pipelines.batch import Batch
from .ops.precision import widened

Part = nn.Module | nn.Parameter
# A longer queue would often hold an image's own earlier key among its negatives.
LONGEST_QUEUE_SHARE = 0.25


class MethodConfig(Settings):
    name: str = ""
    """The method: the name of its file in `methods/`."""


@dataclass
class Setup:
    """What a method may know of the run."""

    samples: int  # in the data set
    batch_size: int  # over all ranks
    steps: int  # a timed run revises it, so read it when it is needed
    views: tuple[int, ...] = (2,)  # the number of views in each of the batch's stacks
    # One pass over this rank's share of the data: in training views, or with False in the evaluation view.
    sweep: Callable[[int, bool], Iterator[Batch]] | None = None
    labels: Tensor | None = None  # by sample id, −1 where unknown; only semi-supervised methods read them
    encoder: Encoder | None = None  # the backbone with its preprocessing or vocabulary
    first_step: int = 0  # where a finished run was taken further; state kept by sample id starts afresh there

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.batch_size

    @property
    def places(self) -> NDArray[np.int64]:
        """Of this rank's samples in the global batch."""
        return own_rows(torch.arange(self.batch_size)).numpy()

    def starts_epoch(self, step: int) -> bool:
        return step == self.first_step or step % self.steps_per_epoch == 0

    def queue_length(self, wanted: int) -> int:
        return max(min(wanted, int(LONGEST_QUEUE_SHARE * self.samples)), 1)

    def encoder_as[KindOfEncoder: Encoder](self, kind: type[KindOfEncoder]) -> KindOfEncoder:
        assert isinstance(self.encoder, kind)
        return self.encoder


@dataclass(frozen=True)
class Output:
    loss: Tensor
    embeddings: Tensor | None = None  # one row a sample, watched for collapse
    chance: float | None = None  # the loss of an encoder that tells no samples apart
    scores: Tensor | None = None  # (samples, prototypes), watched for unused prototypes
    settling: bool = False  # such as while a queue fills, when signs of collapse mean nothing
    metrics: dict[str, Tensor] = field(default_factory=dict)
    features: Tensor | None = None  # one row a sample, for the online probe, where the backbone was not called itself

    def detached(self, **more_metrics: Tensor) -> "Output":
        return replace(
            self,
            loss=self.loss.detach(),
            embeddings=None if self.embeddings is None else self.embeddings.detach(),
            scores=None if self.scores is None else self.scores.detach(),
            features=None if self.features is None else self.features.detach(),
            metrics={name: value.detach() for name, value in self.metrics.items()} | more_metrics,
        )


class Method(nn.Module):
    Config: ClassVar[type[MethodConfig]] = MethodConfig
    domain: ClassVar[str] = "images"
    view_count: ClassVar[int | None] = 2  # None: any number from two up
    needs_square_views = False
    needs_finetuning = False  # its frozen features are weak, so kNN cannot judge it
    shares_batch_norm = True  # statistics span all ranks
    remedy: ClassVar[str] = "lower optimiser.lr, or check the views with `viewmill views`"  # for collapse
    # Whether a step can be replayed as a CUDA graph: all that differs between steps of one `phase` is in buffers.
    capturable: ClassVar[bool] = False
    exported = "backbone"  # the attribute that holds the network to score and save
    sweep_device: torch.device | None = None  # set to the host where `sweep_bytes` do not fit the GPU

    def __init__(self, config: Any, backbone: Backbone, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.setup = setup
        given = sum(setup.views)
        takes_them = given >= 2 if self.view_count is None else given == self.view_count
        if not takes_them:
            wanted = self.view_count or "at least 2"
            raise UserError(f"{type(self).__name__} takes {wanted} view(s) of each sample; the recipe gives {given}.")

    def forward(self, batch: Any) -> Output:
        raise NotImplementedError

    def describe(self) -> str:
        """A line for the start of the run, such as the real number of negatives."""
        return ""

    def register_scalar(self, name: str, value: float) -> None:
        """A number on the device, such as a momentum, for `before_step` to `fill_`. Checkpoints leave it out."""
        self.register_buffer(name, torch.tensor(value, dtype=torch.float64), persistent=False)

    def before_step(self, step: int) -> None:
        """Before the forward pass, and outside any CUDA graph. The place for schedules and work on the whole set."""

    def draw(self, batch: Batch) -> None:
        """Likewise: the place to copy numbers from `batch.shared_generator()` into buffers."""

    def set_drawn(self, batch: Batch, **drawn: Tensor | NDArray[Any]) -> None:
        """For `draw`: put host values into buffers of these names, which stay in place while their shapes do."""
        for name, values in drawn.items():
            fresh = to_device(values, batch.ids.device)
            buffer = self._buffers.get(name)
            if buffer is not None and buffer.shape == fresh.shape:
                buffer.copy_(fresh)
            else:
                self.register_buffer(name, fresh, persistent=False)

    def phase(self, step: int) -> Hashable:
        """A value that changes whenever the step's operations or shapes do, such as when a part stops being frozen."""
        return None

    def before_update(self, step: int) -> None:
        """Between backward and the optimiser, which skips any parameter whose gradient is set to None."""

    def after_update(self, step: int) -> None:
        """After the optimiser. The place to move an EMA copy."""

    def optimiser_settings(self) -> dict[Part, dict[str, float]]:
        """For parts that differ from the recipe's optimiser: their `share` of the rate, or their `momentum`."""
        return {}

    def restarted(self, step: int) -> Iterable[nn.Parameter]:
        """Parameters that `before_step` has drawn afresh, whose optimiser state no longer applies."""
        return ()

    def clusters(self, final: bool) -> Tensor | None:
        """Each sample's cluster, or −1. Asked at logging time, and on every rank at the end, when it may take long."""
        return None

    def pictures(self, batch: Batch) -> list[Tensor]:
        """Columns of normalised images that show what the method makes of a batch."""
        return []

    def sweep_bytes(self) -> int:
        """The memory that work on the whole data set takes at its peak."""
        return 0

    @torch.no_grad()
    def encode_all(self, encode: Callable[[Batch], Tensor], step: int, augmented: bool) -> Tensor:
        """`encode` over the whole data set: a row for each sample id, on every rank, on `sweep_device` if it is set.

        Training views pass through the network as in training; plain ones, in evaluation mode.
        """
        assert self.setup.sweep is not None
        was_training = self.training
        self.train(augmented)
        rows = None
        for batch in self.setup.sweep(step, augmented):
            values = gather(widened(encode(batch))).nan_to_num(0, 0, 0)
            if rows is None:
                rows = values.new_zeros(self.setup.samples, *values.shape[1:], device=self.sweep_device)
            rows[gather(batch.ids).to(rows.device)] = values.to(rows.device)
        self.train(was_training)
        assert rows is not None
        return rows
