"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

import tempfile
from pathlib import Path
from typing import Any

from torch.profiler import profile

from ...common.files import write_text
from ...common.ownership import is_run_file
from ...methods import Output
from ...pipelines.batch import Batch
from ..run_folder import TRACE_FILE
from .base import Hook, Run

WARMUP_STEPS = 5  # past compilation and the capture of a CUDA graph
TRACED_STEPS = 3


class Profiling(Hook):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._stop = min(run.step + WARMUP_STEPS + TRACED_STEPS, run.last_step)
        self._start = max(self._stop - TRACED_STEPS, run.step)
        self._profiler: profile | None = None

    def on_start(self) -> None:
        self._start_if_due()

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        if self._profiler is not None and self.run.step == self._stop:
            self._write(self._profiler)
        self._start_if_due()

    def _start_if_due(self) -> None:
        if self.run.is_main and self.run.step == self._start < self._stop:
            self._profiler = profile()
            self._profiler.start()

    def _write(self, profiler: profile) -> None:
        self.close()
        path = self.run.folder.path / TRACE_FILE
        with tempfile.TemporaryDirectory() as scratch:  # the profiler does not report a failed write
            trace = Path(scratch, TRACE_FILE)
            profiler.export_chrome_trace(str(trace))
            write_text(path, trace.read_text(errors="replace"), is_run_file)
        self.run.say(f"The trace of steps {self._start + 1:,} to {self._stop:,} is in {path}.")

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None
