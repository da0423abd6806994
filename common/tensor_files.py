"""Versioned safetensors files, for checkpoints and weights. Nothing is ever pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .errors import UserError
from .files import replacing

VERSION = 1


class DamagedFile(UserError):
    pass


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    metadata = {"format": "pt", "viewmill": json.dumps({"version": VERSION, **description})}
    with replacing(path) as partial:
        try:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_tensors(path: Path, prefix: str | None = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors under `prefix`, if there is one, and the description, which is empty in a file that is not ours."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {}).get("viewmill", "{}"))
            names = [] if prefix is None else [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    except (SafetensorError, OSError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged or is not a safetensors file ({error}).") from error
    if description.get("version", VERSION) > VERSION:
        raise UserError(
            f"{path} has format version {description['version']}; this viewmill reads up to {VERSION}. Upgrade it."
        )
    return tensors, description
