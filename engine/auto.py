"""The recipe `auto`: what to start from and how to train, chosen from the data, the hardware and the time.

Every rank must make the same choice, so speeds are estimated. The run's length is fitted to the clock as it trains.
"""

import os
import statistics
import time
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt

from ..common.errors import UserError
from ..common.settings import Settings
from ..common.workers import Workers, usable_cores
from ..models.encoders.public import is_public_name, public_model
from .config import Paths, UsablePath
from .explain import validated
from .launch import choose_precision, wants_cuda
from .recipes import Recipe, layered, read_recipe
from .run_record import earlier_run

AUTO = "auto"
USUAL_MINUTES = 20
MOST_EPOCHS = 100
WANTED_EPOCHS = 8  # views shrink until about this many fit
TEACHER_SHARE = 0.5  # of the time, at most, for the teacher's one pass over the images
SCORING_SHARE = 0.1
MEASURED_PICTURES = 64
BUSY_SECONDS = 0.5
# Rough speeds in GFLOP a second. They decide the views' size and the teacher, not the run's length.
CORE_SPEEDS = {"bf16": 120, "fp32": 60}
GPU_SPEED = 20_000


class Network(NamedTuple):
    name: str
    gflop: float  # of a forward pass at 224 px
    sizes: tuple[int, ...]  # of views that suit its strides

    def cost(self, size: int) -> float:
        return self.gflop * (size / 224) ** 2


RESNET = Network("timm/resnet18.a1_in1k", 3.6, (64, 96, 128, 160, 224))
DINOV2 = Network("timm/vit_small_patch14_reg4_dinov2.lvd142m", 12.0, (112, 168, 224))


class Wishes(Settings):
    """The flags that bear on the choice."""

    model_config = ConfigDict(extra="ignore")

    data: Annotated[Paths, Field(min_length=1)]
    out: UsablePath | None = None
    minutes: PositiveFloat | None = None
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    image_size: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    threads: PositiveInt | None = None
    backbone: str | None = None
    weights: str | None = None
    teacher: str | None = None


@dataclass(frozen=True)
class Pictures:
    count: int
    short_side: int  # the median
    are_photo_like: bool  # grey or RGB, as public weights expect


@dataclass(frozen=True)
class Machine:
    has_gpu: bool
    processes: int
    speed: float  # GFLOP a second, over all processes
    description: str


def choose_recipe(flags: dict[str, Any]) -> tuple[Recipe, list[str]]:
    """The recipe that `flags` are laid over, and the reasons for it. A run that exists keeps its choices."""
    if not flags.get("data"):
        raise UserError("--data is required.")
    wishes = validated(Wishes, flags)
    earlier = earlier_run(wishes.out)
    if earlier is not None:
        stored = {key: value for key, value in earlier.settings.items() if key not in ("data", "val", "out")}
        return Recipe(stored, built_in=[AUTO]), []
    settings, reasons = choose(wishes, _look_at(wishes), _this_machine(wishes.threads))
    return Recipe(settings, built_in=[AUTO]), reasons


def choose(wishes: Wishes, pictures: Pictures, machine: Machine) -> tuple[dict[str, Any], list[str]]:
    minutes = wishes.minutes or USUAL_MINUTES
    budget = 60 * minutes * machine.speed
    student, start_reason = _choose_student(wishes, pictures, machine)
    teacher, teacher_reason = _choose_teacher(wishes, pictures, budget)
    is_untrained = not (wishes.weights or is_public_name(student.name))
    recipe = read_recipe("distil" if teacher and is_untrained else "adapt").settings
    size, size_reason = _choose_size(wishes, student, pictures, budget)
    batch_size = wishes.batch_size or _choose_batch_size(pictures, machine)

    # The start and the result are scored in float32, which takes about twice as long as a training pass.
    scoring_cost = 4 * student.cost(size) + (DINOV2.cost(size) if teacher else 0)
    scored_images = max(int(SCORING_SHARE * budget / scoring_cost), 500)
    has_length = bool(wishes.epochs or wishes.steps)
    choices: dict[str, Any] = {
        "minutes": None if has_length and not wishes.minutes else minutes,
        "epochs": MOST_EPOCHS,
        "batch_size": batch_size,
        "method": {"teacher": teacher},
        "views": {name: {"size": size, "flip": 0} for name in recipe["views"]},
        "monitor": {"evaluations": 1, "samples": min(scored_images // 10, 10_000)},
    }
    if not wishes.weights:
        choices["backbone"] = student.name
    reasons = [
        f"auto: {pictures.count:,} images of about {pictures.short_side} px, on {machine.description}.",
        f"  Start: {start_reason}",
        f"  Objective: {teacher_reason}",
        f"  Views: {size_reason} By default they are not mirrored, as that can change what an image shows.",
        f"  Batch: {batch_size}, which gives {pictures.count // batch_size:,} steps an epoch.",
    ]
    return layered(recipe, choices), reasons


def _choose_student(wishes: Wishes, pictures: Pictures, machine: Machine) -> tuple[Network, str]:
    given = wishes.weights or wishes.backbone
    if given:
        # Of another network nothing is known, and 112 and 224 suit every usual stride.
        known = {network.name: network for network in (RESNET, DINOV2)}
        return known.get(given, Network(given, DINOV2.gflop, (112, 224))), f"{given}, as you asked."
    if machine.has_gpu and pictures.are_photo_like and is_at_hand(DINOV2):
        return DINOV2, f"{DINOV2.name}, the strongest small public model. A GPU can train it in the time."
    if is_at_hand(RESNET):
        return RESNET, f"{RESNET.name}, which is pretrained, and small enough to learn in the time."
    scale = "cifar" if pictures.short_side <= RESNET.sizes[0] else "imagenet"
    raise UserError(
        f"`auto` starts from public weights, and {RESNET.name} is neither in the cache nor within reach. Give "
        f"--weights, or train from nothing with --recipe simclr-{scale if machine.has_gpu else 'tiny'}."
    )


def _choose_teacher(wishes: Wishes, pictures: Pictures, budget: float) -> tuple[str | None, str]:
    contrast = "to tell your images apart"
    if wishes.teacher:
        return wishes.teacher, f"{contrast}, and to learn from {wishes.teacher}, as you asked."
    if not pictures.are_photo_like:
        return None, f"{contrast}. No public teacher reads images with these bands."
    if pictures.count * DINOV2.cost(DINOV2.sizes[0]) > TEACHER_SHARE * budget:
        return None, f"{contrast}. A teacher would need too much of the time to see them all."
    if not is_at_hand(DINOV2):
        return None, f"{contrast}. The teacher, {DINOV2.name}, is neither in the cache nor within reach."
    return DINOV2.name, f"{contrast}, which helps where they are unlike photos, and to learn what {DINOV2.name} sees."


def _choose_size(wishes: Wishes, student: Network, pictures: Pictures, budget: float) -> tuple[int, str]:
    if wishes.image_size:
        return wishes.image_size, f"{wishes.image_size} px, as you asked."
    useful = [size for size in student.sizes if size <= pictures.short_side] or [student.sizes[0]]
    # A step takes two views of each image forwards, and backwards at twice that cost.
    affordable = [size for size in useful if WANTED_EPOCHS * pictures.count * 6 * student.cost(size) <= budget]
    size = affordable[-1] if affordable else useful[0]
    if size < useful[-1]:
        return size, f"{size} px, as larger ones would leave time for fewer than {WANTED_EPOCHS} epochs."
    return size, f"{size} px, the nearest to the images' size that suits the network."


def _choose_batch_size(pictures: Pictures, machine: Machine) -> int:
    usual = 256 if machine.has_gpu else 64
    for_each = min(usual, pictures.count // 4) // machine.processes
    return max(for_each, 2) * machine.processes


def is_at_hand(network: Network) -> bool:
    """Downloads it, if it is not in the cache."""
    try:
        with public_model(network.name) as model:
            model.file("config.json")
            model.file("model.safetensors")
    except UserError:
        return False
    return True


def _look_at(wishes: Wishes) -> Pictures:
    # Imported here, so that a run on text or graphs does not load the image libraries.
    from ..pipelines.images.decode import Picture, open_picture
    from ..pipelines.images.sources import open_dataset
    from ..pipelines.randomness import sample_ids

    try:
        source = open_dataset(wishes.data).train
    except UserError as error:
        if not all(path.expanduser().exists() for path in wishes.data):
            raise
        raise UserError(f"{error}\nFor data other than images, name a --recipe.") from error
    headers = [header for _, header in source.map(open_picture, sample_ids(len(source), MEASURED_PICTURES), Workers())]
    pictures = [header for header in headers if isinstance(header, Picture)]
    if not pictures:
        raise UserError(f"No image in {source.path} can be read: {headers[0]}.")
    short_side = statistics.median_low(min(picture.height, picture.width) for picture in pictures)
    channels = statistics.mode(picture.channels for picture in pictures)
    return Pictures(len(source), short_side, channels in (1, 3))


def _this_machine(threads: int | None) -> Machine:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if wants_cuda():
        return Machine(True, processes, processes * GPU_SPEED, f"{processes} GPU(s)")
    cores = processes * (threads or usable_cores())
    share = _share_of_a_core() if processes == 1 else 1.0
    busy = f", of which other programs take {1 - share:.0%}" if share < 0.8 else ""
    return Machine(
        False, processes, share * cores * CORE_SPEEDS[choose_precision("auto")], f"{cores} CPU core(s){busy}"
    )


def _share_of_a_core() -> float:
    """That a busy thread gets, beside whatever else the machine is running."""
    started = time.monotonic()
    used_before = time.thread_time()
    while time.monotonic() - started < BUSY_SECONDS:
        pass
    return min((time.thread_time() - used_before) / (time.monotonic() - started), 1)
