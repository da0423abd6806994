"""Seconds from a command to its help, and to its first step, beside those of importing torch and accelerate."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

import harness

MANY_FILES = "simclr-tiny, 500,000 files"
# Case → its recipe, its data, and further arguments.
CASES = {
    "simclr-tiny, 50,000 files": ("simclr-tiny", "cifar10/train"),
    "simclr-tiny, photos": ("simclr-tiny", "photos"),
    "simclr-imagenet, photos": ("simclr-imagenet", "photos", "--batch-size", "4", "--compile", "false"),
}
CLASSES = 100


class Seconds(NamedTuple):
    wall: float
    cpu: float  # of all threads; other work on the machine hardly changes it


def seconds_until(marker: str, *arguments: str) -> Seconds:
    """Until a line starts with `marker`."""
    started = time.perf_counter()
    command = [sys.executable, *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        if not any(line.startswith(marker) for line in process.stdout):
            sys.exit(f"{' '.join(arguments)} failed.")
        elapsed = time.perf_counter() - started
        times = process.cpu_times()
        process.kill()
    return Seconds(elapsed, times.user + times.system)


def first_step(recipe: str, data: Path, *more: str) -> Seconds:
    """Until that step has finished."""
    with tempfile.TemporaryDirectory() as run:
        words = "--recipe", recipe, "--data", str(data), "--out", run, *more
        return seconds_until("step 1/", "-m", "viewmill.train", *words)


def linked_files(root: Path, count: int) -> Path:
    """Class folders of hard links. They are PNGs, which cost the most: any of them could be viewmill's own."""
    generator = np.random.default_rng(0)
    for label in range(CLASSES):
        folder = root / f"class{label:03}"
        folder.mkdir()
        original = folder / "000000.png"
        Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(original)
        for number in range(1, count // CLASSES):
            (folder / f"{number:06}.png").hardlink_to(original)
    return root


def prepared(case: str, scratch: Path, quick: bool) -> Callable[[], Seconds]:
    if case == MANY_FILES:
        return partial(first_step, "simclr-tiny", linked_files(scratch, 50_000 if quick else 500_000))
    recipe, data, *more = CASES[case]
    name, _, part = data.partition("/")
    return partial(first_step, recipe, harness.shared_images(name) / part, *more)


def main() -> None:
    options = harness.parser(__doc__, [*CASES, MANY_FILES]).parse_args()
    cases = options.cases or [*CASES, MANY_FILES]
    with tempfile.TemporaryDirectory() as scratch:
        calls = {
            "help": partial(seconds_until, "usage", str(Path(sys.executable).with_name("viewmill")), "--help"),
            "imports": partial(seconds_until, "done", "-uc", "import torch, accelerate; print('done')"),
            **{case: prepared(case, Path(scratch), options.quick) for case in cases},
        }
        rounds = [{name: call() for name, call in calls.items()} for _ in range(2 if options.quick else 6)]
    rounds = rounds[1:]  # the first fills the caches
    seconds = {name: statistics.median(each[name].wall for each in rounds) for name in calls}
    cpu_seconds = {name: statistics.median(each[name].cpu for each in rounds) for name in calls}
    beyond = {case: seconds[case] - seconds["imports"] for case in cases}
    scores = {"seconds": seconds, "seconds beyond the imports": beyond, "CPU seconds": cpu_seconds}
    harness.report_scores(scores, options.json)


if __name__ == "__main__":
    main()
