"""One optimisation step. It never makes the host wait for the device."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..common.collectives import all_sum_, ranks
from ..common.devices import can_compile
from ..common.errors import UserError
from ..methods import Method, Output
from ..methods.ops.scaling import TensorScaler
from ..models.adapters import Adapters
from ..models.backbone import Backbone
from ..models.norms import running_statistics, synchronise_batch_norms
from ..models.surgery import replace_layers, use_channels_last
from ..models.tokens import VisionTransformer, as_vision_transformer
from ..pipelines.batch import Batch
from .config import Config
from .cuda_graph import CapturedStep, capture_obstacle
from .optimisers import Schedule, build_optimiser, parameter_groups, shares_by_layer
from .training_backbone import TrainingBackbone
from .training_vit import TrainingViT

LONGEST_HEAD_WARMUP = 1000


class StatisticsGuard:
    """Undoes what a non-finite step did to the batch-norm statistics, and keeps them equal on all ranks."""

    def __init__(self, method: Method) -> None:
        self._buffers = running_statistics(method)
        self._averaged = ranks() > 1 and not method.shares_batch_norm
        self._good = torch.cat(self._buffers) if self._buffers else torch.empty(0)
        self._good_parts = self._good.split([len(buffer) for buffer in self._buffers]) if self._buffers else ()

    def accept(self) -> None:
        if self._buffers:
            torch.cat(self._buffers, out=self._good)

    def settle(self, skipped: Tensor) -> None:
        if self._buffers:
            current = torch.cat(self._buffers)
            if self._averaged:
                current = all_sum_(current) / ranks()
            torch.where((skipped == 0) & current.isfinite().all(), current, self._good, out=self._good)
            torch._foreach_copy_(self._buffers, self._good_parts)


def place_method(method: Method, config: Config, device: torch.device) -> None:
    """Move it to the device, in the run's type and memory layout."""
    method.to(device, torch.float64 if config.precision == "fp64" else None).train()
    use_channels_last(method)


def _prepare_method(method: Method, config: Config, device: torch.device) -> None:
    if config.compile and not can_compile(device):
        raise UserError(
            "--compile needs a C compiler, and on a GPU Triton too. `viewmill doctor` says what is missing."
        )
    compiled = device.type == "cuda" and can_compile(device) if config.compile is None else config.compile
    if ranks() > 1 and method.shares_batch_norm:
        synchronise_batch_norms(method)
    chunks = config.chunks or 1
    frozen_norms = method.backbone.pretrained and config.continuing.keep_statistics

    def wrapped(backbone: Backbone) -> Backbone:
        if isinstance(backbone, VisionTransformer):
            return TrainingViT(backbone, chunks, compiled, frozen_norms, config.pack_crops)
        if compiled or frozen_norms or chunks > 1:
            return TrainingBackbone(backbone, chunks, compiled, frozen_norms)
        return backbone

    place_method(method, config, device)
    replace_layers(method, Backbone, wrapped)
    method.train()  # the wrappers freeze their norms here


class Stepper:
    """Owns the method on its device, and the optimiser. Without an accelerator it runs plainly, on any device."""

    def __init__(
        self, method: Method, config: Config, device: torch.device, accelerator: Accelerator | None = None
    ) -> None:
        layer_shares = shares_by_layer(method.backbone, config.optimiser)
        if config.drop_tokens.is_used:
            as_vision_transformer(method.backbone)
        _prepare_method(method, config, device)
        self.method = method
        self._dropping = config.drop_tokens
        self._transformers = [layer for layer in method.modules() if isinstance(layer, TrainingViT)]
        self._settings = config.optimiser
        self._accelerator = accelerator
        if accelerator and accelerator.ddp_handler:
            accelerator.ddp_handler.find_unused_parameters = method.backbone.has_unused_parameters
        self._model = accelerator.prepare_model(method) if accelerator else method
        self._scaler = accelerator.scaler if accelerator else None

        self.capture_obstacle = capture_obstacle(method, config, device) if config.cuda_graphs else None
        self._captured = CapturedStep(device) if config.cuda_graphs and not self.capture_obstacle else None
        self._continuing = config.continuing if method.backbone.pretrained else None
        backbone_share = self._continuing.backbone_share if self._continuing else 1.0
        capturable = self._captured is not None and device.type == "cuda"
        bfloat16 = accelerator is not None and accelerator.mixed_precision == "bf16"
        groups = parameter_groups(method, config.optimiser, backbone_share, layer_shares)
        self.optimiser = build_optimiser(groups, config.optimiser, capturable, bfloat16)
        self._schedule = Schedule(self.optimiser, config.optimiser, method.setup, self._captured is not None)
        self._parameters = [parameter for group in self.optimiser.param_groups for parameter in group["params"]]
        adapters = [layer for layer in method.modules() if isinstance(layer, Adapters)]
        self._below_heads = nn.ModuleList([method.backbone, *adapters])
        self._has_heads = not set(self._parameters) <= set(self._below_heads.parameters())
        self._clipper = TensorScaler()
        self._guard = StatisticsGuard(method)
        self.skipped = torch.zeros((), device=device)  # steps that had a non-finite gradient

    @property
    def rate(self) -> float:
        return self._schedule.rate

    @property
    def _head_steps(self) -> int:
        """The first steps, in which a pretrained backbone stays as it is."""
        if self._continuing is None or self.method.setup.first_step or not self._has_heads:
            return 0
        usual = min(math.ceil(self.method.setup.steps / 5), LONGEST_HEAD_WARMUP)
        return usual if self._continuing.head_steps is None else self._continuing.head_steps

    def _dropped_share(self, step: int) -> float:
        return self._dropping.share(step / self.method.setup.steps)

    def __call__(self, batch: Batch[Any], step: int) -> Output:
        self._prepare(batch, step)
        if self._captured is None:
            return self._train(step, batch)
        phase = self.method.phase(step), self._schedule.phase, step < self._head_steps, self._dropped_share(step)
        return self._captured(partial(self._train, step), batch, phase)

    def _prepare(self, batch: Batch[Any], step: int) -> None:
        """The host's part of a step, which a CUDA graph leaves out."""
        self._schedule.set_step(step)
        for transformer in self._transformers:
            transformer.dropped_share = self._dropped_share(step)
        with self._accelerator.autocast() if self._accelerator else nullcontext():
            self.method.before_step(step)
            self.method.draw(batch)
        for parameter in self.method.restarted(step):
            for value in self.optimiser.state[parameter].values():
                value.zero_()

    def _train(self, step: int, batch: Batch[Any]) -> Output:
        self.optimiser.zero_grad()
        output = self._model(batch)
        if self._accelerator:
            self._accelerator.backward(output.loss)
        else:
            output.loss.backward()
        if step < self._head_steps:
            self._below_heads.zero_grad()
        self.method.before_update(step)
        gradient_norm = self._update()
        self.method.after_update(step)
        return output.detached(gradient_norm=gradient_norm)

    def _update(self) -> Tensor:
        """Returns the norm of the gradient, before any clipping."""
        if self._scaler:
            self._scaler.unscale_(self.optimiser)
        # Gradients are equal on all ranks by now, and so is the verdict on them.
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients)) if gradients else self.skipped.new_zeros(1)
        norm = torch.linalg.vector_norm(norms)
        skip = (~norm.isfinite()).float()
        if self._settings.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._settings.clip_norm, norm)
        if self._settings.clip_each_norm and gradients:
            self._clipper.scale_(gradients, (self._settings.clip_each_norm / (norms + 1e-6)).clamp_(max=1))
        if self._continuing and self._continuing.clip_norm:
            nn.utils.clip_grad_norm_(self.method.backbone.parameters(), self._continuing.clip_norm)
        self._schedule.shrink_weights(skip)
        self.optimiser.found_inf = skip  # type: ignore[attr-defined]
        self.optimiser.step()
        if self._scaler:
            self._scaler.update()
        self._guard.settle(skip)
        self.skipped += skip
        return norm

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors, and values for JSON."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.method.named_parameters()}
        tensors = {f"method/{name}": value for name, value in self.method.state_dict().items()}
        for parameter, state in self.optimiser.state.items():
            tensors |= {f"optimiser/{names[parameter]}/{key}": value for key, value in state.items()}
        return tensors | {"skipped": self.skipped}, {"scaler": self._scaler.state_dict() if self._scaler else None}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.method.load_state_dict(section(tensors, "method/"))
        parameters = dict(self.method.named_parameters())
        for path, value in section(tensors, "optimiser/").items():
            name, key = path.split("/")
            # Fused optimisers need their state laid out in memory as the parameter is.
            blank = torch.empty_like(parameters[name]) if key != "step" else self.skipped.new_empty(())
            self.optimiser.state[parameters[name]][key] = blank.copy_(value)
        self.skipped.copy_(tensors["skipped"])
        if self._scaler and values["scaler"]:
            self._scaler.load_state_dict(values["scaler"])
        self._guard.accept()


def section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
