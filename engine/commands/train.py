"""Train a backbone. Repeat the command to resume."""

import argparse
import os

from .options import add_recipe, parse_settings

COMMON_SETTINGS = {
    "data": ("PATH", "a folder, a list of files, or a pack"),
    "out": ("RUN", "the folder for the run"),
    "val": ("PATH", "labelled data to score on"),
    "epochs": ("N", None),
    "steps": ("N", "in place of --epochs"),
    "batch_size": ("N", "over all processes; the learning rate follows it"),
    "backbone": ("NAME", "small, resnet18-cifar, a torchvision ResNet or a timm model"),
    "weights": ("NAME|PATH", "start from a public model, a run or a safetensors file"),
    "seed": ("N", None),
    "loader": ("NAME", "auto, native, dali or ffcv"),
}


def arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    for key, (value, meaning) in COMMON_SETTINGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", metavar=value, help=meaning)


def run(options: argparse.Namespace) -> None:
    parent = os.getppid()  # before the slow imports, during which a launcher may die
    given = {key: value for key in COMMON_SETTINGS if (value := getattr(options, key)) is not None}
    settings = parse_settings(options.settings) | given

    import torch.distributed as dist

    from ..config import load_config
    from ..launch import end_with_parent, was_launched
    from ..loop import Training

    if was_launched():
        end_with_parent(parent)
    Training(*load_config(options.recipe, settings)).run()
    if dist.is_initialized():
        dist.destroy_process_group()
