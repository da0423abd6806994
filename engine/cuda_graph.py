"""Replaying a whole training step as one CUDA graph, which spares the host its launches."""

from collections.abc import Callable, Hashable

import torch

from ..common.collectives import ranks
from ..methods import Method, Output
from ..pipelines.batch import Batch
from .config import Config

WARMUP_STEPS = 3  # in which kernels compile, and the optimiser makes its state


def capture_obstacle(method: Method, config: Config, device: torch.device) -> str | None:
    """Why this run's steps cannot be captured, if they cannot."""
    obstacles = {
        "there is no GPU": device.type != "cuda",
        "the run has several processes": ranks() > 1,
        "the batch is split into chunks": (config.chunks or 1) > 1,
        f"{type(method).__name__} changes its step from the host": not method.capturable,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


class CapturedStep:
    """Runs steps as usual until several in a row are alike. It then captures one, and replays it while they stay so."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Capture needs a stream other than the default one, and autograd needs the warm-up on that stream too.
        self._stream = torch.cuda.Stream(device)
        self._kind: Hashable = None
        self._steps_alike = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Batch, Output] | None = None

    def __call__(self, step: Callable[[Batch], Output], batch: Batch, phase: Hashable) -> Output:
        """A replay overwrites the output that the last one gave."""
        kind = phase, *(stack.shape for stack in batch.stacks)
        if kind != self._kind:
            self._kind = kind
            self._steps_alike = 0
            self._captured = None
        self._steps_alike += 1
        if self._steps_alike <= WARMUP_STEPS:
            return self._warm_up(step, batch)
        self._captured = self._captured or self._capture(step, batch)
        graph, inputs, output = self._captured
        for static, fresh in zip((inputs.ids, *inputs.stacks), (batch.ids, *batch.stacks), strict=True):
            static.copy_(fresh)
        graph.replay()
        return output

    def _warm_up(self, step: Callable[[Batch], Output], batch: Batch) -> Output:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            output = step(batch)
        main.wait_stream(self._stream)
        return output

    def _capture(self, step: Callable[[Batch], Output], batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, Output]:
        inputs = Batch(batch.ids.clone(), tuple(stack.clone() for stack in batch.stacks))  # the rest is the host's
        graph = torch.cuda.CUDAGraph()
        # The loader's threads go on pinning memory and copying meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            output = step(inputs)
        return graph, inputs, output
