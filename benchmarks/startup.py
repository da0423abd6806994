"""Seconds from a command to its help, and to its first step, beside those of importing torch and accelerate."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

# Case → its recipe, its data, and further arguments.
CASES = {
    "simclr-tiny, 50,000 files": ("simclr-tiny", "cifar10/train"),
    "simclr-tiny, photos": ("simclr-tiny", "photos"),
    "simclr-imagenet, photos": ("simclr-imagenet", "photos", "--batch-size", "4", "--compile", "false"),
}


def seconds_until(marker: str, *arguments: str) -> float:
    """Until a line starts with `marker`."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=-1, stderr=subprocess.STDOUT, text=True) as process:
        if not any(line.startswith(marker) for line in process.stdout):
            sys.exit(f"{' '.join(arguments)} failed.")
        elapsed = time.perf_counter() - started
        process.kill()
    return elapsed


def first_step(recipe: str, data: str, *more: str) -> float:
    """Until that step has finished."""
    name, _, part = data.partition("/")
    with tempfile.TemporaryDirectory() as run:
        words = "--recipe", recipe, "--data", str(harness.shared_images(name) / part), "--out", run, *more
        return seconds_until("step 1/", "-m", "viewmill.train", *words)


def main() -> None:
    options = harness.parser(__doc__, CASES).parse_args()
    calls = {
        "help": lambda: seconds_until("usage", str(Path(sys.executable).with_name("viewmill")), "--help"),
        "imports": lambda: seconds_until("done", "-uc", "import torch, accelerate; print('done')"),
        **{case: lambda case=case: first_step(*CASES[case]) for case in options.cases or CASES},
    }
    rounds = [{name: call() for name, call in calls.items()} for _ in range(2 if options.quick else 6)][1:]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in calls}
    beyond = {case: seconds[case] - seconds["imports"] for case in options.cases or CASES}
    harness.report_scores({"seconds": seconds, "seconds beyond the imports": beyond}, options.json)


if __name__ == "__main__":
    main()
