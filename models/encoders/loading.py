"""An encoder of any kind of data, from a run, a file or a public model."""

from importlib import import_module
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from .base import Encoder, stored_domain
from .public import is_public, is_text_config, public_model

# Imported on demand, so that one kind of data never loads another's libraries.
LOADERS = {
    "images": ("images", "load_image_encoder"),
    "text": ("text", "load_text_encoder"),
    "graphs": ("graphs", "load_graph_encoder"),
    "interactions": ("recommender", "load_recommender"),
}


def domain_of(where: str | Path) -> str:
    if is_public(where):
        with public_model(where) as model:
            return "text" if is_text_config(model.json("config.json")) else "images"
    return stored_domain(Path(where).expanduser())


def load_encoder(where: str | Path, **for_images: Any) -> Encoder:
    domain = domain_of(where)
    given = {name: value for name, value in for_images.items() if value not in (None, "")}
    if given and domain != "images":
        raise UserError(f"{where} holds an encoder of {domain}, and `{next(iter(given))}` is for images.")
    module, function = LOADERS[domain]
    return getattr(import_module(f".{module}", __package__), function)(where, **given)
