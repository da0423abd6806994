"""Reading what a run has written down about itself: run.json, its metrics and its evaluations."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ..common.errors import UserError
from ..common.files import write_text
from ..common.ownership import RECORD_FILE, is_run_folder
from ..common.progress import say
from ..evaluation.verdict import Verdict
from ..models.encoders.base import WEIGHTS_FILE, read_newest, read_stored_encoder, saved_steps
from .config import Request

BEST_FILE = "best.safetensors"  # until the run is finished
METRICS_FILE = "metrics.jsonl"


class DataRecord(BaseModel):
    samples: int
    fingerprint: str


class RunRecord(BaseModel):
    """The entries of run.json that viewmill reads back. Version 0.1.0 wrote no `request`, `network` or `finished`."""

    model_config = ConfigDict(extra="allow")

    settings: dict[str, Any]
    data: DataRecord
    steps: int
    directory: str  # in which the run was launched
    loader: str
    device: str
    ranks: int
    precision: str
    request: Request | None = None
    network: str | None = None  # a digest of the user's own module
    chunks: int | None = None
    finished: bool = True  # false while the scores or outputs are to come, though the weights may be there
    first_step: int = 0  # the step from which a finished run was trained further
    minutes: float | None = None  # allowed from `first_step` on
    verdict: Verdict | None = None
    outputs: list[str] = []  # the name and checksum of each file that was written after the last step
    seconds: dict[str, float] = {}
    starting_scores: dict[str, float] = {}
    scores: dict[str, float] = {}


def read_record(run: Path) -> RunRecord:
    path = run / RECORD_FILE
    if not os.path.lexists(path):
        raise UserError(f"{run} is not a run folder: it has no {RECORD_FILE}.")
    try:
        return RunRecord.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        fault = error.errors()[0]
        reason = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except (OSError, ValueError) as error:
        reason = str(error)
    raise UserError(f"{path} is damaged, or viewmill did not write it ({reason}).")


def earlier_run(out: Path | None) -> RunRecord | None:
    """The run in `out`, if it got far enough to save anything."""
    if out is None:
        return None
    out = out.expanduser()
    if not is_run_folder(out):
        return None
    has_saved = saved_steps(out) or any((out / name).exists() for name in (WEIGHTS_FILE, BEST_FILE))
    return read_record(out) if has_saved else None


def weights_to_build_from(start: str, out: Path | None) -> str:
    """Version 0.1.0 built some public models with other layers, so its runs go on with the network that they stored."""
    record = earlier_run(out)
    return str(out) if record is not None and record.request is None else start


def has_finished(run: Path, record: RunRecord) -> bool:
    return record.finished and (run / WEIGHTS_FILE).exists()


def earlier_weights(run: Path, step: int) -> Path:
    """Where a run that is trained further keeps the result that it had at this step."""
    return run / f"backbone-step-{step}.safetensors"


def stored_fingerprint(out: Path | None) -> str | None:
    """Of the data that the run in `out` began with."""
    record = earlier_run(out)
    return record.data.fingerprint if record else None


def stored_encoder(out: Path | None) -> dict[str, Any] | None:
    """The description of the encoder that the run in `out` began with."""
    if out is None or not is_run_folder(out.expanduser()):
        return None
    paths = saved_steps(out.expanduser())
    return read_newest(paths, read_stored_encoder, quietly=True) if paths else None


def read_metrics(run: Path) -> list[dict[str, Any]]:
    rows = []
    with suppress(FileNotFoundError):
        for line in (run / METRICS_FILE).read_bytes().splitlines():
            with suppress(ValueError):  # a line cut short by a kill or a full disk
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


def read_evaluations(run: Path) -> dict[str, dict[str, Any]]:
    results = {path.stem: _read_evaluation(path) for path in sorted(run.glob("evaluations/*.json"))}
    return {kind: result for kind, result in results.items() if result}


def _read_evaluation(path: Path) -> dict[str, Any]:
    """Empty for a file that `record_evaluation` did not write."""
    with suppress(OSError, ValueError):
        result = json.loads(path.read_bytes())
        if isinstance(result, dict) and next(iter(result), None) == "data":
            return result
    return {}


def record_evaluation(run: Path, kind: str, result: dict[str, Any]) -> None:
    """Keep a protocol's latest result for the report, if `run` is a run's folder that can be written to."""
    if not (is_run_folder(run) and os.access(run, os.W_OK)):
        return
    text = json.dumps({"data": None} | result)
    try:
        write_text(run / "evaluations" / f"{kind}.json", text, lambda path: bool(_read_evaluation(path)))
    except UserError as error:
        say(f"The result is not kept for the report. {error}")
