"""Writing to a run's folder: the lock, the record and the logs."""

import fcntl
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import yaml

from ..common.errors import UserError
from ..common.files import WORK_PREFIX, publish, refuse_existing, write_text
from ..common.ownership import RECORD_FILE, RUN_FILES, is_run_file, is_run_folder
from ..common.progress import say
from ..common.tensor_files import is_own_tensor_file
from ..evaluation.intervals import is_detail
from ..models.encoders.base import WEIGHTS_FILE
from .run_record import BEST_FILE, METRICS_FILE, read_metrics

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

TRACE_FILE = "trace.json"
LOCK_WAIT_SECONDS = 5  # for the processes of a killed launch to save and go


class RunFolder:
    """Only rank 0 writes. A folder becomes a run's only if it holds none of the names in RUN_FILES."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / f"{WORK_PREFIX}scratch"  # for the loader, until the run is finished
        self.record: dict[str, Any] = {}
        self.listeners: list[Callable[[int, dict[str, float]], None]] = []  # get each step's numbers too
        self._first_step = 1
        self._last_row: dict[str, Any] = {}  # of the metrics file
        self._open_files = ExitStack()
        self._refuse_foreign_files()

    def _refuse_foreign_files(self) -> None:
        if is_run_folder(self.path):
            for name in (WEIGHTS_FILE, BEST_FILE):
                if os.path.lexists(self.path / name):
                    refuse_existing(self.path / name, unless=is_own_tensor_file)
            return
        for name in RUN_FILES:
            if os.path.lexists(self.path / name):
                raise UserError(
                    f"{self.path} is not a run of viewmill's, or its {RECORD_FILE} is damaged. "
                    f"It holds {name}, which would be lost. Choose another --out."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._open_files.close()

    def lock(self) -> None:
        """Until the `with` block ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._open_files.enter_context((self.path / ".lock").open("a"))
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a run folder: {error.strerror}.") from error
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.1)
        raise UserError(f"{self.path} is in use by another run.")

    def begin(self, step: int, record: dict[str, Any]) -> None:
        """Write down the run, and drop what is left of steps that are about to be repeated."""
        self._first_step = step + 1
        earlier = json.loads((self.path / RECORD_FILE).read_bytes()) if is_run_folder(self.path) else {}
        self.update(record | {"finished": False})
        self._write_config(earlier.get("settings"))
        self._rewrite_metrics([row for row in read_metrics(self.path) if row["step"] <= step])
        for unfinished in self.path.glob(f"checkpoints/{WORK_PREFIX}*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        if step == 0:
            self._remove_best()

    def _write_config(self, earlier_settings: object) -> None:
        path = self.path / "config.yaml"
        if path.is_file() and path.read_bytes() != _as_yaml(earlier_settings).encode():
            say(f"{path} has been edited, and is left as it is. The run's settings are in {RECORD_FILE}.")
        else:
            write_text(path, _as_yaml(self.record["settings"]), is_run_file)

    def finish(self) -> None:
        self.update({"finished": True})
        self._remove_best()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _remove_best(self) -> None:
        if is_own_tensor_file(self.path / BEST_FILE):
            (self.path / BEST_FILE).unlink()

    @contextmanager
    def writing_outputs(self) -> Iterator[Path]:
        """Give a folder whose files then move into the run's, where they replace those of an earlier try."""
        with TemporaryDirectory(prefix=WORK_PREFIX, dir=self.path) as staging:
            yield Path(staging)
            for output in sorted(Path(staging).iterdir()):
                self.update({"outputs": [*self.record.get("outputs", []), _signature(output)]})
                publish(output, self.path / output.name, self._is_output)

    def _is_output(self, path: Path) -> bool:
        kept_no_signatures = "request" not in self.record  # version 0.1.0
        return _signature(path) in self.record["outputs"] or (kept_no_signatures and is_run_file(path))

    @cached_property
    def board(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        return self._open_files.enter_context(SummaryWriter(str(self.path), purge_step=self._first_step))

    def update(self, record: dict[str, Any]) -> None:
        self.record |= record
        write_text(self.path / RECORD_FILE, json.dumps(self.record, indent=1), is_run_file)

    def log(self, step: int, values: dict[str, Any]) -> None:
        row = {"step": step, **values}
        with self._logging(step, values):
            with (self.path / METRICS_FILE).open("a") as file:
                file.write(_as_line(row))
            self._last_row = row

    def add_scores(self, step: int, scores: dict[str, float]) -> None:
        """To the step's row, so that each step has one. That is the last row, so the others need not be read."""
        with self._logging(step, scores):
            if self._last_row.get("step") == step:
                with (self.path / METRICS_FILE).open("r+b") as file:
                    file.seek(-len(_as_line(self._last_row)), os.SEEK_END)
                    file.write(_as_line(self._last_row | scores).encode())
                    file.truncate()
                self._last_row |= scores

    def _rewrite_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.path / METRICS_FILE, "".join(map(_as_line, rows)), is_run_file)
        self._last_row = rows[-1] if rows else {}

    @contextmanager
    def _logging(self, step: int, values: dict[str, Any]) -> Iterator[None]:
        """Also to TensorBoard. A full disk costs the logs, and not the run."""
        numbers = {
            name: value
            for name, value in values.items()
            if isinstance(value, int | float) and not is_detail(name, values)
        }
        for listener in self.listeners:
            listener(step, numbers)
        try:
            yield
            for name, value in numbers.items():
                self.board.add_scalar(name, value, step)
        except (OSError, UserError) as error:
            say(f"Cannot log step {step}: {error}")


def _as_line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"  # ASCII, so its length is its size on the disk


def _as_yaml(settings: object) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _signature(path: Path) -> str:
    return f"{path.name} {zlib.crc32(path.read_bytes()):08x}"
