"""Ending a run whose numbers have overflowed, so that it never passes for a finished one."""

from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import UserError
from ...methods import Output
from ...models.encoders.base import evaluating
from .base import Hook, Run

MOST_SKIPPED_IN_A_ROW = 50
MOST_SKIPPED_AT_THE_END = 3


class Diverged(UserError):
    def __init__(self, sign: str) -> None:
        super().__init__(f"The run diverged: {sign}. Start a new one with a lower --lr, or with --precision fp32.")


class DivergenceCheck(Hook):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._skipped: dict[int, Tensor] = {}  # the count after each of the last few steps
        self._healthy_step = run.step
        self._skipped_when_healthy = 0
        self._inputs: Any = None
        self._tap = run.stepper.method.backbone.register_forward_pre_hook(self._keep_inputs)

    def _keep_inputs(self, backbone: nn.Module, arguments: tuple[Any, ...]) -> None:
        if backbone.training and arguments and self.run.step + 1 == self.run.last_step:
            self._inputs = arguments[0]

    def on_start(self) -> None:
        self._skipped_when_healthy = int(self.run.stepper.skipped)
        self._skipped[self.run.step] = self.run.stepper.skipped.clone()

    def after_step(self, batch: Any, output: Output) -> None:
        run = self.run
        if run.step >= run.last_step - MOST_SKIPPED_AT_THE_END:
            self._skipped[run.step] = run.stepper.skipped.clone()
        if run.is_log_step:
            self._check_streak()
        if run.step == run.last_step:
            self._check_last_steps()
            self._check_features()

    def _check_streak(self) -> None:
        skipped = int(self.run.stepper.skipped)
        steps_since = self.run.step - self._healthy_step
        if skipped - self._skipped_when_healthy < steps_since:
            self._healthy_step = self.run.step
            self._skipped_when_healthy = skipped
        elif steps_since >= min(MOST_SKIPPED_IN_A_ROW, self.run.last_step):
            raise Diverged(f"every step since step {self._healthy_step:,} had a non-finite gradient")

    def _check_last_steps(self) -> None:
        before = self._skipped.get(self.run.step - MOST_SKIPPED_AT_THE_END)
        if before is not None and self.run.stepper.skipped - before == MOST_SKIPPED_AT_THE_END:
            raise Diverged(f"it ended in {MOST_SKIPPED_AT_THE_END} or more steps with a non-finite gradient")

    def _check_features(self) -> None:
        """No gradient has yet said anything about the last update, or about evaluation mode."""
        overflows = False
        if self._inputs is not None:
            backbone = self.run.stepper.method.backbone
            with evaluating(backbone), self.run.accelerator.autocast():
                features = backbone(self._inputs)
            overflows = not torch.linalg.vector_norm(features.float(), dim=-1).isfinite().all()
        if self.run.hosts.all_reduce_max(overflows)[0]:
            raise Diverged("its last weights give non-finite features")

    def close(self) -> None:
        self._tap.remove()
