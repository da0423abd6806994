"""DINO (Caron et al. 2021): every crop predicts a momentum teacher's centred, sharpened output for the global crops."""

import math
from typing import Literal, cast

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..common.schedules import linear
from ..common.settings import Share
from ..models.backbone import Backbone, momentum_copy
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Part, Setup
from .ops import annealed_momentum, momentum_update
from .ops.prototypes import Term, UnitPrototypes, mean_cosines, prototype_loss, sinkhorn_offsets, unit_prototypes
from .parts.prototype_head import PrototypeHead

GLOBAL_VIEWS = 2
SMALL_BATCH = 256
LARGE_BATCH = 1024
WATCHED_PROTOTYPES = 256  # the collapse alarm reads the teacher's output for these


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
        targets: Literal["centring", "sinkhorn"] = "centring"
        """What spreads the teacher's targets over the prototypes: a running centre, or three rounds of Sinkhorn."""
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
        self.head = PrototypeHead(backbone.width, config.hidden, config.width, config.prototypes, config.norm)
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

    @property
    def teacher_backbone(self) -> Backbone:
        return cast(Backbone, self.teacher[0])

    @property
    def teacher_head(self) -> PrototypeHead:
        return cast(PrototypeHead, self.teacher[1])

    def forward(self, batch: Batch) -> Output:
        student = self.head(self.backbone(batch.stacks))
        with torch.no_grad():
            teacher = self.teacher(torch.cat(batch.views[:GLOBAL_VIEWS]))
        prototypes = unit_prototypes(self.teacher_head.prototypes)
        term = self.class_term(student, teacher, prototypes, len(batch))
        loss, _ = self.distil([term], prototypes)
        # No `scores`: a healthy teacher's favourites are a few of its prototypes, which would raise an alarm.
        cosines = term.teacher[0].to(prototypes.vectors.dtype) @ prototypes.vectors[:WATCHED_PROTOTYPES].T
        return Output(loss, cosines - term.offsets[:WATCHED_PROTOTYPES], math.log(self.config.prototypes))

    def class_term(self, student: Tensor, teacher: Tensor, prototypes: UnitPrototypes, images: int) -> Term:
        """From the embeddings of all views, and the teacher's of the global ones."""
        offsets = self.offsets(teacher, prototypes, self.centre)
        return Term(student.unflatten(0, (-1, images)), teacher.unflatten(0, (-1, images)), offsets)

    def offsets(
        self, teacher: Tensor, prototypes: UnitPrototypes, centre: Tensor, counted: Tensor | None = None
    ) -> Tensor:
        """What is taken from the teacher's cosines, so that no prototype wins them all. It also moves the centre."""
        if self.config.targets == "sinkhorn":
            return sinkhorn_offsets(teacher, prototypes, self.teacher_temperature, counted)
        earlier = centre.clone()
        mean = mean_cosines(teacher, prototypes, counted)
        centre.lerp_(torch.where(mean.isfinite().all(), mean, centre), 1 - self.config.centre_momentum)
        return earlier

    def distil(self, terms: list[Term], prototypes: UnitPrototypes) -> tuple[Tensor, Tensor]:
        return prototype_loss(
            terms, self.head.prototypes, prototypes, self.config.temperature, self.teacher_temperature
        )

    def before_update(self, step: int) -> None:
        if self._is_frozen(step):
            self.head.prototypes.grad = None

    def after_update(self, step: int) -> None:
        momentum_update(self.teacher, nn.Sequential(self.backbone, self.head), self.momentum)
