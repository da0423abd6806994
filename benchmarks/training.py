"""Images a second through whole training steps: our loop, the same fed ready-made views, and lightly's usual loop."""

import argparse
import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from gpu_plan import GRAPHED, LIGHTLY, LIGHTLY_COMPILED, READY
from torch import nn

import harness
import peers
from harness import CORES, OURS, Figures, Tick
from viewmill.engine.configure import load_config
from viewmill.engine.launch import DTYPES, choose_precision
from viewmill.engine.loop import Training
from viewmill.engine.process import tune_process
from viewmill.models import vision
from viewmill.pipelines.images.sources import open_source

tune_process()  # as the command line does; the peers gain from it too
CONTENDERS = [OURS, READY, GRAPHED, LIGHTLY, LIGHTLY_COMPILED]
WARMUP_SHARE = 0.04
# Case → its recipe, its data, and its batch on a GPU and on a CPU.
CASES = {
    "simclr-tiny": ("cifar10", 256, 256),
    "simclr-cifar": ("cifar10", 512, 16),
    "simclr-imagenet": ("photos", 256, 4),
    "swav-imagenet": ("photos", 128, 4),
}


def ours(recipe: str, settings: dict[str, Any], ready_made: bool, tick: Tick) -> None:
    training = Training(*load_config(recipe, settings | {"steps": 10**7, "monitor.evaluations": 0}))
    real = training.task.batches

    def counted(order: Any, steps: Iterable[int]) -> Iterator[Any]:
        for batch in repeat(*real(order, [0])) if ready_made else real(order, steps):
            yield batch
            tick(len(batch))

    training.task.batches = counted
    training.run()


def lightly(
    recipe: str,
    files: list[str],
    batch_size: int,
    tick: Tick,
    transform: Any = None,
    seconds: float | None = None,
    compiled: bool = False,
    backbone_name: str | None = None,
) -> nn.Module:
    """Our backbone, precision and memory format, with lightly's transforms, heads and losses.

    Given `seconds`, it follows the recipe's optimiser and schedule over that time, and returns the backbone.
    """
    from lightly.loss import NTXentLoss, SwaVLoss
    from lightly.models import modules
    from lightly.transforms import SimCLRTransform

    config, _ = load_config(recipe)
    device = harness.device()
    swav = recipe.startswith("swav")
    torch.backends.cudnn.benchmark = True
    backbone = vision.build(vision.Architecture(backbone_name or config.backbone))
    vision.measure_width(backbone, 3, [32])
    width = backbone.width
    head = modules.SwaVProjectionHead(width) if swav else modules.SimCLRProjectionHead(width, width)
    prototypes = modules.SwaVPrototypes() if swav else nn.Identity()
    model = nn.ModuleList([backbone, head, prototypes]).to(device, memory_format=torch.channels_last)
    encode = nn.Sequential(backbone, head)
    if compiled:
        encode = torch.compile(encode, dynamic=False)
    crops = peers.MULTI_CROP if swav else peers.TWO_VIEWS
    small = SimCLRTransform(32, cj_strength=0.5, gaussian_blur=0.0)
    transform = transform or (peers.lightly_transform(crops) if recipe.endswith("imagenet") else small)
    criterion = SwaVLoss() if swav else NTXentLoss(config.method.temperature)
    dtype = DTYPES[choose_precision("auto")]
    groups = [
        {"params": [each for each in model.parameters() if (each.ndim > 1) == decayed], "weight_decay": decay}
        for decayed, decay in ((True, config.optimiser.weight_decay), (False, 0))
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    started = time.perf_counter()

    for views in peers.epochs(peers.Job(files, crops, batch_size), lambda file: transform(peers.open_rgb(file))):
        if seconds:
            progress = (time.perf_counter() - started) / seconds
            if progress >= 1:
                break
            for group in optimiser.param_groups:
                group["lr"] = config.optimiser.lr * min(progress / WARMUP_SHARE, (1 + math.cos(math.pi * progress)) / 2)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            outputs = [encode(view.contiguous(memory_format=torch.channels_last)) for view in views]
            if swav:
                prototypes.normalize()
                outputs = [prototypes(nn.functional.normalize(output)) for output in outputs]
            loss = criterion(outputs[:2], outputs[2:]) if swav else criterion(*outputs)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        tick(batch_size)
    return backbone


def racers(case: str, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    name, gpu_batch, cpu_batch = CASES[case]
    batch_size = gpu_batch if torch.cuda.is_available() else cpu_batch
    data = options.data or (harness.shared_images(name) / ("train" if name == "cifar10" else ""))
    source = open_source(data)
    files = [str(data.absolute() / source.name(image)) for image in range(len(source))]
    listing = scratch / "files.txt"
    settings = {"data": listing, "batch_size": batch_size}
    if name == "photos":  # a few photos stand for a set that is too large to be resident
        files *= math.ceil(harness.EPOCH_ENTRIES / len(source))
        settings["loading.resident"] = False
    if options.backbone:
        settings["backbone"] = options.backbone
    listing.write_text("\n".join(files))
    peer = partial(lightly, case, files, batch_size, backbone_name=options.backbone)
    return {
        OURS: partial(ours, case, settings | {"out": scratch / "full"}, False),
        READY: partial(ours, case, settings | {"out": scratch / "ready"}, True),
        GRAPHED: partial(ours, case, settings | {"out": scratch / "graphed", "cuda_graphs": True}, False),
        LIGHTLY: peer,
        LIGHTLY_COMPILED: partial(peer, compiled=True),
    }


def time_case(case: str, options: argparse.Namespace) -> Figures:
    on_gpu = torch.cuda.is_available()
    names = options.contenders or (CONTENDERS if on_gpu else [OURS, READY, LIGHTLY])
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
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, help="default: all on a GPU, else the eager ones"
    )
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
