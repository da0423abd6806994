"""A task binds one kind of data to the loop: its batches, its backbone and its scores."""

from importlib import import_module

from .base import Task

__all__ = ["Task", "find_task"]

TASKS = {"images": "ImageTask"}


def find_task(domain: str) -> type[Task]:
    """Imported on demand, so that one kind of data never loads another's libraries."""
    return getattr(import_module(f".{domain}", __name__), TASKS[domain])
