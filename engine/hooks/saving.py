"""Checkpoints: on a timer, on SIGTERM or Ctrl-C, on an error, and at the end. Then the final weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...common.collectives import ranks
from ...common.progress import say
from ...common.tensor_files import is_own_tensor_file
from ...methods import Output
from ...models.encoders.base import WEIGHTS_FILE
from ...pipelines.batch import Batch
from ..checkpoints import Checkpoint, CheckpointWriter
from ..launch import StopRequest, stop_requests
from .base import Hook, Run
from .divergence import Diverged


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and has saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class Checkpointing(Hook):
    """Last in each step, so that a checkpoint is of a step that every other hook has seen."""

    def __init__(self, run: Run, state: Callable[[], Checkpoint]) -> None:
        super().__init__(run)
        self._state = state
        self._writer = CheckpointWriter(run.folder.path, run.config.checkpoint, run.step)
        self._signals = ExitStack()
        self._request = StopRequest()

    def on_start(self) -> None:
        self._request = self._signals.enter_context(stop_requests())

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        run = self.run
        is_due = run.is_main and self._writer.is_due(run.step)
        signal, is_due_anywhere = run.hosts.all_reduce_max(self._request.signal, is_due)
        is_last = run.step == run.last_step
        if run.is_main and (signal or is_due_anywhere or is_last):
            self._writer.save(run.step, self._state())
        if signal:
            self._writer.wait()
            run.hosts.barrier()  # a launcher kills the other ranks as soon as one exits
            run.say(f"Stopped and saved at step {run.step:,}. Repeat the command to resume.")
            raise Interrupted(signal)
        if is_last:
            self._writer.wait_or_warn()  # the weights are smaller, and may yet fit
            self._signals.close()

    def on_error(self, error: Exception) -> None:
        """Any rank may save, as all hold the same state. In the middle of a step they may not."""
        run = self.run
        if isinstance(error, Diverged) or (run.is_mid_step and ranks() > 1):
            return
        try:
            self._writer.save_now(run.step, self._state())
        except Exception as failure:  # it must not hide the first error
            say(f"No checkpoint of step {run.step:,} could be saved: {failure}")
        else:
            if run.step:
                say(f"Step {run.step:,} is saved. Put the error right, and repeat the command to resume.")

    def close(self) -> None:
        self._signals.close()
        self._writer.close()


class FinalWeights(Hook):
    """First at the end, so that a failure in anything optional costs nothing."""

    def on_end(self) -> None:
        if self.run.is_main:
            self.run.task.encoder.save(self.run.folder.path / WEIGHTS_FILE, is_own_tensor_file)

    def on_error(self, error: Exception) -> None:
        weights = self.run.folder.path / WEIGHTS_FILE
        if self.run.step == self.run.last_step and weights.exists():
            self.run.say(f"Training is complete, and the backbone is in {weights}.")
