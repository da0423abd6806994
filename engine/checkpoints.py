"""Checkpoints: one safetensors file a step, written in the background and pruned."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ..common.errors import UserError
from ..common.progress import say
from ..common.settings import Settings
from ..common.tensor_files import DamagedFile, read_tensors, write_tensors
from ..models.encoders.base import checkpoint_path, is_checkpoint, read_newest, saved_steps


class Saving(Settings):
    minutes: PositiveFloat = 10.0
    """Minutes between checkpoints."""
    steps: PositiveInt | None = None
    """Also save at multiples of this step."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay on the disk."""


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    values: dict[str, Any]  # stored as JSON

    @property
    def step(self) -> int:
        return self.values["step"]


def read_latest(run: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    paths = saved_steps(run)
    return read_newest(paths, _read) if paths else None


def _read(path: Path) -> Checkpoint:
    tensors, values = read_tensors(path)
    if not isinstance(values.get("step"), int) or values["step"] < 0:
        raise DamagedFile(f"{path} is damaged: it does not say which step it is of.")
    return Checkpoint(tensors, values)


class CheckpointWriter:
    def __init__(self, run: Path, settings: Saving, saved_step: int = 0) -> None:
        self._run = run
        self._settings = settings
        self._saved_step = saved_step
        self._saved_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    def is_due(self, step: int) -> bool:
        on_count = self._settings.steps is not None and step % self._settings.steps == 0
        return on_count or time.monotonic() - self._saved_at >= 60 * self._settings.minutes

    def save(self, step: int, state: Checkpoint) -> None:
        """Copy the state, and return while it is written."""
        self.wait_or_warn()
        tensors = {
            name: value.detach().to("cpu", non_blocking=True, copy=True) for name, value in state.tensors.items()
        }
        copied = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None
        self._writing = self._thread.submit(self._write, step, Checkpoint(tensors, state.values), copied)
        self._saved_at = time.monotonic()

    def save_now(self, step: int, state: Checkpoint) -> None:
        """Return once this step is on the disk. It is not written twice."""
        with suppress(UserError):
            self.wait()
        if step != self._saved_step:
            self.save(step, state)
            self.wait()

    def _write(self, step: int, state: Checkpoint, copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            copied.synchronize()
        if not all(value.isfinite().all() for value in state.tensors.values()):
            raise UserError(f"Step {step} holds non-finite values, and was not saved.")
        path = checkpoint_path(self._run, step)
        write_tensors(path, state.tensors, {"step": step, **state.values}, is_checkpoint)
        self._saved_step = step
        earlier = [each for each in saved_steps(self._run) if each <= path]
        for stale in earlier[: -self._settings.keep]:
            stale.unlink(missing_ok=True)

    def wait(self) -> None:
        """Until the last checkpoint is on the disk. Raises UserError if it could not be written."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def wait_or_warn(self) -> None:
        try:
            self.wait()
        except UserError as error:  # space may be freed before the next one
            say(f"{error} The last good checkpoint is kept, and the run goes on.")

    def close(self) -> None:
        self._thread.shutdown()
