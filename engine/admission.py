"""Whether a run may use its folder: the folder must be new, or hold this same run."""

import hashlib
import re
from pathlib import Path
from typing import Any

from torch import nn

from ..common.collectives import rank
from ..common.errors import UserError
from ..common.progress import say
from ..models.encoders.base import load_strictly, read_weights
from .config import Config
from .extending import keep_result
from .launch import HostGroup
from .run_folder import RunFolder
from .run_record import RunRecord, earlier_run, has_finished
from .tasks import Task

MOST_SHOWN = 8


def admit(folder: RunFolder, config: Config, task: Task, hosts: HostGroup, network: nn.Module | None) -> bool:
    """Lock and check the folder. True if its run is finished. A refusal ends every rank."""
    is_finished = False
    refusal = None
    if rank() == 0:
        try:
            is_finished = _admit(folder, config, task, network)
        except UserError as error:
            refusal = str(error)
    is_finished, refusal = hosts.all_gather((is_finished, refusal))[0]
    if refusal:
        raise UserError(refusal)
    if is_finished and network is not None:  # the caller expects a trained module
        tensors, _ = read_weights(folder.path, "images")
        load_strictly(network, tensors, folder.path)
    return is_finished


def _admit(folder: RunFolder, config: Config, task: Task, network: nn.Module | None) -> bool:
    folder.lock()
    record: dict[str, Any] = {
        "settings": config.model_dump(mode="json") | {"backbone": task.backbone_name},
        "request": config.request.model_dump(),
        "data": {"samples": task.samples, "fingerprint": task.fingerprint()},
        "network": None if network is None else _digest(network),
        "directory": str(Path.cwd()),
    }
    request = config.request
    record |= {"first_step": request.first_step, "minutes": request.minutes}
    earlier = earlier_run(folder.path)
    if earlier is None:
        folder.record = record
        return False

    is_finished = has_finished(folder.path, earlier)
    takes_new_data = request.is_extension and task.takes_new_data
    changes = [] if takes_new_data else _changed_data(earlier, record, task)
    if earlier.request is not None and earlier.network != record["network"]:
        changes.append("the backbone is another module")
    changes += request.changes
    if changes:
        state = "a finished run, which is never overwritten" if is_finished else "a run that cannot resume"
        raise UserError(
            f"{folder.path} holds {state}. Choose another --out. What differs: {'; '.join(changes[:MOST_SHOWN])}."
        )
    if config.request.kept:
        say(f"The run keeps the settings that it began with: {'; '.join(config.request.kept[:MOST_SHOWN])}.")
    if earlier.request is None:  # version 0.1.0 began this run
        del record["request"]
    elif not request.is_extension:
        record["request"] = earlier.request.model_dump()
    if request.is_extension:
        folder.record = record | {"chunks": earlier.chunks, "outputs": earlier.outputs}
        keep_result(folder.path, earlier, request.first_step, task.samples)
        return False
    if is_finished:
        say(
            f"{folder.path} is a finished run of this command. It is left as it is; raise --epochs to train it further."
        )
    folder.record = earlier.model_dump(exclude_unset=True) | record
    return is_finished


def _changed_data(earlier: RunRecord, record: dict[str, Any], task: Task) -> list[str]:
    changes = []
    if earlier.data.samples != task.samples:
        changes.append(f"the data had {earlier.data.samples:,} samples, now {task.samples:,}")
    elif earlier.data.fingerprint != record["data"]["fingerprint"]:
        changes.append(f"the data has as many samples, but {task.describe_change(earlier.data.fingerprint)}")
    return changes


def _digest(network: nn.Module) -> str:
    """Of the layers and their shapes. The values are left out, as a resumed run is given a fresh module."""
    layers = re.sub(r"0x[0-9a-f]+", "", repr(network))
    shapes = {name: list(value.shape) for name, value in network.state_dict().items()}
    return hashlib.sha256(f"{layers}{shapes}".encode()).hexdigest()[:16]
