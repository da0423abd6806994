"""Train a backbone. Repeat the command to resume; raise --epochs or --minutes to train further."""

import argparse
import os
import time

from ...common.errors import UserError
from .options import add_recipe, parse_settings

COMMON_SETTINGS = {
    "out": ("RUN", "the folder for the run"),
    "val": ("PATH", "labelled data to score on"),
    "minutes": ("N", "end after this long, scoring included"),
    "epochs": ("N", "passes over the data; or give --steps"),
    "batch_size": ("N", "over all processes; the learning rate follows it"),
    "lr": ("X", "the peak learning rate at a batch of 256"),
    "image_size": ("PIXELS", "of the largest view; the other views keep their proportion"),
    "backbone": ("NAME", "small, resnet18-cifar, a torchvision ResNet or a timm model"),
    "weights": ("NAME|PATH", "start from a public model, a run or a weights file"),
    "teacher": ("NAME|PATH", "a model to learn from, given as for --weights"),
}
SWITCHES = {
    "dry_run": ("--dry-run", "say how much memory and time the run needs, and keep nothing"),
    "monitor.profile": ("--profile", "write a profiler trace of three early steps"),
}


def arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser, default="auto")
    parser.add_argument("--data", action="append", metavar="PATH", help="a folder, a list or a pack; may be repeated")
    for key, (value, meaning) in COMMON_SETTINGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", metavar=value, help=meaning)
    for key, (flag, meaning) in SWITCHES.items():
        parser.add_argument(flag, dest=key, nargs="?", const=True, metavar="true|false", help=meaning)


def run(options: argparse.Namespace) -> None:
    started = time.monotonic()
    parent = os.getppid()  # before the slow imports, during which a launcher may die
    settings = parse_settings(options.settings)
    for key in ("data", *COMMON_SETTINGS, *SWITCHES):
        if getattr(options, key) is not None:
            settings[key] = getattr(options, key)
    if options.recipe == "auto" and not (options.out or options.dry_run):  # before `auto` downloads its models
        raise UserError("--out is required.")

    import torch.distributed as dist

    from ..configure import load_config
    from ..launch import end_with_parent, was_launched
    from ..loop import Training

    if was_launched():
        end_with_parent(parent)
    config, method = load_config(options.recipe, settings)
    config.request.started = started
    Training(config, method).run()
    if dist.is_initialized():
        dist.destroy_process_group()
