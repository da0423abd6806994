"""A backbone together with all that is needed to use it, and how the two are stored."""

import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import BUILD_ERRORS, UserError
from ...common.files import Proof
from ...common.progress import say
from ...common.tensor_files import DamagedFile, read_tensors, write_tensors
from ..backbone import Backbone

WEIGHTS_FILE = "backbone.safetensors"
CHECKPOINT_NAME = re.compile(r"step-\d{9,}\.safetensors")
DOMAINS = ("images", "text", "graphs", "interactions")
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")

Weights = tuple[dict[str, Tensor], dict[str, Any]]  # a state dict, and the encoder's description


class Encoder(ABC):
    backbone: Backbone

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """JSON from which the encoder can be built again. Its `domain` names the kind of data."""

    def save(self, path: Path, is_ours: Proof | None = None) -> None:
        write_tensors(path, self.backbone.net.state_dict(), {"encoder": self.description()}, is_ours)


class TableEncoder(Encoder):
    """An encoder of text, graphs or interactions, whose data is read whole."""

    @abstractmethod
    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        """The features of everything in `data`, and its names."""


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:09d}.safetensors"


def is_checkpoint(path: Path) -> bool:
    return CHECKPOINT_NAME.fullmatch(path.name) is not None


def saved_steps(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted(filter(is_checkpoint, run.glob("checkpoints/*")))


def read_newest[Content](paths: Sequence[Path], read: Callable[[Path], Content], quietly: bool = False) -> Content:
    """Read the last of `paths` that is not damaged."""
    for path in reversed(paths[1:]):
        try:
            return read(path)
        except DamagedFile as error:
            if not quietly:
                say(f"{error} Going back to the checkpoint before it.")
    return read(paths[0])


def _weights_files(where: Path) -> list[Path]:
    """The file itself, a run's final weights, or an unfinished run's checkpoints."""
    if not where.exists():
        raise UserError(f"{where} does not exist.")
    if not where.is_dir():
        return [where]
    files = list(where.glob(WEIGHTS_FILE)) or saved_steps(where)
    if not files:
        raise UserError(f"{where} holds no {WEIGHTS_FILE} and no checkpoint.")
    return files


def read_stored_encoder(file: Path) -> dict[str, Any]:
    """The encoder's description, which is empty in a file that viewmill did not write. No tensor is read."""
    if file.suffix.lower() in TORCH_SUFFIXES:
        return {}
    _, description = read_tensors(file, prefix=None)
    return description.get("encoder", {})


def _domain(file: Path) -> str:
    """The kind of data. Files that viewmill did not write are taken to be for images."""
    domain = read_stored_encoder(file).get("domain", "images")
    if domain not in DOMAINS:
        raise DamagedFile(f"{file} is damaged, or is from a newer viewmill: its kind of data is {domain!r:.40}.")
    return domain


def stored_domain(where: Path) -> str:
    return read_newest(_weights_files(where), _domain, quietly=True)


def read_weights(where: Path, domain: str) -> Weights:
    """From a file, a finished run, or the newest whole checkpoint of an unfinished one."""
    return read_newest(_weights_files(where), partial(_read_weights_file, domain=domain))


def _read_weights_file(file: Path, domain: str) -> Weights:
    if _domain(file) != domain:
        raise UserError(f"{file} holds an encoder of {_domain(file)}, not of {domain}.")
    if file.suffix.lower() in TORCH_SUFFIXES:
        return _read_state_dict(file), {}
    _, description = read_tensors(file, prefix=None)
    if "step" in description:
        prefix = f"method/{description.get('exported', 'backbone')}.net."
    else:
        prefix = "backbone." if "classifier" in description else ""
    tensors, _ = read_tensors(file, prefix)
    return tensors, description.get("encoder", {})


def _read_state_dict(file: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} is damaged, or is a pickle of more than tensors, which can run code when it is read. "
            "Save the state dict alone."
        ) from error
    except Exception as error:  # torch's unpickler raises whatever a damaged file leads it to
        raise DamagedFile(f"{file} is damaged or is not a PyTorch file ({error!r:.100}).") from error
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{file} holds no state dict, neither as a whole nor under `state_dict` or `model`.")
    return {str(name): value for name, value in content.items()}


@contextmanager
def described_by(origin: object) -> Iterator[None]:
    """Around code that builds something from a file's description, which may hold anything."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except BUILD_ERRORS as error:
        raise DamagedFile(f"{origin} is damaged, or is not what viewmill expects ({error!r:.200}).") from error


def load_strictly(net: nn.Module, tensors: Mapping[str, Tensor], origin: object) -> None:
    """Every weight of `net` must be there with its shape, and nothing else: a partial load is an error."""
    wanted = net.state_dict()
    faults = {
        "missing": [name for name in wanted if name not in tensors and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in tensors if name not in wanted],
        "of another shape": [name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape],
    }
    found = [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]
    if found:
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
