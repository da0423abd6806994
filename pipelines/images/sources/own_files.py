"""Finding what viewmill itself wrote into a folder of data."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....common.ownership import RECORD_FILE, RUN_FILES, is_own_picture, is_run_folder
from .base import is_image_name
from .labels import folder_of

OWN_FILES = "written by viewmill"
RUN_OUTPUTS = (*RUN_FILES, "evaluations", "report.html", "events.out.")
MOST_PICTURES_OPENED = 4096
DEFAULT_PICTURES = ("views.png", "pictures.png")


def own_files(folder: Path, names: Sequence[str]) -> set[str]:
    """A run's other files are not among them: `--out` may be a folder of the user's images."""
    runs = [folder_of(name) for name in names if name.endswith(RECORD_FILE)]
    prefixes = [f"{run}/" if run else "" for run in runs if is_run_folder(folder / run)]
    outputs = tuple(prefix + output for prefix in prefixes for output in RUN_OUTPUTS)
    suspects = [name for name in names if name.startswith(outputs)] if outputs else []
    run_files = {name for name in suspects if name.endswith("pictures.png") or not is_image_name(name)}
    return run_files | {name for name in _oddest_pngs(names) if is_own_picture(folder / name)}


def _oddest_pngs(names: Sequence[str]) -> list[str]:
    """All PNGs of a small set. Opening all of a large one takes too long, so those named unlike the rest go first."""
    pngs = [name for name in names if name.lower().endswith(".png")]
    if len(pngs) <= MOST_PICTURES_OPENED:
        return pngs
    patterns = [_name_pattern(name) for name in pngs]
    counts = Counter(patterns)
    rarity = np.array([counts[pattern] for pattern in patterns]).argsort(kind="stable")
    oddest = [pngs[at] for at in rarity[:MOST_PICTURES_OPENED]]
    return oddest + [name for name in pngs if name.endswith(DEFAULT_PICTURES)]


def _name_pattern(name: str) -> tuple[int, int, bool]:
    """Depth, length, and whether it ends in a number."""
    return name.count("/"), len(name) - name.rfind("/"), name[-len("0.png")].isdigit()
