"""What a method is: a module that turns a batch of views into a loss, with its state in buffers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..common.collectives import gather
from ..common.errors import UserError
from ..common.settings import Settings
from ..models.backbone import Backbone
from .ops.precision import widened

# A longer queue would often hold an image's own earlier key among its negatives.
LONGEST_QUEUE_SHARE = 0.25


class MethodConfig(Settings):
    name: str = ""


@dataclass(frozen=True)
class Setup:
    """What a method may know of the run."""

    samples: int  # in the data set
    batch_size: int  # over all ranks
    steps: int
    views: tuple[int, ...] = (2,)  # the number of views in each of the batch's stacks
    # One pass over this rank's share of the data: in training views, or with False in the evaluation view.
    sweep: Callable[[int, bool], Iterator[Any]] | None = None
    labels: Tensor | None = None  # by sample id, −1 where unknown; only semi-supervised methods read them
    data: Any = None  # what is particular to the kind of data, such as an image's normalisation

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.batch_size

    def queue_length(self, wanted: int) -> int:
        return max(min(wanted, int(LONGEST_QUEUE_SHARE * self.samples)), 1)


@dataclass(frozen=True)
class Output:
    loss: Tensor
    embeddings: Tensor | None = None  # one row a sample, watched for collapse
    chance: float | None = None  # the loss of an encoder that tells no samples apart
    scores: Tensor | None = None  # (samples, prototypes), watched for unused prototypes
    settling: bool = False  # such as while a queue fills, when signs of collapse mean nothing
    metrics: dict[str, Tensor] = field(default_factory=dict)


class Method(nn.Module):
    Config: ClassVar[type[MethodConfig]] = MethodConfig
    domain: ClassVar[str] = "images"
    view_count: ClassVar[int | None] = 2  # None: any number from two up
    shares_batch_norm = True  # statistics span all ranks
    remedy: ClassVar[str] = "lower optimiser.lr, or check the views with `viewmill views`"  # for collapse

    def __init__(self, config: Any, backbone: Backbone, setup: Setup) -> None:
        super().__init__()
        self.config, self.backbone, self.setup = config, backbone, setup
        given = sum(setup.views)
        if given < 2 if self.view_count is None else given != self.view_count:
            wanted = self.view_count or "at least 2"
            raise UserError(f"{type(self).__name__} takes {wanted} view(s) of each sample; the recipe gives {given}.")

    def forward(self, batch: Any) -> Output:
        raise NotImplementedError

    def describe(self) -> str:
        """A line for the start of the run, such as the real number of negatives."""
        return ""

    def before_step(self, step: int) -> None:
        """Before the forward pass. The place for work on the whole data set."""

    def before_update(self, step: int) -> None:
        """Between backward and the optimiser, which skips any parameter whose gradient is set to None."""

    def after_update(self, step: int) -> None:
        """After the optimiser. The place to move a momentum copy."""

    def optimiser_settings(self) -> dict[nn.Module, dict[str, float]]:
        """For parts that differ from the recipe's optimiser: their `share` of the rate, or their `momentum`."""
        return {}

    def restarted(self, step: int) -> Iterable[nn.Parameter]:
        """Parameters that `before_step` has drawn afresh, whose optimiser state no longer applies."""
        return ()

    def clusters(self, final: bool) -> Tensor | None:
        """Each sample's cluster, or −1. Asked at logging time, and on every rank at the end, when it may take long."""
        return None

    def pictures(self, batch: Any) -> list[Tensor]:
        """Columns of normalised images that show what the method makes of a batch."""
        return []

    @torch.no_grad()
    def encode_all(self, encode: Callable[[Any], Tensor], step: int, augmented: bool) -> Tensor:
        """`encode` over the whole data set: a row for each sample id, on every rank.

        Training views pass through the network as in training; plain ones, in evaluation mode.
        """
        assert self.setup.sweep is not None
        was_training, rows = self.training, None
        self.train(augmented)
        for batch in self.setup.sweep(step, augmented):
            values = gather(widened(encode(batch)))
            rows = values.new_zeros(self.setup.samples, *values.shape[1:]) if rows is None else rows
            rows[gather(batch.ids)] = values.nan_to_num(0, 0, 0)
        self.train(was_training)
        assert rows is not None
        return rows
