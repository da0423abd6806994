"""What `api.Loader` and `api.Augment` share: their settings, and keeping apart from the state of the user's loop."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ..common.errors import UserError
from ..pipelines.images.views import View
from .configure import load_config
from .explain import dotted_keys, validated
from .recipes import nested
from .tasks.image_settings import ImagePipeline, for_images

OneView = View | Mapping[str, Any]
Views = OneView | Sequence[OneView] | Mapping[str, OneView | None]  # one, a list, or by name as in a recipe


def pipeline_settings(recipe: str | Path | None, views: Views | None, settings: Mapping[str, Any]) -> ImagePipeline:
    """A recipe's image pipeline under `settings`, or else one that makes `views`."""
    if (recipe is None) == (views is None):
        raise UserError('Give either `recipe` or `views`, such as recipe="simclr-imagenet" or views={"size": 224}.')
    given = nested(settings)
    if recipe is None:
        given["views"] = _by_name(views)
        return validated(ImagePipeline, given, known=dotted_keys(ImagePipeline, given))

    config, _ = load_config(recipe, given)
    config = for_images(config, recipe)
    for key in given.keys() - ImagePipeline.model_fields.keys() - {"image_size"}:
        raise UserError(f"{key!r} is a setting of viewmill's own training loop, and would have no effect here.")
    return config


def _by_name(views: object) -> object:
    if isinstance(views, View) or (isinstance(views, Mapping) and "size" in views):
        views = [views]
    if isinstance(views, list | tuple):
        return {str(number): view for number, view in enumerate(views)}
    return views


def draws_from_torch(pipeline: ImagePipeline) -> bool:
    """Only Kornia's steps do. All other draws are hashes."""
    return any(view.kornia for view in pipeline.views.values())


def making_views(device: torch.device, restore_generators: bool) -> ExitStack:
    """A context on the views' own GPU, and outside any autocast of the caller's, which would change them."""
    stack = ExitStack()
    if device.type == "cuda":
        stack.enter_context(torch.cuda.device(device))
    if torch.is_autocast_enabled(device.type):
        stack.enter_context(torch.autocast(device.type, enabled=False))
    if restore_generators:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
    return stack
