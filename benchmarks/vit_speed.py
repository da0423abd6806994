"""DINO's and DINOv2's steps against lightly's parts, the memory of their losses, and what packing crops gains.

Steps take ready-made views through ViT-Ti/16, with the imagenet recipes' heads, 65,536 prototypes and stochastic depth.
The case `loop` is for a GPU: all of `dinov2-imagenet`, from JPEG files, against lightly's loop.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import harness
import training
import vit_peers
from gpu_plan import LIGHTLY, LIGHTLY_COMPILED
from harness import OURS, Figures
from viewmill.engine.configure import load_config
from viewmill.engine.launch import DTYPES, start_accelerator
from viewmill.engine.step import Stepper
from viewmill.methods import Setup, ops
from viewmill.models.encoders.images import IMAGENET, ImageEncoder
from viewmill.models.memory import autocasting
from viewmill.models.vision import choose_architecture
from viewmill.pipelines.batch import Batch
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.views import by_resolution

SMALL_VIT = "vit_tiny_patch16_224"
LATE_STEP = 10**5  # the prototypes are no longer frozen
Calls = dict[str, Callable[[], Any]]


def settings_for(size: int, batch_size: int) -> dict[str, Any]:
    sizes = {"views.first.size": size, "views.second.size": size, "views.local.size": size * 3 // 7}
    return {
        "backbone": SMALL_VIT,
        "batch_size": batch_size,
        "optimiser.clip_each_norm": None,
        "optimiser.clip_norm": 3.0,
        **sizes,
    }


def our_step(recipe: str, settings: dict[str, Any]) -> tuple[Callable[[], Any], Batch]:
    config, method_class = load_config(recipe, settings)
    accelerator, precision = start_accelerator(config)
    architecture = choose_architecture(config.backbone, 3, vit_peers.global_size(config), config.backbone_options)
    encoder = ImageEncoder.untrained(architecture, IMAGENET).check_sizes()
    resolutions = by_resolution(config.views.values())
    shapes = [(each.count * config.batch_size, *each.shape, 3) for each in resolutions]
    stacks = tuple(torch.randn(shape).to(accelerator.device, DTYPES[precision]).movedim(3, 1) for shape in shapes)
    batch = Batch(torch.arange(config.batch_size, device=accelerator.device), stacks)
    setup = Setup(1000, config.batch_size, 2 * LATE_STEP, tuple(each.count for each in resolutions), encoder=encoder)
    stepper = Stepper(method_class(config.method, encoder.backbone, setup), config, accelerator.device, accelerator)
    return partial(stepper, batch, LATE_STEP), batch


def steps(recipe: str, size: int, batch_size: int, compiled: bool) -> Calls:
    options = load_config(recipe)[0].backbone_options  # another backbone would lose them
    settings = settings_for(size, batch_size) | {"compile": compiled, "backbone_options": options}
    ours, batch = our_step(recipe, settings)
    peer = partial(vit_peers.LightlyDINO, load_config(recipe, settings)[0], compiled=compiled)
    return {
        OURS: ours,
        LIGHTLY: partial(peer().step, batch.stacks),
        f"{LIGHTLY}, unfused attention": partial(peer(fused_attention=False).step, batch.stacks),
    }


def losses(recipe: str, batch_size: int, compiled: bool) -> Calls:
    """From the heads' unit embeddings, through the prototypes and back."""
    config, _ = load_config(recipe, settings_for(224, batch_size))
    accelerator, precision = start_accelerator(config)
    device = accelerator.device
    peer = vit_peers.LightlyDINO(config)
    layer = peer.student[1].last_layer
    teacher_layer = peer.teacher[1].last_layer
    patches = 0 if peer.mask is None else int(peer.mask.sum())
    student = ops.unit(torch.randn(10 * batch_size + patches, config.method.width, device=device)).requires_grad_()
    teacher = ops.unit(torch.randn(2 * batch_size + patches, config.method.width, device=device))
    centre = torch.zeros(config.method.prototypes, device=device)

    def ours() -> torch.Tensor:
        prototypes = ops.unit_prototypes(teacher_layer.weight_v)
        classes = (rows[: len(rows) - patches].unflatten(0, (-1, batch_size)) for rows in (student, teacher))
        terms = [ops.Term(*classes, centre)]
        if patches:
            terms.append(ops.Term(student[None, -patches:], teacher[None, -patches:], centre))
        for term in terms:
            centre.lerp_(ops.mean_cosines(term.teacher.flatten(0, 1), prototypes), 0.1)
        return ops.prototype_loss(terms, layer.weight_v, prototypes, 0.1, 0.04)[0]

    def theirs() -> torch.Tensor:
        return peer.distil(layer(student), teacher_layer(teacher))

    def with_gradient(loss: Callable[[], torch.Tensor]) -> None:
        with autocasting(device, DTYPES[precision]):
            value = loss()
        torch.autograd.grad(value, (student, layer.weight_v))

    return {
        OURS: partial(with_gradient, ours),
        LIGHTLY: partial(with_gradient, torch.compile(theirs) if compiled else theirs),
    }


def packing(size: int, batch_size: int, compiled: bool) -> Calls:
    settings = settings_for(size, batch_size) | {"compile": compiled, "method.prototypes": 256, "method.hidden": 256}
    return {
        OURS: our_step("dino-imagenet", settings | {"pack_crops": True})[0],
        f"{OURS}, a pass for each size": our_step("dino-imagenet", settings | {"pack_crops": False})[0],
    }


def loop(options: argparse.Namespace) -> Figures:
    data = options.data or harness.shared_images("photos")
    source = open_source(data)
    files = [str(data.absolute() / source.name(image)) for image in range(len(source))]
    files *= math.ceil(harness.EPOCH_ENTRIES / len(files))
    settings = {"batch_size": 128} if torch.cuda.is_available() else settings_for(112, 4) | {"method.prototypes": 256}
    config, _ = load_config("dinov2-imagenet", settings)
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "files.txt")
        listing.write_text("\n".join(files))
        own = settings | {"data": listing, "out": Path(scratch, "run"), "loading.resident": False}
        racers = {
            OURS: partial(training.ours, "dinov2-imagenet", own, False),
            LIGHTLY: partial(vit_peers.lightly_loop, config, files, False),
            LIGHTLY_COMPILED: partial(vit_peers.lightly_loop, config, files, True),
        }
        for name in options.contenders or racers:  # one after another, as each takes much of a GPU's memory
            figures |= harness.race({name: racers[name]}, rounds=3, seconds=2.0, warmup=3 * harness.CORES)
    return figures


CASES: dict[str, Callable[[bool], Calls]] = {
    "dinov2, 112 px": partial(steps, "dinov2-imagenet", 112, 24),
    "dinov2, 224 px": partial(steps, "dinov2-imagenet", 224, 8),
    "dino, 112 px": partial(steps, "dino-imagenet", 112, 24),
    "dino, 224 px": partial(steps, "dino-imagenet", 224, 8),
    "dinov2 loss": partial(losses, "dinov2-imagenet", 32),
    "dino loss": partial(losses, "dino-imagenet", 64),
    **{f"packing, batch {images}": partial(packing, 112, images) for images in (2, 8, 32)},
}


def main() -> None:
    parser = harness.parser(__doc__, [*CASES, "loop"], "photos")
    parser.add_argument("--compile", action="store_true", help="compile both sides' backbones, and lightly's loss")
    parser.add_argument("--contenders", nargs="+", choices=[OURS, LIGHTLY, LIGHTLY_COMPILED], help="of the loop")
    options = parser.parse_args()
    results = {
        case: loop(options)
        if case == "loop"
        else harness.compare(CASES[case](options.compile), 2 if options.quick else 7)
        for case in options.cases or (list(CASES)[:1] if options.quick else CASES)
    }
    harness.report(results, options.json)


if __name__ == "__main__":
    main()
