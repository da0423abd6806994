"""The seam between the training loop and whatever watches or saves it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from accelerate import Accelerator

from ...common.collectives import rank
from ...common.progress import say
from ...evaluation.intervals import readable
from ...methods import Output
from ...pipelines.batch import Batch
from ...pipelines.order import Order
from ..checkpoints import Checkpoint
from ..config import Config
from ..launch import HostGroup
from ..run_folder import RunFolder
from ..step import Stepper
from ..tasks import Task
from ..throughput import Throughput


@dataclass
class Run:
    """What the loop shares with its hooks."""

    config: Config
    task: Task
    order: Order
    stepper: Stepper
    accelerator: Accelerator
    hosts: HostGroup
    folder: RunFolder
    throughput: Throughput
    step: int  # the number of steps taken
    last_step: int  # a hook lowers it to stop early
    is_mid_step: bool = False
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # by step

    @property
    def is_main(self) -> bool:
        """Rank 0 speaks, and writes to the run folder."""
        return rank() == 0

    @property
    def is_log_step(self) -> bool:
        """Here the host may wait for the device."""
        every = self.config.monitor.every or min(max(self.last_step // 100, 1), 50)
        return self.step % every == 0 or self.step == self.last_step or self.is_scoring_step

    @property
    def best_every(self) -> int | None:
        """The steps between scorings, in a run that keeps its best weights."""
        if self.config.best.score and self.task.has_validation_set:
            return self.config.best.every or self.order.steps_per_epoch
        return None

    @property
    def is_scoring_step(self) -> bool:
        """Before the end, where the weights are saved first."""
        if self.step == self.stepper.method.setup.steps:
            return False
        if self.best_every:
            return self.step % self.best_every == 0
        first_step = self.config.request.first_step
        steps = self.last_step - first_step
        # No more samples are scored than are trained on.
        affordable = steps * self.order.batch_size // min(self.order.size, 2 * self.config.monitor.samples)
        count = min(self.config.monitor.evaluations, affordable)
        return any(self.step == first_step + steps * part // count for part in range(1, count))

    def say(self, message: str) -> None:
        if self.is_main and message:
            say(message)


class Hook:
    """Every rank calls every hook, in the order of `Training.build_hooks`."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def state(self) -> Checkpoint:
        """What this hook adds to each checkpoint."""
        return Checkpoint({}, {})

    def restore(self, checkpoint: Checkpoint) -> None:
        """Before `on_start`, if the run resumes."""

    def on_start(self) -> None:
        """Before the first batch is asked for."""

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        """`run.step` counts this step already."""

    def on_end(self) -> None:
        """After the last step."""

    def on_error(self, error: Exception) -> None:
        """Only on the ranks that failed, so it may not use a collective."""

    def close(self) -> None:
        """However the run ends."""


def listed(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {text}" for name, text in readable(scores).items())
