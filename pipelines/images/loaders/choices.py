"""Each way of loading that `viewmill doctor` tries and `viewmill bench` times."""

from typing import Any

from . import LoaderName

# A name, and the `loader` and `loading` settings that choose it.
CHOICES: dict[str, tuple[LoaderName, dict[str, Any]]] = {
    "native": ("native", {"resident": False, "cache_gib": 0, "decoder": "cpu"}),
    "cached": ("native", {"resident": False, "cache_gib": 1, "decoder": "cpu"}),
    "resident": ("native", {"resident": True, "decoder": "cpu"}),
    "nvimagecodec": ("native", {"decoder": "nvimagecodec"}),
    "dali": ("dali", {}),
    "ffcv": ("ffcv", {}),
}


def not_usable(error: Exception) -> str:
    reason = str(error).strip() or type(error).__name__
    return f"not usable: {reason.splitlines()[0]}"
