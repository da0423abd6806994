"""The losses that make a student's pooled features and its map follow a frozen teacher's."""

from itertools import islice
from math import ceil

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...common.collectives import all_sum_, gather, rank
from ...common.errors import UserError
from ...models.backbone import Backbone, Features
from ...models.encoders.base import evaluating
from ...models.encoders.images import ImageEncoder
from ...pipelines.batch import Batch
from ..base import MethodConfig, Setup
from ..ops import full_precision, unit
from .targets import LiveTargets, Targets, load_teacher, within_budget

RIDGE_IMAGES = 2048
RIDGE_PENALTY = 0.05  # on inputs whose variance is at most 1


class Teaching(MethodConfig):
    teacher: str | None = None
    """The frozen teacher: a public model's name, a run, or a weights file."""
    teacher_size: PositiveInt | None = None
    """The side of the teacher's input. Null means its own size, or for a ViT the multiple of 112 nearest the views."""
    cache_gib: NonNegativeFloat = 1.0
    """The device memory for the teacher's outputs. Maps get coarser to fit. With 0, the teacher sees every view."""
    global_weight: NonNegativeFloat = 1.0
    """The weight of the loss that predicts the teacher's pooled features."""
    dense_weight: NonNegativeFloat = 1.0
    """The weight of the loss that predicts the teacher's map."""
    relation_weight: NonNegativeFloat = 1.0
    """The weight of the loss that makes the student find the same images alike as the teacher does."""
    relation_temperature: PositiveFloat = 0.1
    """The softmax temperature of those similarities."""


class RidgeHead(nn.Linear):
    """A linear head that starts as the best one for the student's first features, and so does not disturb them."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(_standardised(features))

    def moments(self, features: Tensor, targets: Tensor) -> Tensor:
        """XᵀX beside XᵀY, where X has a last column of ones. They add up over batches."""
        inputs = F.pad(_standardised(features).double(), (0, 1), value=1).nan_to_num(0, 0, 0)
        return inputs.T @ torch.cat([inputs, targets.double().nan_to_num(0, 0, 0)], 1)

    def fit(self, moments: Tensor) -> None:
        covariance, products = moments.split([self.in_features + 1, self.out_features], 1)
        count = covariance[-1, -1]
        penalties = F.pad(RIDGE_PENALTY * count.expand(self.in_features), (0, 1))  # none on the bias
        solution = torch.linalg.solve(covariance + penalties.diag(), products)
        self.weight.copy_(solution[:-1].T)
        self.bias.copy_(solution[-1])


@full_precision
def _standardised(features: Tensor) -> Tensor:
    return F.layer_norm(features, features.shape[-1:])


@full_precision
def relation_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher ‖ student), between each row's softmax over its cosines with the other rows of all ranks."""

    def log_chances(features: Tensor) -> Tensor:
        rows = unit(features)
        logits = rows @ gather(rows).T / temperature
        # Each row's own column is left out.
        others = torch.arange(logits.shape[1] - 1, device=rows.device)
        own = rank() * len(rows) + torch.arange(len(rows), device=rows.device)
        return logits.gather(1, others + (others >= own[:, None])).log_softmax(1)

    return F.kl_div(log_chances(student), log_chances(teacher), reduction="batchmean", log_target=True)


@full_precision
def _squared_errors(predicted: Tensor, wanted: Tensor) -> Tensor:
    return (predicted - wanted).square().mean(-1)


def _on_grid(maps: Tensor, grid: tuple[int, int]) -> Tensor:
    """As the student's tokens are: (views, tokens, channels)."""
    return F.adaptive_avg_pool2d(maps, grid).flatten(2).transpose(1, 2)


class Distillation(nn.Module):
    """A method that holds one calls `fit_heads` before its first step, and `targets.prepare` before every step."""

    def __init__(self, config: Teaching, student: Backbone, setup: Setup) -> None:
        super().__init__()
        assert config.teacher
        if len(setup.views) > 1:
            raise UserError("With a teacher, all views must have one size.")
        self.config = config
        self.setup = setup
        preprocessing = setup.encoder_as(ImageEncoder).preprocessing
        teacher = load_teacher(config.teacher, preprocessing, config.teacher_size)
        live = LiveTargets(teacher, preprocessing)
        self.targets = within_budget(live, setup, config.cache_gib, dense=config.dense_weight > 0)
        with evaluating(student):
            shape = 1, preprocessing.format.channels, *preprocessing.shape
            blank = student.features(next(student.parameters()).new_zeros(shape))
        self.global_head = RidgeHead(student.width, self.targets.width)
        self.dense_head = RidgeHead(blank.tokens.shape[-1], self.targets.channels)

    @torch.no_grad()
    def fit_heads(self, student: Backbone) -> None:
        assert self.setup.sweep is not None
        self.targets.prepare()
        global_moments = dense_moments = self.global_head.weight.new_zeros((), dtype=torch.float64)
        for batch in islice(self.setup.sweep(0, True), ceil(RIDGE_IMAGES / self.setup.batch_size)):
            self.targets.prepare(batch)
            features = student.features(batch.stacks[0])
            targets: Targets = self.targets(batch.stacks[0], batch.ids)
            dense_targets = _on_grid(targets.maps, features.grid).flatten(0, 1)
            global_moments = global_moments + self.global_head.moments(features.pooled, targets.pooled)
            dense_moments = dense_moments + self.dense_head.moments(features.tokens.flatten(0, 1), dense_targets)
        self.global_head.fit(all_sum_(global_moments))
        self.dense_head.fit(all_sum_(dense_moments))

    def forward(self, features: Features, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of the student's `features` of the batch's views, and its terms."""
        config = self.config
        targets: Targets = self.targets(batch.stacks[0], batch.ids)
        global_loss = _squared_errors(self.global_head(features.pooled), targets.pooled).mean()
        dense_errors = _squared_errors(self.dense_head(features.tokens), _on_grid(targets.maps, features.grid))
        dense_loss = (dense_errors * _on_grid(targets.known, features.grid).squeeze(2)).mean()
        # Each view on its own, since two views of one image would only point at each other.
        views = zip(features.pooled.split(len(batch)), targets.pooled.split(len(batch)), strict=True)
        relation = torch.stack([relation_loss(*view, config.relation_temperature) for view in views]).mean()

        loss = config.global_weight * global_loss + config.dense_weight * dense_loss + config.relation_weight * relation
        return loss, {"global_loss": global_loss, "dense_loss": dense_loss, "relation_loss": relation}

    def describe(self) -> str:
        return f"The teacher is {self.config.teacher}. {self.targets.describe()}"
