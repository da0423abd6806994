"""Metrics, collapse alarms and the progress line."""

from contextlib import ExitStack
from typing import Any

from ...common.progress import Progress
from ...methods import Output
from ...pipelines.batch import Batch
from ..checkpoints import Checkpoint
from ..monitors import Monitors
from ..step import section
from .base import Hook, Run


class Logging(Hook):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._monitors = Monitors(run.stepper.method, run.task.labels, run.config.monitor, run.task.device)
        self._first_step = run.step + 1
        self._progress = Progress("step", run.last_step, run.step, run.is_main)
        self._showing = ExitStack()

    def state(self) -> Checkpoint:
        probe = self._monitors.probe
        tensors = {} if probe is None else probe.state_dict(prefix="probe/")
        return Checkpoint(tensors, {"seconds": self.run.throughput.totals()})

    def restore(self, checkpoint: Checkpoint) -> None:
        self.run.throughput.add(checkpoint.values.get("seconds", {}))
        saved = section(checkpoint.tensors, "probe/")
        if saved and self._monitors.probe is not None:
            self._monitors.probe.load_state_dict(saved)

    def on_start(self) -> None:
        self._showing.enter_context(self._progress)

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        run = self.run
        self._monitors.observe(batch, output)
        if run.step == 1 and run.is_main:
            run.task.show(batch, run.folder.board)
        if run.is_log_step or run.step == self._first_step:
            self._log(output)

    def _log(self, output: Output) -> None:
        run = self.run
        values = self._monitors.read(run.step, output)
        values["lr"] = run.stepper.rate
        values["skipped"] = int(run.stepper.skipped)
        values |= run.throughput.read()
        values["epoch"] = run.step / run.order.steps_per_epoch
        values |= run.task.read_method(run.stepper.method)
        if run.is_main:
            run.folder.log(run.step, values)
        run.say(values.get("alarm", ""))

        loss = "non-finite" if values["loss"] is None else f"{values['loss']:.3f}"
        speed = f"{values['samples_per_second']:,.0f} {run.task.samples_are}/s"
        line = f"loss {loss}  {speed}  {values['data_wait']:.0%} waiting for data"
        self._progress.total = run.last_step
        self._progress.update(run.step, line, log=run.step in (self._first_step, run.last_step))
        run.throughput.restart()

    def on_end(self) -> None:
        self.close()

    def close(self) -> None:
        self._showing.close()
