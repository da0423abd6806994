"""Trains each saved family on the ranks of one launch. For `test_backbones.py`."""

import sys
from pathlib import Path

from support import train

# DDP notices an unused parameter in the step after the one that skipped it.
SETTINGS = {"steps": 2, "batch_size": 4, "continuing.head_steps": 0, "threads": 1}

if __name__ == "__main__":
    data, out, with_pooling_head, *models = map(Path, sys.argv[1:])
    for model in models:
        train("simclr", data, out / model.name, weights=str(model), **SETTINGS)
    # This method reads only the map, so the pooling head gets no gradient.
    train("colourisation", data, out / "map", weights=str(with_pooling_head), **SETTINGS)
