"""A backbone together with all that is needed to use it, and how the two are stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import UserError
from ...common.tensor_files import read_tensors, write_tensors
from ..backbone import Backbone

WEIGHTS_FILE = "backbone.safetensors"
IN_CHECKPOINT = "method/backbone.net."


class Encoder(ABC):
    backbone: Backbone

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """JSON from which the encoder can be built again. Its `domain` names the kind of data."""

    def save(self, path: Path) -> None:
        write_tensors(path, self.backbone.net.state_dict(), {"encoder": self.description()})


class TableEncoder(Encoder):
    """An encoder of text, graphs or interactions, whose data is read whole."""

    @abstractmethod
    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        """The features of everything in `data`, and its names."""


def saved_steps(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted(run.glob("checkpoints/step-*.safetensors"))


def _weights_file(where: Path) -> Path:
    if not where.exists():
        raise UserError(f"{where} does not exist.")
    if where.is_dir():
        candidates = [*saved_steps(where), *where.glob(WEIGHTS_FILE)]
        if not candidates:
            raise UserError(f"{where} holds no {WEIGHTS_FILE} and no checkpoint.")
        where = candidates[-1]
    if where.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl"):
        raise UserError(f"{where} is a pickle, which can run code when it is read. Convert it to safetensors first.")
    return where


def _domain(description: dict[str, Any]) -> str:
    """The kind of data. Files that viewmill did not write are taken to be for images."""
    return description.get("encoder", {}).get("domain", "images")


def stored_domain(where: Path) -> str:
    return _domain(read_tensors(_weights_file(where), prefix=None)[1])


def read_weights(where: Path, domain: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A backbone's weights and description, from a file, a finished run, or a running one's latest checkpoint."""
    _, description = read_tensors(file := _weights_file(where), prefix=None)
    if (found := _domain(description)) != domain:
        raise UserError(f"{where} holds an encoder of {found}, not of {domain}.")
    tensors, _ = read_tensors(file, IN_CHECKPOINT if "step" in description else "")
    return tensors, description.get("encoder", {})


def load_strictly(net: nn.Module, tensors: Mapping[str, Tensor], origin: object) -> None:
    """Every weight of `net` must be there with its shape, and nothing else: a partial load is an error."""
    wanted = net.state_dict()
    faults = {
        "missing": [name for name in wanted if name not in tensors and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in tensors if name not in wanted],
        "of another shape": [name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape],
    }
    if found := [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]:
        raise UserError(f"The weights in {origin} do not fit the backbone: {'; '.join(found)}.")
    net.load_state_dict({**wanted, **tensors})


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each layer then goes back to its own mode, so frozen norms stay frozen."""
    modes = {layer: layer.training for layer in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training
