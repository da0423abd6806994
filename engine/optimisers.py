"""The optimiser's settings, and its learning rate and weight decay as pure functions of the step."""

from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from ..common.errors import UserError
from ..common.schedules import Curve, cosine, linear, warmup_then_decay
from ..common.settings import Settings, Share
from ..methods import Method, Setup
from ..methods.ops import LARS, Muon
from ..models.backbone import Backbone
from ..models.tokens import VisionTransformer

REFERENCE_BATCH = 256
LONGEST_WARMUP_SHARE = 0.25  # so that a shortened run still reaches its peak and comes down
BATCH_POWERS = {"linear": 1, "sqrt": 0.5, "none": 0}
DECAYS: dict[str, Curve] = {"cosine": cosine, "linear": linear, "constant": lambda start, end, progress: start}
LARS_VARIANTS: dict[str, dict[str, Any]] = {
    "simclr": {"rate_in_momentum": True},
    "byol": {},
    "swav": {"separate_norms": True},
    "lewel": {"separate_norms": True, "rate_in_momentum": True},
    "clipped": {"separate_norms": True, "clip": True, "trust": 0.02},
}


class Optimising(Settings):
    name: Literal["adamw", "adam", "muon", "sgd", "lars"] = "adamw"
    """The optimiser. adam adds its weight decay to the gradient. muon is adamw with orthogonal steps for matrices."""
    lars: Literal["simclr", "byol", "swav", "lewel", "clipped"] = "byol"
    """Which paper's variant of LARS to use."""
    lr: NonNegativeFloat = 0.001
    """The peak learning rate at a batch of 256."""
    scaling: Literal["linear", "sqrt", "none"] = "linear"
    """How the learning rate follows the batch size."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """The momentum of SGD and LARS, and Adam's beta1."""
    second_momentum: float = Field(default=0.999, ge=0, lt=1)
    """Adam's beta2."""
    epsilon: PositiveFloat = 1e-8
    """Adam's epsilon."""
    nesterov: bool = False
    """Use Nesterov momentum in SGD."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay at the start of the run."""
    final_weight_decay: NonNegativeFloat | None = None
    """The weight decay at the end, reached along a cosine. Null keeps it constant."""
    decay_vectors: bool = False
    """Give biases and norm scales weight decay, and LARS, as weight matrices get."""
    vector_share: PositiveFloat = 1.0
    """The share of the learning rate that biases and norm scales get."""
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    """Each block of a vision transformer gets this share of the learning rate of the layer above it."""
    patch_share: PositiveFloat = 1.0
    """A further share of the learning rate for a vision transformer's patch embedding."""
    clip_norm: PositiveFloat | None = None
    """Clip the norm of the whole gradient to this."""
    clip_each_norm: PositiveFloat | None = None
    """Clip the norm of each tensor's gradient to this."""
    schedule: Literal["cosine", "linear", "steps", "constant"] = "cosine"
    """How the learning rate falls after the warmup."""
    per_epoch: bool = False
    """After the warmup, change the learning rate only between epochs."""
    warmup_epochs: NonNegativeFloat = 0.0
    """The length of the warmup. It takes at most a quarter of the run."""
    warmup_share: Share = 0.0
    """The length of the warmup as a share of the run. The longer of the two applies."""
    first_share: Share = 0.0
    """The share of the peak learning rate at which the warmup starts."""
    final_share: Share = 0.0
    """The share of the peak learning rate at which a cosine or linear schedule ends."""
    milestones: tuple[Share, ...] = ()
    """The shares of the run at which the steps schedule lowers the learning rate."""
    drop: Share = 0.1
    """The factor by which the learning rate falls at each milestone."""


class Continuing(Settings):
    head_steps: NonNegativeInt | None = None
    """The first steps, in which only the new heads learn. Null means a fifth of the run, up to 1,000."""
    backbone_share: Share = 0.01
    """The share of the learning rate that the pretrained backbone gets."""
    clip_norm: PositiveFloat | None = 1.0
    """Clip the norm of the backbone's gradient to this, as a new head can send it a huge one."""
    keep_statistics: bool = True
    """Freeze the running statistics of the backbone's batch norm."""


def learning_rate(settings: Optimising, setup: Setup, step: int) -> float:
    peak = settings.lr * (setup.batch_size / REFERENCE_BATCH) ** BATCH_POWERS[settings.scaling]
    steps = setup.steps - setup.first_step
    step -= setup.first_step
    asked = max(settings.warmup_epochs * setup.steps_per_epoch, settings.warmup_share * steps)
    warmup = int(min(asked, LONGEST_WARMUP_SHARE * steps))
    if step >= warmup and settings.schedule == "steps":
        return peak * settings.drop ** sum(step >= round(share * steps) for share in settings.milestones)
    if step >= warmup and settings.per_epoch:
        step = max(step - step % setup.steps_per_epoch, warmup)
    decay = DECAYS.get(settings.schedule, cosine)
    return peak * warmup_then_decay(step, steps, warmup, settings.first_share, settings.final_share, decay)


def weight_decay(settings: Optimising, setup: Setup, step: int) -> float:
    final = settings.weight_decay if settings.final_weight_decay is None else settings.final_weight_decay
    return cosine(settings.weight_decay, final, step / setup.steps)


def _layer_matrices(method: Method) -> set[torch.Tensor]:
    """The weights that map one vector to another. Tokens, tables and prototypes are lists of vectors instead."""
    layers = [layer for layer in method.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
    return {layer.weight for layer in layers if getattr(layer, "groups", 1) == 1}


def shares_by_layer(backbone: Backbone, settings: Optimising) -> dict[torch.Tensor, float]:
    """Layer-wise rates. Embeddings and tokens lie below the first block, and the last norm above the last."""
    if settings.layer_decay == settings.patch_share == 1:
        return {}
    if not isinstance(backbone, VisionTransformer):
        raise UserError(f"{backbone.family} takes no layer_decay or patch_share: they are for vision transformers.")
    blocks = backbone.blocks
    depths = {parameter: depth for depth, block in enumerate(blocks, 1) for parameter in block.parameters()}
    shares: dict[torch.Tensor, float] = {}
    outside = 0
    for parameter in backbone.parameters():
        if parameter in depths:
            outside = len(blocks) + 1
        shares[parameter] = settings.layer_decay ** (len(blocks) + 1 - depths.get(parameter, outside))
    for parameter in backbone.patch_layer.parameters():
        shares[parameter] *= settings.patch_share
    return shares


def parameter_groups(
    method: Method, settings: Optimising, backbone_share: float, layer_shares: dict[torch.Tensor, float]
) -> list[dict[str, Any]]:
    """Each group has its `share` of the rate. Those that `adapt` get weight decay and LARS."""
    parts = {method.backbone: {"share": backbone_share}} | method.optimiser_settings()
    overrides = {
        parameter: own
        for part, own in parts.items()
        for parameter in (part.parameters() if isinstance(part, torch.nn.Module) else [part])
    }
    matrices = _layer_matrices(method) if settings.name == "muon" else set()
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for parameter in method.parameters():
        if parameter.requires_grad:
            is_weight = settings.decay_vectors or parameter.squeeze().ndim > 1
            options = {"adapt": is_weight, "share": 1.0, "orthogonal": parameter in matrices}
            options |= overrides.get(parameter, {})
            options["share"] *= 1.0 if is_weight else settings.vector_share
            options["share"] *= layer_shares.get(parameter, 1.0)
            groups.setdefault(tuple(options.items()), options | {"params": []})["params"].append(parameter)
    return list(groups.values())


def build_optimiser(
    groups: list[dict[str, Any]], settings: Optimising, capturable: bool = False, bfloat16: bool = False
) -> torch.optim.Optimizer:
    """All are fused, which lets a flag on the device skip a step."""
    betas = settings.momentum, settings.second_momentum
    if settings.name == "muon":
        dtype = torch.bfloat16 if bfloat16 else None
        return Muon(groups, settings.lr, betas, settings.epsilon, fused=True, capturable=capturable, dtype=dtype)
    if settings.name in ("adamw", "adam"):
        adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        return adam(groups, settings.lr, betas, settings.epsilon, fused=True, capturable=capturable)
    optimiser: torch.optim.SGD
    if settings.name == "lars":
        optimiser = LARS(groups, settings.lr, settings.momentum, **LARS_VARIANTS[settings.lars])
    else:
        optimiser = torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=settings.nesterov, fused=True)
    # Fused SGD would leave these uninitialised if its first step were skipped, or a parameter joined late.
    for group in groups:
        for parameter in group["params"]:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


def copies_of_weights(settings: Optimising) -> int:
    """The optimiser's state and buffers, in multiples of the trained weights."""
    return (1 if settings.name == "sgd" else 2) + bool(settings.clip_each_norm)


class Schedule:
    """Gives the optimiser each step's rate and weight decay through numbers on the device, as a CUDA graph needs."""

    def __init__(
        self, optimiser: torch.optim.Optimizer, settings: Optimising, setup: Setup, captured: bool = False
    ) -> None:
        self._groups = optimiser.param_groups
        self._settings = settings
        self._setup = setup
        device = self._groups[0]["params"][0].device
        dtype = torch.float64 if device.type == "cpu" else torch.float32  # as each fused kernel reads the rate
        self._shares = torch.tensor([group["share"] for group in self._groups], dtype=dtype, device=device)
        self._rates = torch.zeros_like(self._shares)
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, weight_decay=0.0)
        # A fused kernel takes its decay from the host. AdamW's is a plain shrinking, which can be done beside it.
        self._shrinks = captured and settings.name in ("adamw", "muon") and settings.final_weight_decay is not None
        self._decay = self._rates.new_zeros(())
        self.rate = 0.0

    def set_step(self, step: int) -> None:
        self.rate = learning_rate(self._settings, self._setup, step)
        torch.mul(self._shares, self.rate, out=self._rates)
        decay = weight_decay(self._settings, self._setup, step)
        if self._shrinks:
            self._decay.fill_(decay)
        else:
            for group in self._groups:
                group["weight_decay"] = decay * group["adapt"]

    @property
    def phase(self) -> tuple[float, ...]:
        """What the host still passes to the kernels."""
        return tuple(group["weight_decay"] for group in self._groups)

    @torch.no_grad()
    def shrink_weights(self, skip: torch.Tensor) -> None:
        for group in self._groups if self._shrinks else ():
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["adapt"] and weights:
                torch._foreach_mul_(weights, (1 - group["lr"] * self._decay * (1 - skip)).to(weights[0].dtype))
