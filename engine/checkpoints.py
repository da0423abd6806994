"""Checkpoints: one safetensors file a step, written in the background and pruned."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ..common.errors import UserError
from ..common.files import PARTIAL_SUFFIX
from ..common.progress import say
from ..common.settings import Settings
from ..common.tensor_files import DamagedFile, read_tensors, write_tensors
from ..models.encoders.base import saved_steps


class Saving(Settings):
    minutes: PositiveFloat = 10.0
    steps: PositiveInt | None = None  # also at multiples of this step
    keep: PositiveInt = 2


def read_latest(run: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """The newest checkpoint that is whole."""
    paths = saved_steps(run)
    for path in reversed(paths):
        try:
            return read_tensors(path)
        except DamagedFile as error:
            if path == paths[0]:
                raise
            say(f"{error} Going back to the checkpoint before it.")
    return None


class CheckpointWriter:
    def __init__(self, run: Path, settings: Saving) -> None:
        self._run, self._settings = run, settings
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._last = time.monotonic()

    def is_due(self, step: int) -> bool:
        on_count = self._settings.steps is not None and step % self._settings.steps == 0
        return on_count or time.monotonic() - self._last >= 60 * self._settings.minutes

    def save(self, step: int, tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
        """Copy the state, and return while it is written."""
        try:
            self.wait()
        except UserError as error:  # space may be freed before the next one, so the run goes on
            say(f"{error} The last good checkpoint is kept, and training continues.")
        snapshot = {name: value.detach().to("cpu", non_blocking=True, copy=True) for name, value in tensors.items()}
        copied = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None
        self._writing = self._thread.submit(self._write, step, snapshot, description, copied)
        self._last = time.monotonic()

    def _write(self, step: int, tensors: dict[str, Tensor], description: dict[str, Any], copied: Any) -> None:
        if copied is not None:
            copied.synchronize()
        if not all(value.isfinite().all() for value in tensors.values()):
            raise UserError(f"Step {step} holds non-finite values, and was not saved.")
        path = self._run / "checkpoints" / f"step-{step:09d}.safetensors"
        write_tensors(path, tensors, {"step": step, **description})
        earlier = [each for each in saved_steps(self._run) if each <= path]
        for stale in (
            *earlier[: -self._settings.keep],
            *path.parent.glob(f"*{PARTIAL_SUFFIX}"),
            *path.parent.glob(".tmp*"),
        ):
            stale.unlink()

    def wait(self) -> None:
        """Until the last checkpoint is on the disk. Raises UserError if it could not be written."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
