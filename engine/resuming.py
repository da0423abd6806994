"""Telling a change that the user made from one that an upgrade made to a recipe. Only the first stops a resume."""

from typing import Any

from .config import Request
from .recipes import flattened, read_recipe, recipe_names
from .run_record import RunRecord

# Settings that leave the plan and the optimisation alone, so that they may change when a run resumes.
FREE_SETTINGS = (
    *("data", "val", "labels", "columns", "out", "threads", "compile", "triton", "cuda_graphs", "precision", "chunks"),
    *("loader", "loading", "augment", "monitor", "checkpoint", "memory", "dry_run", "log_with", "pack_crops"),
)
# By recipe, the settings that were tuned afresh after version 0.1.0, and so do not help to recognise its runs.
RETUNED = {
    "simclr-tiny": ("epochs", "ramp", "method", "optimiser"),
    "simclr-digits": ("epochs", "ramp", "method", "optimiser", "views.both.size", "views.both.area"),
}


def compare(stored: dict[str, Any], asked: dict[str, Any], chosen: list[str]) -> tuple[list[str], list[str]]:
    """The differences in the keys that the user has `chosen`, then or now; and those in the other keys."""
    before = _fixed_settings(stored)
    now = _fixed_settings(asked)
    if now["weights"]:  # they bring their own network, whose name the run has stored
        now["backbone"] = before["backbone"]
    changes = []
    kept = []
    for key in before | now:
        if before.get(key) == now.get(key):
            continue
        if any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in chosen):
            changes.append(f"{key} was {before.get(key)!r}, now {now.get(key)!r}")
        else:
            kept.append(f"{key} is {before.get(key)!r}, not {now.get(key)!r}")
    return changes, kept


def other_recipe(earlier: RunRecord, asked: dict[str, Any], request: Request) -> list[str]:
    """Says so, if the earlier run is of another method or of another built-in recipe."""
    stored = _fixed_settings(earlier.settings)
    if stored.get("method.name") != asked["method"]["name"]:
        return [f"method.name was {stored.get('method.name')!r}, now {asked['method']['name']!r}"]
    if not request.recipes:  # the user's file gives every setting
        return []
    recipes = earlier.request.recipes if earlier.request else _likely_recipes(stored, request)
    if recipes and recipes != request.recipes:
        return [f"the recipe was {' and '.join(recipes)}, now {' and '.join(request.recipes)}"]
    return []


def _likely_recipes(stored: dict[str, Any], request: Request) -> list[str]:
    """Version 0.1.0 did not record the recipe's name. It is taken to be the one that the settings are nearest to."""
    recipes = {name: _fixed_settings(read_recipe(name).settings) for name in recipe_names()}
    distances = {
        name: sum(stored.get(key) != value for key, value in settings.items() if _identifies(key, name, request))
        for name, settings in recipes.items()
        if settings.get("method.name") == stored["method.name"]
    }
    named = request.recipes[-1]
    if named not in distances or distances[named] == min(distances.values()):
        return request.recipes
    return [min(distances, key=distances.__getitem__)]


def _identifies(key: str, recipe: str, request: Request) -> bool:
    return key not in request.keys and not key.startswith(RETUNED.get(recipe, ()))


def _fixed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return flattened({key: value for key, value in settings.items() if key not in FREE_SETTINGS})
