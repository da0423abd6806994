"""Ending a run whose numbers have overflowed, so that it never passes for a finished one."""

from typing import Any

from torch import Tensor, nn

from ...common.errors import UserError
from ...methods import Output
from ...models.encoders.base import evaluating
from ...pipelines.batch import Batch
from .base import Hook, Run

MOST_SKIPPED_IN_A_ROW = 50
MOST_SKIPPED_AT_THE_END = 3
CHECKED_SAMPLES = 16


class Diverged(UserError):
    def __init__(self, sign: str) -> None:
        super().__init__(f"The run diverged: {sign}. Start a new one with a lower --lr, or with --precision fp32.")


class DivergenceCheck(Hook):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._skipped: dict[int, Tensor] = {}  # the count after each of the last few steps
        self._healthy_step = run.step
        self._skipped_when_healthy = 0

    def on_start(self) -> None:
        self._skipped_when_healthy = int(self.run.stepper.skipped)
        self._skipped[self.run.step] = self.run.stepper.skipped.clone()

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        run = self.run
        if run.step >= run.last_step - MOST_SKIPPED_AT_THE_END:
            self._skipped[run.step] = run.stepper.skipped.clone()
        if run.is_log_step:
            self._check_streak()
        if run.step == run.last_step:
            self._check_last_steps()
            self._check_features(batch)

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

    def _check_features(self, batch: Batch[Any]) -> None:
        """No gradient has yet said anything about the last update, or about evaluation mode."""
        backbone = self.run.task.backbone
        values = [parameter.detach() for parameter in backbone.parameters()]
        if hasattr(batch.stacks[0], "split"):  # a recommender's views are not samples
            with evaluating(backbone), self.run.accelerator.autocast():
                values.append(backbone(batch.stacks[0].split(CHECKED_SAMPLES)[0]).float())
        overflows = not nn.utils.get_total_norm(values).isfinite()
        if self.run.hosts.all_reduce_max(overflows)[0]:
            raise Diverged("its last weights, or the features that they give, overflow")
