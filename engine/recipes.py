"""Recipes: YAML files that build on one another, and the settings laid over them."""

import difflib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from ..common.errors import UserError

BUILT_IN = Path(str(resources.files("viewmill.recipes")))


def recipe_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge key by key; any other value replaces the one under it."""
    result = dict(under)
    for key, value in over.items():
        both_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_sections else value
    return result


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    result: dict[str, Any] = {}
    for dotted, value in settings.items():
        first, *rest = dotted.split(".")
        for key in reversed(rest):
            value = {key: value}
        result = merged(result, {first: value})
    return result


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The reverse of `nested`."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        result |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return result


def _locate(recipe: str, beside: Path) -> Path:
    for path in (beside / Path(recipe).expanduser(), BUILT_IN / f"{recipe}.yaml"):
        if path.is_file():
            return path.resolve()
    if recipe.lower().endswith((".yaml", ".yml")):
        raise UserError(f"The recipe file {recipe} does not exist.")
    close = difflib.get_close_matches(recipe, recipe_names(), 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UserError(f"Unknown recipe {recipe!r}.{hint} `viewmill recipes` lists them.")


def read_recipe(recipe: str | Path, beside: Path = Path(), above: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A built-in recipe or a file, laid over those that its `base` names."""
    path = _locate(str(recipe), beside)
    if path in above:
        raise UserError(f"The recipe {path} is its own base.")
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    bases = settings.pop("base", [])
    result: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        result = merged(result, read_recipe(base, path.parent, (*above, path)))
    return merged(result, nested({str(key): value for key, value in settings.items()}))
