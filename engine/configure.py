"""From a recipe and flags to a run's checked settings."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ..common.errors import UserError
from ..methods import Method, find_method
from .auto import AUTO, choose_recipe
from .config import Config
from .explain import dotted_keys, validated
from .extending import LENGTH_SETTINGS, extend, is_longer
from .recipes import flattened, layered, merged, nested, read_recipe
from .resuming import FREE_SETTINGS, compare, other_recipe
from .run_record import RunRecord, earlier_run
from .tasks import find_task

OTHER_NAMES = {"lr": "optimiser.lr", "teacher": "method.teacher"}
SHORTHANDS = (*OTHER_NAMES, "image_size")
SMALLEST_VIEW = 2


def load_config(
    recipe: str | Path, overrides: Mapping[str, Any] | None = None, method: type[Method] | None = None
) -> tuple[Config, type[Method]]:
    """A recipe under `overrides`, whose keys may be dotted. `method` takes the place of the recipe's.

    If `out` holds a run already, that run's settings take the place of all that the user has not chosen.
    """
    started = time.monotonic()
    flags = nested(overrides or {})
    reasons: list[str] = []
    if recipe == AUTO:
        found, reasons = choose_recipe(flags)
    else:
        found = read_recipe(recipe)
    settings = found.settings
    chosen = found.own_settings
    if method is not None:
        settings["method"] = {"name": method.__name__}
        chosen["method"] = {"name": method.__name__}
    flags = _expand_shorthands(flags, settings, method)
    config, method_class = _validate(layered(settings, flags), method)
    request = config.request
    request.recipes = found.built_in
    request.keys = list(flattened(merged(chosen, flags)))
    request.minutes = config.minutes
    request.limits_length = recipe == AUTO or not {"epochs", "steps"}.isdisjoint(request.keys)
    request.started = started
    request.reasons = reasons

    earlier = earlier_run(config.out)
    if earlier is not None:
        config = _resumed(config, method_class, earlier)
    return config, method_class


def _expand_shorthands(flags: dict[str, Any], recipe: dict[str, Any], method: type[Method] | None) -> dict[str, Any]:
    """`lr`, `teacher`, `image_size` and `epochs` as the keys that they set."""
    if "epochs" in flags:
        if flags.get("steps"):
            raise UserError("Give --epochs or --steps, not both.")
        flags["steps"] = None
    for shorthand, key in OTHER_NAMES.items():
        if shorthand in flags:
            if key in flattened(flags):
                raise UserError(f"Give --{shorthand} or --{key}, not both.")
            value = flags.pop(shorthand)
            flags = merged(nested({key: value}), flags)
    if "image_size" in flags:
        size = flags.pop("image_size")
        config, method_class = _validate(layered(recipe, flags), method)
        if method_class.domain != "images":
            raise UserError("--image-size is for recipes that train on images.")
        flags = merged({"views": _scaled_views(config.model_dump()["views"], size)}, flags)
    return flags


def _scaled_views(views: dict[str, dict[str, Any]], image_size: object) -> dict[str, Any]:
    """The longest side of any view gets this size. The other views, and the blur, keep their proportion to it."""
    try:
        size = TypeAdapter(int).validate_python(image_size)
    except ValidationError as error:
        raise UserError(f"--image-size cannot be {image_size!r}: it is a number of pixels.") from error
    if size < SMALLEST_VIEW:
        raise UserError(f"--image-size cannot be {size}: the least is {SMALLEST_VIEW}.")
    shapes = {name: np.broadcast_to(view["size"], 2) for name, view in views.items()}  # a side, or height and width
    scale = size / max(int(shape.max()) for shape in shapes.values())
    scaled = {}
    for name, view in views.items():
        height, width = (max(round(scale * int(side)), SMALLEST_VIEW) for side in shapes[name])
        sigma = [scale * each for each in view["blur"]["sigma"]]
        scaled[name] = {"size": height if height == width else [height, width], "blur": {"sigma": sigma}}
    return scaled


def _validate(settings: dict[str, Any], method: type[Method] | None) -> tuple[Config, type[Method]]:
    if not isinstance(settings.get("method"), dict) or "name" not in settings["method"]:
        raise UserError("The recipe names no method. Add `method: {name: simclr}`, or `base: simclr-tiny`.")
    method = method or find_method(str(settings["method"]["name"]))
    config_class = find_task(method.domain).Config
    known = [*SHORTHANDS, *dotted_keys(config_class, settings), *dotted_keys(method.Config, {}, "method.")]
    method_config = validated(method.Config, settings["method"], "method.", known)
    return validated(config_class, settings | {"method": method_config}, known=known), method


def _resumed(asked: Config, method: type[Method], earlier: RunRecord) -> Config:
    """The earlier run's settings. Where the user now asks for others, `request.changes` says so."""
    request = asked.request
    now = asked.model_dump(mode="json")
    request.changes = other_recipe(earlier, now, request)
    if request.changes:
        return asked
    chosen = [*request.keys, *(earlier.request.keys if earlier.request else ())]
    is_extension = is_longer(asked, earlier)
    may_change = (*FREE_SETTINGS, *LENGTH_SETTINGS) if is_extension else FREE_SETTINGS
    try:
        # A key that is newer than the run gets its default here.
        config, _ = _validate(earlier.settings | {key: now[key] for key in may_change if key in now}, method)
    except UserError as error:
        raise UserError(f"The settings stored in {asked.out} cannot be used. {error}") from error
    request.changes, request.kept = compare(config.model_dump(mode="json"), now, chosen)
    if is_extension:
        extend(asked, earlier)
    elif earlier.first_step or earlier.minutes:
        request.first_step = earlier.first_step
        request.planned_steps = earlier.steps
        request.minutes = earlier.minutes
    return config.with_request(request)
