"""Training a finished run further. It goes on from its whole training state, under a new learning rate schedule."""

import shutil
from pathlib import Path

from ..common.errors import UserError
from ..common.files import is_copy, replacing
from ..common.progress import say
from ..models.encoders.base import WEIGHTS_FILE
from .checkpoints import Checkpoint, read_latest
from .config import Config
from .run_record import RunRecord, earlier_weights, has_finished

LENGTH_SETTINGS = ("epochs", "steps", "minutes")


def is_longer(asked: Config, earlier: RunRecord) -> bool:
    """Whether the user asks a finished run for more minutes, steps or epochs than it has had."""
    assert asked.out is not None
    if not has_finished(asked.out.expanduser(), earlier):
        return False
    if _added_minutes(asked, earlier):
        return True
    if asked.steps:
        return "steps" in asked.request.keys and asked.steps > max(earlier.steps, earlier.settings.get("steps") or 0)
    is_repeated = asked.epochs == earlier.settings.get("epochs") and not earlier.settings.get("steps")
    return "epochs" in asked.request.keys and not is_repeated and asked.epochs > _done_epochs(earlier)


def _added_minutes(asked: Config, earlier: RunRecord) -> float | None:
    added = (asked.minutes or 0) - (earlier.settings.get("minutes") or 0)
    return added if added > 0 else None


def _done_epochs(earlier: RunRecord) -> float:
    settings = earlier.settings
    if settings.get("steps") or earlier.minutes:
        return earlier.steps / max(earlier.data.samples // settings["batch_size"], 1)
    return settings["epochs"]


def extend(asked: Config, earlier: RunRecord) -> None:
    """Set the request up for the steps that are added."""
    assert asked.out is not None
    run = asked.out.expanduser()
    checkpoint = read_latest(run)
    if checkpoint is None:
        raise UserError(f"{run} has no checkpoint to go on from. Start a new run from it with --weights.")
    request = asked.request
    request.is_extension = True
    request.first_step = checkpoint.step
    request.minutes = _added_minutes(asked, earlier)
    request.done_epochs = 0 if request.minutes else _done_epochs(earlier)


def keep_result(run: Path, earlier: RunRecord, step: int, samples: int) -> None:
    kept = earlier_weights(run, step)
    if not is_copy(run / WEIGHTS_FILE, kept):  # an earlier try may have made it
        with replacing(kept) as partial:
            shutil.copyfile(run / WEIGHTS_FILE, partial)
    say(f"Training {run} further. Its result so far is kept in {kept}.")
    if samples != earlier.data.samples:
        say(f"The data had {earlier.data.samples:,} samples, and now has {samples:,}.")


def fitted_to(checkpoint: Checkpoint, fresh: Checkpoint) -> Checkpoint:
    """State whose size follows the data, such as a queue or a row for each image, starts afresh if that has changed."""
    # Parameters are those that the optimiser knows. A layer's buffers belong together, as a queue and its position do.
    parameters = {f"method/{name.split('/')[1]}" for name in checkpoint.tensors if name.startswith("optimiser/")}
    buffers = {name: value for name, value in fresh.tensors.items() if name not in parameters}
    resized = {
        _layer(name) for name, value in buffers.items() if checkpoint.tensors.get(name, value).shape != value.shape
    }
    restarted = {name: value for name, value in buffers.items() if _layer(name) in resized}
    return Checkpoint(checkpoint.tensors | restarted, checkpoint.values)


def _layer(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[0]
