"""Helpers that the tests share."""

import importlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from viewmill import api
from viewmill.engine.checkpoints import read_latest
from viewmill.engine.cli import main
from viewmill.engine.configure import load_config
from viewmill.engine.hooks.saving import Interrupted
from viewmill.engine.recipes import recipe_names
from viewmill.engine.step import Stepper
from viewmill.methods import Setup
from viewmill.models import vision
from viewmill.models.encoders.images import IMAGENET, ImageEncoder
from viewmill.pipelines.batch import Batch
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.loaders import Loading
from viewmill.pipelines.images.pixels import RGB
from viewmill.pipelines.images.plan import plan_step
from viewmill.pipelines.images.preprocessing import Preprocessing
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.survey import Statistics
from viewmill.pipelines.images.views import by_resolution
from viewmill.pipelines.order import Order

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LOADERS = {
    "native": ("native", {"resident": False}),
    "resident": ("native", {"resident": True}),
    "nvimagecodec": ("native", {"decoder": "nvimagecodec"}),
    "dali": ("dali", {}),
    "ffcv": ("ffcv", {}),
}
LIBRARIES = {
    "nvimagecodec": "nvidia.nvimgcodec",
    "dali": "nvidia.dali",
    "ffcv": "viewmill.pipelines.images.loaders.ffcv",
}

TINY_VIT = str(ROOT / "tests/reference/tiny_vit.safetensors")  # a teacher that needs no download

# Every method, small enough for the 64 test images, with its queue full and its options in use within a few steps.
_FITTED = {
    "distil": {"teacher": TINY_VIT, "teacher_size": 32},
    "swav": {"queue": 16, "queue_from_epoch": 0, "prototypes": 12},
    "memory-bank": {"negatives": 24},
    "deepcluster": {"clusters": 5, "components": 8},
    "deepcluster-v2": {"clusters": 5},
    "sela": {"clusters": 4, "heads": 2, "relabellings": 4},
    "novel-categories": {"new_classes": 2, "rotation_weight": 1, "pseudo_from": 0.2},
}
_VARIANTS = {
    "dinov2 other targets": {"targets": "centring", "norm": True, "koleo_group": 4},
    "adapt with a teacher": {"teacher": TINY_VIT},
    "distil live": {"teacher": TINY_VIT, "teacher_size": 32, "cache_gib": 0},
    "simclr with a head": {"head": True, "temperature": 0.15},
    "moco-v2 symmetric": {"symmetric": True, "queue": 7},
    "lewel-b averaged norm": {"averaged_norm": True},
    "inpainting adversarial": {"adversarial": 0.01, "mask": "centre"},
}
METHODS = {
    name.removesuffix("-tiny"): _FITTED.get(name.removesuffix("-tiny"), {})
    for name in recipe_names()
    if name.endswith("-tiny")
} | _VARIANTS
QUICK = {"batch_size": 16, "precision": "fp32", "monitor.evaluations": 0, "loading.threads": 1, "compile": False}


def recipe_of(method):
    return f"{method.split()[0]}-tiny"


def train(method, data, out, **settings):
    return api.train(recipe_of(method), data, out, **QUICK | {"method": METHODS[method]} | settings)


def takes_tokens(method):
    return method.split()[0] in ("dinov2", "mae")


def narrow_vit(size=32, **options):
    options = {"embed_dim": 16, "depth": 2, "num_heads": 2} | options
    return vision.choose_architecture("small-vit", 3, size, options)


def stepper_and_batch(name, device=CPU, network=None, images=16, **settings):
    """A method outside the loop. Its passes over the data set see the one batch."""
    torch.manual_seed(0)
    config, method_class = load_config(recipe_of(name), QUICK | {"method": METHODS[name]} | settings)
    network = network or (narrow_vit() if takes_tokens(name) else "small")
    encoder = ImageEncoder.untrained(network, IMAGENET).with_front(config.front).check_sizes([32])
    backbone = encoder.backbone
    resolutions = by_resolution(config.views.values())
    dtype = torch.float64 if config.precision == "fp64" else torch.float32
    stacks = tuple(torch.randn(each.count * images, 3, *each.shape).to(device, dtype) for each in resolutions)
    batch = Batch(torch.arange(images, device=device), stacks)
    setup = Setup(
        128,
        images,
        100,
        tuple(each.count for each in resolutions),
        lambda *_: iter([batch]),
        torch.arange(128) % 4,
        encoder,
    )
    return Stepper(method_class(config.method, backbone, setup), config, device), batch


def final_state(run):
    return read_latest(run)[0]


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@contextmanager
def expecting_updates():
    """Every step taken within must have a finite gradient, and between them they must move all of the backbone."""
    take_step = Stepper.__call__
    starts = {}

    def checked(stepper, batch, step):
        if stepper not in starts:
            starts[stepper] = {each: each.detach().clone() for each in stepper.method.backbone.parameters()}
        output = take_step(stepper, batch, step)
        assert output.metrics["gradient_norm"].isfinite()
        return output

    with mock.patch.object(Stepper, "__call__", checked):
        yield
    assert starts
    for weights in starts.values():
        matrices = [(now, start) for now, start in weights.items() if now.requires_grad and now.ndim > 1]
        assert matrices and not [now.shape for now, start in matrices if torch.equal(now, start)]


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def need(loader):
    """Optional loaders may be missing on a user's machine, but never in CI."""
    if loader in LIBRARIES:
        try:
            importlib.import_module(LIBRARIES[loader])
        except (ImportError, api.UserError):
            if os.environ.get("VIEWMILL_ALL_LOADERS"):
                raise
            pytest.skip(f"{loader} is not installed")


def loader_settings(loader):
    need(loader)
    name, loading = LOADERS[loader]
    return {"loader": name} | {f"loading.{key}": value for key, value in loading.items()}


def picture(seed, height=60, width=80):
    """Smooth, like a photo."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_classes(root, classes, each, seed=0):
    for label in range(classes):
        (root / f"class{label}").mkdir(parents=True)
        tint = (255 * (label & 1), 255 * (label >> 1 & 1), 60 * label % 256)
        for number in range(each):
            image = picture([seed, label, number], 36 + number, 56 - number)
            Image.blend(image, Image.new("RGB", image.size, tint), 0.6).save(
                root / f"class{label}" / f"{number}.jpg", quality=90
            )
    return root


def unscaled(pixel_format=RGB, size=32):
    return Preprocessing(
        pixel_format, Statistics((0.0,) * pixel_format.channels, (1.0,) * pixel_format.channels), size, 1.0
    )


def open_feed(data, views, loader="native", device=DEVICE, pixel_format=RGB, scratch=None, **loading):
    need(loader)
    name, own = LOADERS[loader]
    source = open_source(data) if isinstance(data, Path) else data
    return ImageFeed(
        source, views, unscaled(pixel_format), device, loader=name, loading=Loading(**own | loading), scratch=scratch
    )


def first_crops(feed, batch_size=None):
    (crops,) = feed.loader.crops([plan_step(Order(len(feed.source), batch_size or len(feed.source), 0), feed.views, 0)])
    return crops


def run_command(capsys, *words):
    """Standard output, parsed if the command was asked for JSON."""
    capsys.readouterr()
    main([str(word) for word in words])
    output = capsys.readouterr().out
    return json.loads(output) if "--json" in words else output


def refusal(*words):
    with pytest.raises(SystemExit) as stopped:
        main([str(word) for word in words])
    assert isinstance(stopped.value.code, str)
    return stopped.value.code


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(script, *words, ranks=2, port=None, launcher=()):
    """Start CPU ranks through Accelerate, as the docs say. Standard error joins standard output."""
    network = (
        ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port()]
        if ranks > 1
        else []
    )
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes",
        ranks,
        *network,
        *launcher,
        script,
        *words,
    ]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true"}
    return subprocess.Popen(
        map(str, command), env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, succeeds=True):
    output, _ = process.communicate(timeout=400)
    assert (process.returncode == 0) == succeeds, output
    return output


def interrupted_after(monkeypatch, steps, train):
    take_step = Stepper.__call__

    def interrupting(self, batch, step):
        if step == steps - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return take_step(self, batch, step)

    with monkeypatch.context() as patched, pytest.raises(Interrupted):
        patched.setattr(Stepper, "__call__", interrupting)
        train()


def step_without_waiting(stepper, first, second):
    """The output of a second step, in which any wait for the GPU is an error."""
    stepper(first, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return stepper(second, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
