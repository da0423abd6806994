"""Images a second through whole training steps: our loop, the same fed ready-made views, and lightly's usual loop."""

import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import nn

import harness
import peers
from harness import OURS, Tick
from viewmill.engine.config import load_config
from viewmill.engine.launch import DTYPES, choose_precision
from viewmill.engine.loop import Training
from viewmill.engine.process import tune_process
from viewmill.models import vision
from viewmill.pipelines.images.sources import open_source

tune_process()  # as the command line does; the peers gain from it too
READY = f"{OURS}, ready-made views"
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
    recipe: str, files: list[str], batch_size: int, tick: Tick, transform: Any = None, seconds: float | None = None
) -> nn.Module:
    """Our backbone, precision and memory format, with lightly's transforms, heads and losses.

    Given `seconds`, it follows the recipe's optimiser and schedule over that time, and returns the backbone.
    """
    from lightly.loss import NTXentLoss, SwaVLoss
    from lightly.models import modules
    from lightly.transforms import SimCLRTransform

    config, device, swav = load_config(recipe)[0], harness.device(), recipe.startswith("swav")
    torch.backends.cudnn.benchmark = True
    backbone = vision.build(vision.Architecture(config.backbone))
    vision.measure_width(backbone, 3, [32])
    width = backbone.width
    head = modules.SwaVProjectionHead(width) if swav else modules.SimCLRProjectionHead(width, width)
    prototypes = modules.SwaVPrototypes() if swav else nn.Identity()
    model = nn.ModuleList([backbone, head, prototypes]).to(device, memory_format=torch.channels_last)
    crops = peers.MULTI_CROP if swav else peers.TWO_VIEWS
    small = SimCLRTransform(32, cj_strength=0.5, gaussian_blur=0.0)
    transform = transform or (peers.lightly_transform(crops) if recipe.endswith("imagenet") else small)
    criterion, dtype = SwaVLoss() if swav else NTXentLoss(config.method.temperature), DTYPES[choose_precision("auto")]
    groups = [
        {"params": [each for each in model.parameters() if (each.ndim > 1) == decayed], "weight_decay": decay}
        for decayed, decay in ((True, config.optimiser.weight_decay), (False, 0))
    ]
    optimiser, started = torch.optim.AdamW(groups, fused=True), time.perf_counter()

    for views in peers.epochs(peers.Job(files, crops, batch_size), lambda file: transform(peers.open_rgb(file))):
        if seconds:
            if (progress := (time.perf_counter() - started) / seconds) >= 1:
                break
            for group in optimiser.param_groups:
                group["lr"] = config.optimiser.lr * min(progress / WARMUP_SHARE, (1 + math.cos(math.pi * progress)) / 2)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            outputs = [head(backbone(view.contiguous(memory_format=torch.channels_last))) for view in views]
            if swav:
                prototypes.normalize()
                outputs = [prototypes(nn.functional.normalize(output)) for output in outputs]
            loss = criterion(outputs[:2], outputs[2:]) if swav else criterion(*outputs)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        tick(batch_size)
    return backbone


def main() -> None:
    options = harness.parser(__doc__, CASES, "cifar10/train, or photos for the imagenet recipes").parse_args()
    gpu, results = torch.cuda.is_available(), {}
    for case in options.cases or (list(CASES) if gpu and not options.quick else ["simclr-tiny"]):
        name, gpu_batch, cpu_batch = CASES[case]
        data = options.data or (harness.shared_images(name) / ("train" if name == "cifar10" else ""))
        source, batch_size = open_source(data), gpu_batch if gpu else cpu_batch
        files = [str(data.absolute() / source.name(image)) for image in range(len(source))]
        files *= 1 if name == "cifar10" else -(-harness.EPOCH_ENTRIES // len(source))
        with tempfile.TemporaryDirectory() as scratch:
            (listing := Path(scratch, "files.txt")).write_text("\n".join(files))
            settings = {
                "data": listing,
                "batch_size": batch_size,
                "cuda_graphs": name == "cifar10",
                "loading.resident": None if name == "cifar10" else False,
            }
            racers = {
                OURS: partial(ours, case, settings | {"out": Path(scratch, "full")}, False),
                READY: partial(ours, case, settings | {"out": Path(scratch, "ready")}, True),
            }
            if harness.installed("lightly"):
                racers["lightly"] = partial(lightly, case, files, batch_size)
            results[case] = harness.race(racers, 3 if options.quick or gpu else 7, 2.0, ["viewmill.engine.loop"])
    shares = {case: figures[OURS]["per_second"] / figures[READY]["per_second"] for case, figures in results.items()}
    harness.report(results, options.json, share_of_ready_made=shares)


if __name__ == "__main__":
    main()
