"""A task binds one kind of data to the loop: its batches, its backbone and its scores."""

from importlib import import_module

from .base import Task

__all__ = ["Task", "find_task"]

TASKS = {
    "images": ("images", "ImageTask"),
    "text": ("text", "TextTask"),
    "graphs": ("graphs", "GraphTask"),
    "walks": ("graphs", "WalkTask"),
    "interactions": ("interactions", "InteractionTask"),
}


def find_task(domain: str) -> type[Task]:
    """Imported on demand, so that one kind of data never loads another's libraries."""
    module, name = TASKS[domain]
    return getattr(import_module(f".{module}", __name__), name)
