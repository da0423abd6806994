"""A run's settings, checked. Each section is defined beside the component that it configures."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
)

from ..common.errors import UserError
from ..common.settings import Settings
from ..methods import Method, MethodConfig, find_method
from .best import Selecting
from .checkpoints import Saving
from .monitors import Monitoring
from .optimisers import Continuing, Optimising
from .recipes import merged, nested, read_recipe

Columns = Annotated[
    tuple[str, ...], BeforeValidator(lambda names: names.split(",") if isinstance(names, str) else names)
]


def _listed(paths: Any) -> Any:
    return paths if isinstance(paths, list | tuple) else () if paths is None else (paths,)


def _unlisted(paths: tuple[Path, ...]) -> str | list[str] | None:
    return [str(path) for path in paths] if len(paths) > 1 else str(paths[0]) if paths else None


Paths = Annotated[tuple[Path, ...], BeforeValidator(_listed), PlainSerializer(_unlisted)]  # one path, or several


class Config(Settings):
    """What every kind of data has in common."""

    data: Paths = ()
    val: Path | None = None
    out: Path | None = None
    seed: NonNegativeInt = Field(0, lt=2**63)
    epochs: PositiveInt = 100
    steps: PositiveInt | None = None  # in place of epochs
    batch_size: int = Field(256, ge=2)  # over all processes
    chunks: PositiveInt = 1  # gradient caching: the backbone takes each batch in this many parts
    backbone: str = ""
    weights: str | None = None  # to start from: a public model's name, a run, or a safetensors file
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    compile: bool | None = None  # default: on CUDA, without gradient caching
    cuda_graphs: bool = False  # replay the compiled backbone, which spares the host its launches
    threads: PositiveInt | None = None  # of torch; default: this process's share of the cores
    method: SerializeAsAny[MethodConfig]
    optimiser: Optimising = Optimising()
    continuing: Continuing = Continuing()
    best: Selecting = Selecting()
    monitor: Monitoring = Monitoring()
    checkpoint: Saving = Saving()

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or self.epochs * steps_per_epoch


def _explain(error: ValidationError, prefix: str) -> UserError:
    lines = []
    for fault in error.errors():
        key = prefix + ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            lines.append(f"Unknown key {key!r}. `viewmill recipes NAME` shows a recipe's keys.")
        elif fault["type"] == "missing":
            lines.append(f"The key {key!r} is missing.")
        else:
            lines.append(f"{key} cannot be {fault['input']!r}: {fault['msg']}.")
    return UserError("\n".join(lines))


def load_config(
    recipe: str | Path, overrides: Mapping[str, Any] | None = None, method: type[Method] | None = None
) -> tuple[Config, type[Method]]:
    """A recipe under `overrides`, whose keys may be dotted. `method` takes the place of the recipe's."""
    from .tasks import find_task

    settings, given = read_recipe(recipe), nested(overrides or {})
    if method is not None:
        settings["method"] = {"name": method.__name__}
    if "epochs" in given:
        if given.get("steps"):
            raise UserError("Give --epochs or --steps, not both.")
        settings.pop("steps", None)
    settings = merged(settings, given)
    if not isinstance(settings.get("method"), dict) or "name" not in settings["method"]:
        raise UserError("The recipe names no method. Add `method: {name: simclr}`, or `base: simclr-tiny`.")
    method = method or find_method(str(settings["method"]["name"]))
    prefix = "method."
    try:
        settings["method"] = method.Config(**settings["method"])
        prefix = ""
        return find_task(method.domain).Config(**settings), method
    except ValidationError as error:
        raise _explain(error, prefix) from error
