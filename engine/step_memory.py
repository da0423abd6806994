"""Estimating the memory of a training step without taking one.

The method runs once on the meta device, with stand-ins for its backbones. That gives the memory of its heads and loss,
and the passes that it asks for. Each kind of pass is then measured on the real backbone, with a tiny batch.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..methods import Method
from ..models.backbone import Backbone, Features
from ..models.memory import AllocationTrace, PassMemory, autocasting, blank_views, measure_pass
from ..models.tokens import VisionTransformer
from ..pipelines.batch import Batch
from .training_vit import TrainingViT

META = torch.device("meta")


class Pass(NamedTuple):
    memory: PassMemory
    samples: int


@dataclass(frozen=True)
class StepMemory:
    """In bytes, beyond the weights, the optimiser's state and the batch."""

    heads: int
    passes: list[Pass]

    def peak(self, chunks: int) -> int:
        if chunks > 1:  # nothing outlives a chunk but its output
            return self.heads + max((memory.peak(-(-samples // chunks)) for memory, samples in self.passes), default=0)
        kept = sum(memory.kept(samples) for memory, samples in self.passes)
        passing = max((memory.peak(samples) - memory.kept(samples) for memory, samples in self.passes), default=0)
        return self.heads + kept + passing


class _PassMeter:
    """Measures each kind of pass once, and lists them all."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._known: dict[Hashable, PassMemory] = {}
        self.passes: list[Pass] = []

    def outputs(
        self, backbone: Backbone, kind: Hashable, views: Tensor, run: Callable[[Tensor], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Meta tensors like those that `run` would make of `views`."""
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in backbone.parameters())
        key = backbone, kind, views.shape[1:], learns

        def trial(samples: int) -> Sequence[Tensor]:
            with autocasting(self._device, self._dtype):
                return run(blank_views(samples, views.shape[1:], self._dtype, self._device))

        if key not in self._known:
            self._known[key] = measure_pass(backbone, trial, self._device)
        self.passes.append(Pass(self._known[key], len(views)))
        shapes = self._known[key].output_shapes
        dtype = torch.promote_types(self._dtype, torch.float32)
        return [torch.empty(len(views), *shape, dtype=dtype, device=META, requires_grad=learns) for shape in shapes]


class _MeteredBackbone(Backbone):
    def __init__(self, real: Backbone, meter: _PassMeter) -> None:
        super().__init__(nn.Identity())
        real = TrainingViT(real) if isinstance(real, VisionTransformer) else real
        self.width = real.width
        self.front = copy.deepcopy(real.front).to(META)
        self._measure = lambda *arguments: meter.outputs(real, *arguments)
        self._forward = real.forward
        self._features = real.features

    def _forward_stack(self, inputs: Tensor, spatial: bool) -> Tensor:
        (output,) = self._measure(spatial, inputs, lambda views: [self._forward(views, spatial)])
        return output

    def features(self, inputs: Tensor, keep: Tensor | None = None, mask: Tensor | None = None) -> Features:
        kept = None if keep is None else keep.shape[1]

        def run(views: Tensor) -> list[Tensor]:
            first = None if kept is None else torch.arange(kept, device=views.device).expand(len(views), -1)
            pooled, tokens, grid = self._features(views, first)
            return [pooled, tokens, views.new_empty(len(views), *grid, 0)]

        pooled, tokens, grid = self._measure(("features", kept), inputs, run)
        return Features(pooled, tokens, (grid.shape[1], grid.shape[2]))


def _meta_copy(method: Method, meter: _PassMeter) -> Method:
    copies: dict[int, Any] = {id(method.setup): method.setup}
    for layer in method.modules():
        if isinstance(layer, Backbone):
            copies[id(layer)] = _MeteredBackbone(layer, meter)
    for parameter in method.parameters():
        copies[id(parameter)] = nn.Parameter(parameter.to(META), parameter.requires_grad)
    for buffer in method.buffers():
        copies[id(buffer)] = buffer.to(META)
    return copy.deepcopy(method, copies)


def measure_step(
    method: Method, shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype
) -> StepMemory:
    """For a method on `device`, and a batch whose stacks have these shapes. The method is left as it was."""
    meter = _PassMeter(device, dtype)
    view_type = torch.promote_types(dtype, torch.float32)
    stacks = tuple(blank_views(shape[0], shape[1:], view_type, META) for shape in shapes)
    batch = Batch(torch.arange(len(stacks[0]) // method.setup.views[0], device=META), stacks)
    with torch.random.fork_rng(devices=[]), AllocationTrace(META.type) as allocations:
        try:
            twin = _meta_copy(method, meter)
            state = allocations.history[allocations.mark()]
            twin.draw(batch)
            twin(batch).loss.backward()
        except (RuntimeError, TypeError, AttributeError):
            # A user's own method may read values, which the meta device lacks. Most pass each view once.
            meter.passes.clear()
            for stack in stacks:
                _MeteredBackbone(method.backbone, meter)(stack)
            return StepMemory(0, meter.passes)
    return StepMemory(max(allocations.history) - state, meter.passes)
