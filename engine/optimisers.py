"""The optimiser, and its learning rate as a pure function of the step."""

import math
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from ..common.settings import Settings, Share
from ..methods import Method, Setup
from ..methods.ops import LARS

REFERENCE_BATCH = 256
LONGEST_WARMUP_SHARE = 0.25  # so that a shortened run still reaches its peak and comes down
LARS_VARIANTS: dict[str, dict[str, Any]] = {
    "simclr": {"rate_in_momentum": True},
    "byol": {},
    "swav": {"separate_norms": True},
    "lewel": {"separate_norms": True, "rate_in_momentum": True},
    "clipped": {"separate_norms": True, "clip": True, "trust": 0.02},
}


class Optimising(Settings):
    name: Literal["adamw", "adam", "sgd", "lars"] = "adamw"  # `adam` adds its decay to the gradient
    lars: Literal["simclr", "byol", "swav", "lewel", "clipped"] = "byol"
    lr: NonNegativeFloat = 0.001  # the peak, at a batch of 256
    scaling: Literal["linear", "sqrt", "none"] = "linear"  # with the batch size
    momentum: float = Field(default=0.9, gt=0, lt=1)
    second_momentum: float = Field(default=0.999, ge=0, lt=1)  # AdamW's β₂
    epsilon: PositiveFloat = 1e-8  # Adam's
    nesterov: bool = False
    weight_decay: NonNegativeFloat = 0.0
    final_weight_decay: NonNegativeFloat | None = None  # reached along a cosine; default: no change
    decay_vectors: bool = False  # biases and norm scales get decay, and LARS, as weights do
    vector_share: PositiveFloat = 1.0  # of the learning rate, for biases and norm scales
    clip_norm: PositiveFloat | None = None
    schedule: Literal["cosine", "linear", "steps", "constant"] = "cosine"
    per_epoch: bool = False  # after the warm-up, the rate changes only between epochs
    warmup_epochs: NonNegativeFloat = 0.0
    warmup_share: Share = 0.0  # of the run; the longer of the two applies
    first_share: Share = 0.0  # of the peak, where the warm-up starts
    final_share: Share = 0.0  # of the peak, where a cosine or linear fall ends
    milestones: tuple[Share, ...] = ()  # shares of the run at which `steps` multiplies the rate by `drop`
    drop: Share = 0.1


class Continuing(Settings):
    """How a run that starts from `weights` protects them."""

    head_steps: NonNegativeInt | None = None  # in which only new heads learn; default: a fifth of the run, up to 1,000
    backbone_share: Share = 0.01  # of the learning rate
    clip_norm: PositiveFloat | None = 1.0  # of the backbone's gradient; a new head can send it a huge one
    keep_statistics: bool = True  # of the backbone's batch norm


def learning_rate(settings: Optimising, setup: Setup, step: int) -> float:
    power = {"linear": 1, "sqrt": 0.5, "none": 0}[settings.scaling]
    peak = settings.lr * (setup.batch_size / REFERENCE_BATCH) ** power
    asked = max(settings.warmup_epochs * setup.steps_per_epoch, settings.warmup_share * setup.steps)
    warmup = int(min(asked, LONGEST_WARMUP_SHARE * setup.steps))
    if step < warmup:
        return peak * (settings.first_share + (1 - settings.first_share) * (step + 1) / warmup)
    if settings.schedule == "steps":
        return peak * settings.drop ** sum(step >= round(share * setup.steps) for share in settings.milestones)
    if settings.per_epoch:
        step = max(step - step % setup.steps_per_epoch, warmup)
    progress = (step - warmup) / (setup.steps - warmup)
    height = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[
        settings.schedule
    ]
    return peak * (settings.final_share + (1 - settings.final_share) * height)


def weight_decay(settings: Optimising, setup: Setup, step: int) -> float:
    final = settings.weight_decay if settings.final_weight_decay is None else settings.final_weight_decay
    return final + (settings.weight_decay - final) * (1 + math.cos(math.pi * step / setup.steps)) / 2


def build_optimiser(method: Method, settings: Optimising, backbone_share: float = 1.0) -> torch.optim.Optimizer:
    """All are fused, which lets a flag on the device skip a step. Each group has its `share` of the rate."""
    parts = {method.backbone: {"share": backbone_share}} | method.optimiser_settings()
    special = {parameter: tuple(own.items()) for part, own in parts.items() for parameter in part.parameters()}
    members: dict[tuple[bool, tuple[Any, ...]], list[torch.nn.Parameter]] = {}
    for parameter in method.parameters():
        if parameter.requires_grad:
            is_weight = settings.decay_vectors or parameter.squeeze().ndim > 1
            members.setdefault((is_weight, special.get(parameter, (("share", 1.0),))), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "adapt": is_weight, "share": 1.0, **dict(own)}
        for (is_weight, own), parameters in members.items()
    ]
    for group in groups:
        group["share"] *= 1.0 if group["adapt"] else settings.vector_share
    if adam := {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}.get(settings.name):
        return adam(groups, settings.lr, (settings.momentum, settings.second_momentum), settings.epsilon, fused=True)
    optimiser = (
        LARS(groups, settings.lr, settings.momentum, **LARS_VARIANTS[settings.lars])
        if settings.name == "lars"
        else torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=settings.nesterov, fused=True)
    )
    # Fused SGD would leave these uninitialised if its first step were skipped, or a parameter joined late.
    for parameters in members.values():
        for parameter in parameters:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser
