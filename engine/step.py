"""One optimisation step. It never makes the host wait for the device."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..common.collectives import all_sum_, ranks
from ..common.errors import UserError
from ..methods import Method, Output
from ..models.backbone import Backbone
from ..models.norms import batch_norms, synchronise_batch_norms
from ..models.surgery import replace_layers
from .config import Config
from .optimisers import build_optimiser, learning_rate, weight_decay
from .training_backbone import TrainingBackbone

LONGEST_HEAD_WARMUP = 1000


class StatisticsGuard:
    """Undoes what a non-finite step did to the batch-norm statistics, and keeps them equal on all ranks."""

    def __init__(self, method: Method) -> None:
        self._layers, self._averaged = batch_norms(method), ranks() > 1 and not method.shares_batch_norm
        self.accept()

    def _buffers(self) -> list[Any]:
        return [buffer for layer in self._layers for buffer in (layer.running_mean, layer.running_var)]

    def accept(self) -> None:
        self._good = torch.cat(self._buffers()) if self._layers else torch.empty(0)

    def settle(self, skipped: Tensor) -> None:
        if buffers := self._buffers():
            current = all_sum_(torch.cat(buffers)) / ranks() if self._averaged else torch.cat(buffers)
            self._good = torch.where((skipped == 0) & current.isfinite().all(), current, self._good)
            torch._foreach_copy_(buffers, self._good.split([len(buffer) for buffer in buffers]))


class Stepper:
    """Owns the method on its device, and the optimiser. Without an accelerator it runs plainly, on any device."""

    def __init__(
        self, method: Method, config: Config, device: torch.device, accelerator: Accelerator | None = None
    ) -> None:
        if ranks() > 1 and method.shares_batch_norm:
            synchronise_batch_norms(method)
        method.to(device, torch.float64 if config.precision == "fp64" else None).train()
        compiled = device.type == "cuda" and config.chunks == 1 if config.compile is None else config.compile
        self._graphed = config.cuda_graphs and device.type == "cuda"
        if self._graphed and (not compiled or config.chunks > 1):
            raise UserError("cuda_graphs needs a compiled backbone for images, without gradient caching.")
        for layer in method.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
        frozen = method.backbone.pretrained and config.continuing.keep_statistics
        if compiled or frozen or config.chunks > 1:
            wrap = partial(TrainingBackbone, chunks=config.chunks, compiled=compiled, frozen_norms=frozen)
            replace_layers(method, Backbone, wrap)
            method.train()
        self.method, self._settings, self._accelerator = method, config.optimiser, accelerator
        self._continuing = continuing = config.continuing if method.backbone.pretrained else None
        self.optimiser = build_optimiser(method, config.optimiser, continuing.backbone_share if continuing else 1.0)
        self._head_steps = 0
        if continuing:
            usual = min(math.ceil(method.setup.steps / 5), LONGEST_HEAD_WARMUP)
            self._head_steps = usual if continuing.head_steps is None else continuing.head_steps
        self._model = accelerator.prepare_model(method) if accelerator else method
        self._scaler = accelerator.scaler if accelerator else None
        self._parameters = [parameter for group in self.optimiser.param_groups for parameter in group["params"]]
        self._guard = StatisticsGuard(method)
        self.skipped = torch.zeros((), device=device)  # steps that had a non-finite gradient
        self.rate = 0.0

    def __call__(self, batch: Any, step: int) -> Output:
        self.rate = learning_rate(self._settings, self.method.setup, step)
        decay = weight_decay(self._settings, self.method.setup, step)
        for group in self.optimiser.param_groups:
            group.update(lr=self.rate * group["share"], weight_decay=decay * group["adapt"])
        self.optimiser.zero_grad()
        if self._graphed:  # the graphs may now overwrite the last step's outputs
            torch.compiler.cudagraph_mark_step_begin()
        with self._accelerator.autocast() if self._accelerator else nullcontext():
            self.method.before_step(step)
        for parameter in self.method.restarted(step):
            for value in self.optimiser.state[parameter].values():
                value.zero_()
        output = self._model(batch)
        (self._accelerator.backward if self._accelerator else Tensor.backward)(output.loss)
        if step < self._head_steps:
            self.method.backbone.zero_grad()
        self.method.before_update(step)
        self._update()
        self.method.after_update(step)
        return output

    def _update(self) -> None:
        if self._scaler:
            self._scaler.unscale_(self.optimiser)
        # Gradients are equal on all ranks by now, and so is this verdict.
        norm = nn.utils.get_total_norm(
            [each.grad for each in self._parameters if each.grad is not None],
            foreach=self.skipped.device.type != "meta",
        )
        skip = (~norm.isfinite()).float()
        if self._settings.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._settings.clip_norm, norm)
        if self._continuing and self._continuing.clip_norm:
            nn.utils.clip_grad_norm_(self.method.backbone.parameters(), self._continuing.clip_norm)
        self.optimiser.found_inf = skip  # type: ignore[attr-defined]
        self.optimiser.step()
        if self._scaler:
            self._scaler.update()
        self._guard.settle(skip)
        self.skipped += skip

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
