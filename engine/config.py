"""A run's settings. Each section is defined beside the component that it configures."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
)

from ..common.settings import Settings, Share
from ..common.urls import Url, as_path
from ..methods import MethodConfig
from ..pipelines.tables.words import column_names
from .checkpoints import Saving
from .monitors import Monitoring
from .optimisers import Continuing, Optimising
from .training_vit import TokenDropping


def _usable(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path holds no null character")
    try:
        path.expanduser()
    except RuntimeError as error:
        raise ValueError("there is no such home folder") from error
    return path


def _local(path: Path) -> Path:
    if isinstance(path, Url):
        raise ValueError("a run is written to a local folder")
    try:
        str(path).encode()
    except UnicodeEncodeError as error:
        raise ValueError("safetensors and TensorBoard need a path in UTF-8") from error
    return path


def _as_several(paths: object) -> object:
    if paths is None:
        return ()
    is_several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    return paths if is_several else (paths,)


def _as_one_if_alone(paths: tuple[Path, ...]) -> str | list[str] | None:
    if len(paths) > 1:
        return [str(path) for path in paths]
    return str(paths[0]) if paths else None


Names = Annotated[tuple[str, ...], BeforeValidator(column_names)]  # a list, or parted by commas
UsablePath = Annotated[Path, AfterValidator(_usable), AfterValidator(as_path)]
Paths = Annotated[tuple[UsablePath, ...], BeforeValidator(_as_several), PlainSerializer(_as_one_if_alone)]


class Selecting(Settings):
    score: str | None = None
    """With --val, keep the weights at which this score was highest. Null keeps the last weights."""
    every: PositiveInt | None = None
    """Steps between scorings. Null means one epoch."""
    patience: PositiveInt | None = None
    """Stop after this many scorings in a row without a better score."""
    earliest: Share = 0.0
    """The share of the run before which it never stops early, as some scores fall before they rise."""


class Request(BaseModel):
    """Which settings the user chose. The others came from viewmill's recipes, which an upgrade may change."""

    recipes: list[str] = []  # the built-in ones that were named, or that the user's own file builds on
    keys: list[str] = []  # set by flags, or in the user's own file
    # Against the run that `out` holds already:
    changes: list[str] = Field(default=[], exclude=True)  # what the user chose differently
    kept: list[str] = Field(default=[], exclude=True)  # where the run's settings replace the recipe's
    first_step: int = Field(default=0, exclude=True)  # from which a finished run is trained further
    is_extension: bool = Field(default=False, exclude=True)  # this command begins that further training
    planned_steps: int | None = Field(default=None, exclude=True)  # where the settings alone do not give them
    done_epochs: float = Field(default=0, exclude=True)  # before `first_step`
    minutes: float | None = Field(default=None, exclude=True)  # for the steps from `first_step` on
    limits_length: bool = Field(default=False, exclude=True)  # epochs or steps bound a timed run too
    started: float = Field(default_factory=time.monotonic, exclude=True)  # when the command was given
    reasons: list[str] = Field(default=[], exclude=True)  # for what `auto` chose


class Config(Settings):
    """What every kind of data has in common."""

    data: Paths = ()
    """What to train on: one path, or several."""
    val: UsablePath | None = None
    """Labelled data to score on."""
    out: Annotated[UsablePath, AfterValidator(_local)] | None = None
    """The folder for the run."""
    seed: NonNegativeInt = Field(0, lt=2**63)
    """Decides the starting weights, the order of the samples and every augmentation."""
    epochs: PositiveInt = 100
    """Passes over the data."""
    steps: PositiveInt | None = None
    """The run's length in steps, in place of epochs."""
    minutes: PositiveFloat | None = None
    """End after this long, scoring included. The schedules are fitted to the time."""
    batch_size: int = Field(256, ge=2)
    """Samples in a step, over all processes."""
    chunks: PositiveInt | None = None
    """Gradient caching: the backbone takes each batch in this many parts. Null means the fewest that fit in memory."""
    memory: PositiveFloat | None = None
    """The GiB that each process may fill on its device. Null means what is free, within any container's limit."""
    dry_run: bool = False
    """Take a few steps, say how much memory and time the run needs, and keep nothing."""
    backbone: str = ""
    """The network to train."""
    backbone_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for the library that builds the backbone, such as drop_path_rate. They are kept with the weights."""
    weights: str | None = None
    """Weights to start from: a public model's name, a run, or a weights file."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    """The arithmetic of the forward pass. With auto, the hardware decides."""
    compile: bool | None = None
    """Use torch.compile on the backbone. Null means on a GPU that can run Triton."""
    triton: bool = True
    """On a GPU, use the fused Triton kernels and compile. With false, only plain torch operations run."""
    cuda_graphs: bool = False
    """Replay each whole step as one CUDA graph, which spares the host its kernel launches."""
    drop_tokens: TokenDropping = TokenDropping()
    """Dropping a share of a vision transformer's patches, early in the run."""
    pack_crops: bool | None = None
    """Pass crops of all sizes through a vision transformer together. Null means where that has measured faster."""
    threads: PositiveInt | None = None
    """Torch's CPU threads. Null means this process's share of the cores."""
    method: SerializeAsAny[MethodConfig]
    """The self-supervised method, and its own settings."""
    optimiser: Optimising = Optimising()
    """The optimiser and its learning rate schedule."""
    continuing: Continuing = Continuing()
    """How a run that starts from weights protects them."""
    best: Selecting = Selecting()
    """Keeping the best weights, and stopping early."""
    monitor: Monitoring = Monitoring()
    """Logging and scoring during the run."""
    log_with: Names = ()
    """Accelerate's trackers that also get the metrics, such as mlflow or wandb."""
    checkpoint: Saving = Saving()
    """When checkpoints are saved."""

    _request: Request = PrivateAttr(default_factory=Request)

    @property
    def request(self) -> Request:
        return self._request

    def with_request(self, request: Request) -> Self:
        copy = self.model_copy()
        copy._request = request
        return copy

    def total_steps(self, steps_per_epoch: int) -> int:
        request = self.request
        if request.planned_steps is not None:
            return request.planned_steps
        return self.steps or request.first_step + round((self.epochs - request.done_epochs) * steps_per_epoch)
