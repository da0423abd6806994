"""Versioned safetensors files with a checksum, for checkpoints and weights. Nothing is ever pickled."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .errors import UserError
from .files import Proof, replacing

VERSION = 1
DESCRIPTION_KEY = "viewmill"
CHECKSUM_KEY = "viewmill_crc32"


class DamagedFile(UserError):
    pass


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any], is_ours: Proof | None = None
) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({"version": VERSION, **description})
    checksum = _file_checksum(text, [_tensor_checksum(name, tensor) for name, tensor in on_host.items()])
    with replacing(path, is_ours) as partial:
        try:
            save_file(on_host, partial, {"format": "pt", DESCRIPTION_KEY: text, CHECKSUM_KEY: checksum})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_tensors(path: Path, prefix: str | None = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors under `prefix`, and the description, which is empty in a file that is not ours.

    The whole file is compared with its checksum, if it has one. With `prefix=None`, only the header is read.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            description = _parse_description(path, metadata.get(DESCRIPTION_KEY, "{}"))
            if prefix is None:
                return {}, description
            tensors = {}
            checksums = []
            for name in file.keys():  # noqa: SIM118 (the file is no mapping)
                tensor = file.get_tensor(name)
                if CHECKSUM_KEY in metadata:
                    checksums.append(_tensor_checksum(name, tensor))
                if name.startswith(prefix):
                    tensors[name.removeprefix(prefix)] = tensor
    except (SafetensorError, OSError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged or is not a safetensors file ({error}).") from error
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _file_checksum(
        metadata.get(DESCRIPTION_KEY, ""), checksums
    ):
        raise DamagedFile(f"{path} is damaged: it does not match the checksum in its metadata ({CHECKSUM_KEY}).")
    return tensors, description


def is_own_tensor_file(path: Path) -> bool:
    try:
        return "version" in read_tensors(path, prefix=None)[1]
    except UserError:
        return False


def _parse_description(path: Path, text: str) -> dict[str, Any]:
    description = json.loads(text)
    if not isinstance(description, dict) or not isinstance(description.get("encoder", {}), dict):
        raise ValueError("its description is not a JSON object")
    version = description.get("version", VERSION)
    if not isinstance(version, int):
        raise ValueError("its version is not a number")
    if version > VERSION:
        raise UserError(f"{path} has format version {version}; this viewmill reads up to {VERSION}. Upgrade it.")
    return description


def _tensor_checksum(name: str, tensor: Tensor) -> int:
    layout = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, layout) if tensor.numel() else layout


def _file_checksum(description: str, tensor_checksums: list[int]) -> str:
    return f"{zlib.crc32(f'{description}{sorted(tensor_checksums)}'.encode()):08x}"
