"""A run's folder: who may write to it, whether it can be resumed, and its logs."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import yaml

from ..common.errors import UserError
from ..common.files import write_text
from ..common.progress import say
from ..models.encoders.base import WEIGHTS_FILE, saved_steps
from .recipes import flattened

# Settings that leave the plan and the optimisation alone, so that they may change when a run resumes.
FREE_SETTINGS = (
    *("data", "val", "labels", "out", "threads", "compile", "cuda_graphs", "precision", "chunks"),
    *("loader", "loading", "augment", "monitor", "checkpoint"),
)
LOCK_WAIT_SECONDS = 5  # for the processes of a killed launch to save and go


class RunFolder:
    """Used by the first rank alone."""

    def __init__(self, path: Path) -> None:
        self.path, self._held = path, ExitStack()
        self.record: dict[str, Any] = {}

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._held.enter_context((self.path / ".lock").open("a"))
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a run folder: {error.strerror}.") from error
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return self
            time.sleep(0.1)
        self._held.close()
        raise UserError(f"{self.path} is in use by another run.")

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._held.close()

    @property
    def is_finished(self) -> bool:
        return (self.path / WEIGHTS_FILE).exists()

    def admit(self, settings: dict[str, Any], data: dict[str, Any]) -> None:
        """Refuse to mix this run with what the folder holds, unless it is the same run."""
        record = self.path / "run.json"
        if not record.exists():
            taken = [
                name
                for name in ("config.yaml", "metrics.jsonl", "checkpoints", WEIGHTS_FILE)
                if (self.path / name).exists()
            ]
            if taken:
                raise UserError(
                    f"{self.path} is not a run, but holds {taken[0]}, which would be lost. Choose another --out."
                )
        elif self.is_finished or saved_steps(self.path):
            self.record = json.loads(record.read_text())
            if changes := _differences(self.record, settings, data):
                state = "a finished run, which is never overwritten" if self.is_finished else "a run that cannot resume"
                raise UserError(f"{self.path} holds {state}. Choose another --out. What differs: {'; '.join(changes)}.")

    def begin(self, step: int, record: dict[str, Any]) -> None:
        """Write down the run, and drop the logs of steps that are about to be repeated."""
        self.update(record)
        write_text(
            self.path / "config.yaml", yaml.safe_dump(self.record["settings"], sort_keys=False, allow_unicode=True)
        )
        self._rewrite_metrics([row for row in read_metrics(self.path) if row["step"] <= step])
        from torch.utils.tensorboard import SummaryWriter

        self.board = self._held.enter_context(SummaryWriter(str(self.path), purge_step=step + 1))

    def update(self, record: dict[str, Any]) -> None:
        self.record |= record
        write_text(self.path / "run.json", json.dumps(self.record, indent=1))

    def log(self, step: int, values: dict[str, Any]) -> None:
        with self._logging(step, values), (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")

    def add_scores(self, step: int, scores: dict[str, float]) -> None:
        """To the step's row, so that each step has one."""
        with self._logging(step, scores):
            self._rewrite_metrics([row | scores if row["step"] == step else row for row in read_metrics(self.path)])

    def _rewrite_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    @contextmanager
    def _logging(self, step: int, values: dict[str, Any]) -> Iterator[None]:
        """Also to TensorBoard. A full disk costs the logs, and not the run."""
        try:
            yield
            for name, value in values.items():
                if isinstance(value, int | float):
                    self.board.add_scalar(name, value, step)
        except (OSError, UserError) as error:
            say(f"Cannot log step {step}: {error}")


def read_metrics(run: Path) -> list[dict[str, Any]]:
    rows = []
    with suppress(FileNotFoundError):
        for line in (run / "metrics.jsonl").read_text().splitlines():
            with suppress(json.JSONDecodeError):  # a line cut short by a kill or a full disk
                rows.append(json.loads(line))
    return rows


def read_evaluations(run: Path) -> dict[str, Any]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(run.glob("evaluations/*.json"))}


def record_evaluation(run: Path, kind: str, result: dict[str, Any]) -> None:
    """Keep a protocol's latest result for the report, if `run` is a run's folder that can be written to."""
    if (run / "run.json").is_file() and os.access(run, os.W_OK):
        write_text(run / "evaluations" / f"{kind}.json", json.dumps(result))


def _differences(record: dict[str, Any], settings: dict[str, Any], data: dict[str, Any]) -> list[str]:
    before, now = flattened(record["settings"]), flattened(settings)
    # A key that a later version added is not a change, but a view or a step that the user added is.
    keys = [
        key
        for key in before | now
        if key.split(".")[0] not in FREE_SETTINGS and (key in before or key.startswith("views."))
    ]
    changes = [
        f"{key} was {before.get(key)!r}, now {now.get(key)!r}" for key in keys if before.get(key) != now.get(key)
    ]
    if record["data"]["samples"] != data["samples"]:
        changes.insert(0, f"the data had {record['data']['samples']:,} samples, now {data['samples']:,}")
    elif record["data"] != data:
        changes.insert(0, "the data has as many samples, but other names, labels or contents")
    return changes[:8]
