"""Recipes: YAML files that build on one another, and the settings laid over them."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from ..common.errors import UserError, cannot_read

BUILT_IN = Path(str(resources.files("viewmill.recipes"))).resolve()
MOST_VALUES = 10_000  # YAML's aliases let a few lines stand for billions


@dataclass
class Recipe:
    settings: dict[str, Any] = field(default_factory=dict)
    own_settings: dict[str, Any] = field(default_factory=dict)  # the part that the user's files give
    built_in: list[str] = field(default_factory=list)  # the names of ours that it is, or builds on


def recipe_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge key by key; any other value replaces the one under it."""
    result = dict(under)
    for key, value in over.items():
        both_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_sections else value
    return result


def layered(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """One recipe, or the flags, laid over another. A new network does not inherit the options of the old one."""
    inherited = dict(under)
    if any(over.get(key) not in (None, under.get(key)) for key in ("backbone", "weights")):
        inherited.pop("backbone_options", None)
    return merged(inherited, over)


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    result: dict[str, Any] = {}
    for dotted, value in settings.items():
        first, *rest = str(dotted).split(".")
        for key in reversed(rest):
            value = {key: value}
        result = merged(result, {first: value})
    return result


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The reverse of `nested`. Below the top, an empty section is a value, as is a Kornia step without arguments."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and (value or not prefix):
            result |= flattened(value, f"{prefix}{key}.")
        else:
            result[f"{prefix}{key}"] = value
    return result


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        # PyYAML lets the others through, for a date such as 2020-13-45 or a tag such as `!!bool maybe`.
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error
    values = [value]
    for each in values:
        if isinstance(each, dict | list):
            values += each.values() if isinstance(each, dict) else each
        if len(values) > MOST_VALUES:
            raise UserError(f"{origin} contains itself, or more than {MOST_VALUES:,} values.")
    return value


def _locate(recipe: str, beside: Path) -> Path:
    for path in (beside / os.path.expanduser(recipe), BUILT_IN / f"{recipe}.yaml"):  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113 (pathlib raises on an unknown ~user, and on a name too long)
            return path.resolve()
    if recipe.lower().endswith((".yaml", ".yml")):
        raise UserError(f"The recipe file {recipe} does not exist.")
    close = difflib.get_close_matches(recipe, recipe_names(), 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UserError(f"Unknown recipe {recipe!r}.{hint} `viewmill recipes` lists them.")


def read_recipe(name: str | Path, beside: Path = Path(), above: tuple[Path, ...] = ()) -> Recipe:
    """A built-in recipe or a file, laid over those that its `base` names."""
    path = _locate(str(name), beside)
    if path in above:
        raise UserError(f"The recipe {path} is its own base.")
    try:
        lines = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise cannot_read(path, error) from error
    if not isinstance(lines, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    bases = lines.pop("base", [])
    recipe = Recipe()
    for base_name in bases if isinstance(bases, list) else [bases]:
        base = read_recipe(base_name, path.parent, (*above, path))
        recipe.settings = layered(recipe.settings, base.settings)
        recipe.own_settings = layered(recipe.own_settings, base.own_settings)
        recipe.built_in += base.built_in
    recipe.settings = layered(recipe.settings, nested(lines))
    if path.is_relative_to(BUILT_IN):
        recipe.built_in = [path.stem]
    else:
        recipe.own_settings = layered(recipe.own_settings, nested(lines))
    return recipe
