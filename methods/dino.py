"""DINO (Caron et al. 2021): every crop predicts a momentum teacher's centred, sharpened output for the global crops."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..common.schedules import linear
from ..common.settings import Share
from ..models.backbone import Backbone, momentum_copy
from ..models.heads import small_weights
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Part, Setup
from .ops import annealed_momentum, full_precision, gather, momentum_update, swapped_loss, unit

GLOBAL_VIEWS = 2
SMALL_BATCH = 256
LARGE_BATCH = 1024


class Head(nn.Module):
    """An MLP, then cosines to the prototypes: the paper's weight-normalised layer with its gain held at 1."""

    def __init__(self, inputs: int, config: "DINO.Config") -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before in (inputs, config.hidden):
            layers += [nn.Linear(before, config.hidden), *[nn.BatchNorm1d(config.hidden)] * config.norm, nn.GELU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(config.hidden, config.width))
        small_weights(self.mlp, std=0.02)  # the authors truncate it at 100 deviations, which changes nothing
        self.prototypes = nn.Parameter(0.02 * torch.randn(config.prototypes, config.width))

    def forward(self, features: Tensor) -> Tensor:
        return unit(self.mlp(features)) @ unit(self.prototypes).T


class DINO(Method):
    class Config(MethodConfig):
        prototypes: PositiveInt = 65536
        """The number of prototypes."""
        hidden: PositiveInt = 2048
        """The width of the head's hidden layers."""
        width: PositiveInt = 256
        """The width of the head's bottleneck."""
        norm: bool = False
        """Use batch norm in the head."""
        temperature: PositiveFloat = 0.1
        """The student's softmax temperature."""
        teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
        """The teacher's softmax temperature at the start and at the end of its warmup."""
        warmup_epochs: NonNegativeFloat = 30
        """The length of the teacher temperature's warmup."""
        momentum: Share = 0.996
        """The EMA momentum of the teacher at the start. It rises to 1."""
        small_batch_momentum: Share | None = None
        """The momentum at a batch of 256 or less. From there to 1,024, it moves evenly to the one above."""
        export_teacher: bool = False
        """Score and save the teacher, as the authors do, and not the student."""
        centre_momentum: Share = 0.9
        """The EMA momentum of the centre that is taken from the teacher's output."""
        prototype_share: Share = 1.0
        """The share of the learning rate that the prototypes get."""
        frozen_epochs: NonNegativeFloat = 1
        """The first epochs, in which the prototypes stay as they are."""

    capturable = True
    view_count = None
    remedy = "lower method.teacher_temperature, raise method.momentum, or lower optimiser.lr"
    centre: Tensor
    teacher_temperature: Tensor
    momentum: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.head = Head(backbone.width, config)
        self.teacher = momentum_copy(nn.Sequential(backbone, self.head))
        for layer in self.teacher.modules():
            if hasattr(layer, "drop_prob"):  # stochastic depth, in timm and in transformers, is for the student alone
                layer.drop_prob = 0.0  # type: ignore[assignment]
        self.exported = "teacher.0" if config.export_teacher else "backbone"
        self.register_buffer("centre", torch.zeros(config.prototypes))
        self.register_scalar("teacher_temperature", config.teacher_temperature[0])
        self.register_scalar("momentum", config.momentum)

    def before_step(self, step: int) -> None:
        first, last = self.config.teacher_temperature
        warmed = min(step / max(self.config.warmup_epochs * self.setup.steps_per_epoch, 1), 1)
        self.teacher_temperature.fill_(linear(first, last, warmed))
        self.momentum.fill_(annealed_momentum(self._first_momentum(), step / self.setup.steps))

    def _first_momentum(self) -> float:
        if self.config.small_batch_momentum is None:
            return self.config.momentum
        largeness = (self.setup.batch_size - SMALL_BATCH) / (LARGE_BATCH - SMALL_BATCH)
        return linear(self.config.small_batch_momentum, self.config.momentum, min(max(largeness, 0), 1))

    def optimiser_settings(self) -> dict[Part, dict[str, float]]:
        return {self.head.prototypes: {"share": self.config.prototype_share}}

    def phase(self, step: int) -> bool:
        return self._is_frozen(step)

    def _is_frozen(self, step: int) -> bool:
        return step < self.config.frozen_epochs * self.setup.steps_per_epoch

    def forward(self, batch: Batch) -> Output:
        student = self.head(torch.cat([self.backbone(stack) for stack in batch.stacks])).unflatten(0, (-1, len(batch)))
        with torch.no_grad():
            teacher = self.teacher(torch.cat(batch.views[:GLOBAL_VIEWS])).unflatten(0, (-1, len(batch)))
        # No `scores`: a healthy teacher's favourites are a few of its prototypes, which would raise an alarm.
        return Output(self.loss(student, teacher), teacher[0] - self.centre, math.log(self.config.prototypes))

    @full_precision
    def loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        """From (views, images, prototypes) scores. It also moves the centre."""
        targets = ((teacher - self.centre) / self.teacher_temperature).softmax(-1)
        mean = gather(teacher.mean((0, 1))[None]).mean(0)
        self.centre.lerp_(torch.where(mean.isfinite().all(), mean, self.centre), 1 - self.config.centre_momentum)
        return swapped_loss(student, targets, self.config.temperature)

    def before_update(self, step: int) -> None:
        if self._is_frozen(step):
            self.head.prototypes.grad = None

    def after_update(self, step: int) -> None:
        momentum_update(self.teacher, nn.Sequential(self.backbone, self.head), self.momentum)
