"""Images a second through whole training steps: our loop, the same fed ready-made views, and lightly's loops.

All take views of their full size. lightly holds the set decoded wherever we do.
"""

import argparse
import math
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

import harness
from gpu_plan import GRAPHED, READY
from harness import CORES, OURS, Figures, Tick
from lightly_loop import EAGER_LOOPS, LOOPS
from viewmill.engine.configure import load_config
from viewmill.engine.loop import Training
from viewmill.engine.process import tune_process
from viewmill.pipelines.images.sources import open_source

tune_process()  # as the command line does; the peers gain from it too
COMPILED = f"{OURS}, compiled"  # on a GPU it is so by default
CONTENDERS = [OURS, READY, GRAPHED, COMPILED, *LOOPS]
# Case → its recipe, its data, and its batch on a GPU and on a CPU.
CASES = {
    "simclr-tiny": ("cifar10", 256, 256),
    "simclr-cifar": ("cifar10", 512, 16),
    "simclr-imagenet": ("photos", 256, 4),
    "swav-imagenet": ("photos", 128, 4),
}


def ours(recipe: str, settings: dict[str, Any], ready_made: bool, tick: Tick) -> None:
    training = Training(*load_config(recipe, settings))
    real = training.task.batches

    def counted(order: Any, steps: Iterable[int]) -> Iterator[Any]:
        for batch in repeat(*real(order, [0])) if ready_made else real(order, steps):
            yield batch
            tick(len(batch))

    training.task.batches = counted
    training.run()


def lightly(name: str, recipe: str, settings: dict[str, Any], files: list[str], tick: Tick) -> None:
    config, _ = load_config(recipe, settings)
    LOOPS[name].train(config, files, tick)


def racers(case: str, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    name, gpu_batch, cpu_batch = CASES[case]
    batch_size = gpu_batch if torch.cuda.is_available() else cpu_batch
    data = options.data or (harness.shared_images(name) / ("train" if name == "cifar10" else ""))
    source = open_source(data)
    files = [str(data.absolute() / source.name(image)) for image in range(len(source))]
    listing = scratch / "files.txt"
    settings = {"data": listing, "batch_size": batch_size, "steps": 10**7, "ramp.first": 1, "monitor.evaluations": 0}
    if name == "photos":  # a few photos stand for a set that is too large to be resident
        files *= math.ceil(harness.EPOCH_ENTRIES / len(source))
        settings["loading.resident"] = False
    if options.backbone:
        settings["backbone"] = options.backbone
    listing.write_text("\n".join(files))
    return {
        OURS: partial(ours, case, settings | {"out": scratch / "full"}, False),
        READY: partial(ours, case, settings | {"out": scratch / "ready"}, True),
        COMPILED: partial(ours, case, settings | {"out": scratch / "compiled", "compile": True}, False),
        GRAPHED: partial(ours, case, settings | {"out": scratch / "graphed", "cuda_graphs": True}, False),
        **{name: partial(lightly, name, case, settings, files) for name in LOOPS},
    }


def usual_contenders(on_gpu: bool, quick: bool) -> list[str]:
    if on_gpu:
        return [OURS, READY, GRAPHED, *LOOPS]
    return [OURS, READY, *EAGER_LOOPS] if quick else [OURS, READY, COMPILED, *LOOPS]


def time_case(case: str, options: argparse.Namespace) -> Figures:
    on_gpu = torch.cuda.is_available()
    names = options.contenders or usual_contenders(on_gpu, options.quick)
    with tempfile.TemporaryDirectory() as scratch:
        found = racers(case, options, Path(scratch))
        chosen = {name: found[name] for name in names if name.startswith(OURS) or harness.installed("lightly")}
        race = partial(harness.race, seconds=2.0, preload=["viewmill.engine.loop"])
        if not on_gpu:  # in turns, as a CPU's speed drifts
            return race(chosen, rounds=3 if options.quick else 7)
        figures: Figures = {}
        for name, racer in chosen.items():  # one after another, as each takes much of a GPU's memory
            figures |= race({name: racer}, rounds=3, warmup=3 * CORES)
        return figures


def main() -> None:
    parser = harness.parser(__doc__, CASES, "cifar10/train, or photos for the imagenet recipes")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: all that suit the device")
    parser.add_argument("--backbone", help="in place of the recipe's: small, or a torchvision ResNet")
    options = parser.parse_args()
    usual = list(CASES) if torch.cuda.is_available() and not options.quick else ["simclr-tiny"]
    results = {case: time_case(case, options) for case in options.cases or usual}
    shares = {
        case: figures[OURS]["per_second"] / figures[READY]["per_second"]
        for case, figures in results.items()
        if OURS in figures and READY in figures
    }
    harness.report(results, options.json, share_of_ready_made=shares)


if __name__ == "__main__":
    main()
