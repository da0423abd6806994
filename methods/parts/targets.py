"""What a frozen teacher makes of each view: computed anew, or cut from one cached pass over the data set."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.collectives import gather, ranks
from ...common.devices import to_device
from ...common.memory import GIB
from ...models.backbone import Features
from ...models.encoders.images import ImageEncoder, load_image_encoder
from ...models.tokens import VisionTransformer
from ...pipelines.batch import Batch
from ...pipelines.images.preprocessing import Preprocessing
from ..base import Setup
from ..ops import full_precision
from .teacher import FrozenTeacher

VIT_SIZE_STEP = 112  # whole patches of both 14 and 16 px, and enough of them for good features
WHOLE_PICTURE = (0.0, 0.0, 1.0, 1.0)
CACHE_TYPE = torch.float16


class Targets(NamedTuple):
    """Each vector has a root mean square of 1, whatever the teacher's own scale."""

    pooled: Tensor  # (views, width)
    maps: Tensor  # (views, channels, rows, columns)
    known: Tensor  # (views, 1, rows, columns): 1 where the teacher saw that part of the view, and otherwise 0


def load_teacher(name: str, student: Preprocessing, size: int | None) -> ImageEncoder:
    """With the preprocessing under which it reads the student's data."""
    teacher = load_image_encoder(name)
    if size is None:
        size = teacher.preprocessing.size
        if isinstance(teacher.backbone, VisionTransformer):
            size = min(size, VIT_SIZE_STEP * max(round(student.size / VIT_SIZE_STEP), 1))
    wanted = replace(student, size=size)
    if student.format.channels not in (1, teacher.preprocessing.format.channels):
        return load_image_encoder(name, wanted)  # which fits a timm model's first layer to the bands
    teacher.preprocessing = teacher.preprocessing.continued_on(wanted, name)
    return teacher.check_sizes()


def _normalisation(preprocessing: Preprocessing) -> tuple[Tensor, Tensor]:
    """Each band's mean and deviation, in the units of the files."""
    statistics = preprocessing.statistics.for_files(preprocessing.format)
    return torch.tensor(statistics["mean"])[:, None, None], torch.tensor(statistics["std"])[:, None, None]


@full_precision
def _resized(views: Tensor, shape: tuple[int, int]) -> Tensor:
    return F.interpolate(views, shape, mode="bicubic", antialias=views.shape[2] > shape[0])


@full_precision
def _unit_scale(vectors: Tensor) -> Tensor:
    return F.normalize(vectors, dim=1) * math.sqrt(vectors.shape[1])


def _as_maps(features: Features) -> Tensor:
    return features.tokens.transpose(1, 2).unflatten(2, features.grid)


class LiveTargets(nn.Module):
    """The teacher sees the student's views, at its own size and with its own normalisation."""

    scale: Tensor
    shift: Tensor

    def __init__(self, teacher: ImageEncoder, student: Preprocessing) -> None:
        super().__init__()
        self.teacher = FrozenTeacher(teacher.backbone)
        self.shape = teacher.preprocessing.shape
        self.size = teacher.preprocessing.size
        own_mean, own_std = _normalisation(teacher.preprocessing)
        student_mean, student_std = _normalisation(student)
        self.register_buffer("scale", student_std / own_std, persistent=False)
        self.register_buffer("shift", (student_mean - own_mean) / own_std, persistent=False)
        blank = self(torch.zeros(1, student.format.channels, *self.shape))
        self.width = blank.pooled.shape[1]
        self.channels = blank.maps.shape[1]
        self.grid = blank.maps.shape[2:]

    def forward(self, views: Tensor, ids: Tensor | None = None) -> Targets:
        """`ids` are not needed here, but let a cache stand in for the teacher."""
        views = views * self.scale + self.shift
        if views.shape[2:] != self.shape:
            views = _resized(views, self.shape)
        features = self.teacher(views)
        maps = _unit_scale(_as_maps(features))
        return Targets(_unit_scale(features.pooled), maps, torch.ones_like(maps[:, :1]))

    def prepare(self, batch: Batch | None = None) -> None:
        """Nothing: only a cache has work to do before a step."""

    def describe(self) -> str:
        return f"It sees every view, at {self.size} px."


class CachedTargets(nn.Module):
    """The teacher sees each image once, unaugmented. A view's dense targets are cut from that image's map.

    Every rank holds the whole cache. Checkpoints leave it out, since the same pass gives it again.
    """

    pooled: Tensor
    maps: Tensor
    seen_boxes: Tensor  # the part of each picture that the teacher saw
    placements: Tensor  # of this step's views; see `view_placements`

    def __init__(self, live: LiveTargets, setup: Setup, grid: tuple[int, int]) -> None:
        super().__init__()
        self.live = live
        self.setup = setup
        self._grid = grid
        self.width = live.width
        self.channels = live.channels
        views = sum(setup.views) * setup.batch_size // ranks()
        buffers = {
            "pooled": torch.zeros(setup.samples, live.width, dtype=CACHE_TYPE),
            "maps": torch.zeros(setup.samples, live.channels, *grid, dtype=CACHE_TYPE),
            "seen_boxes": torch.tensor(WHOLE_PICTURE).repeat(setup.samples, 1),
            "placements": torch.eye(2, 3).repeat(views, 1, 1),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self._filled_at_size: int | None = None

    def prepare(self, batch: Batch | None = None) -> None:
        """Fill the cache if that is due, and note where the views of the `batch` were cut."""
        # A ramp changes the size of the images that the teacher is given. A resumed run must get the same targets.
        is_resized = batch is not None and batch.stacks[0].shape[-1] != self._filled_at_size
        if self._filled_at_size is None or is_resized:
            self._fill()
        if batch is not None and batch.boxes is not None:
            self.placements.copy_(to_device(view_placements(batch), self.placements.device))

    def _fill(self) -> None:
        assert self.setup.sweep is not None
        for batch in self.setup.sweep(0, False):
            views = batch.views[0]
            targets = self.live(views)
            ids = gather(batch.ids)
            _write(self.pooled, ids, targets.pooled)
            _write(self.maps, ids, F.adaptive_avg_pool2d(targets.maps, self._grid))
            if batch.boxes is not None:
                _write(self.seen_boxes, ids, to_device(batch.boxes[0], ids.device))
            self._filled_at_size = views.shape[-1]

    @full_precision
    def forward(self, views: Tensor, ids: Tensor) -> Targets:
        ids = ids.repeat(len(views) // len(ids))
        dtype = self.placements.dtype
        in_picture = F.affine_grid(self.placements, [len(views), 1, *self.live.grid], align_corners=False)
        centres, halves = _centres_and_halves(self.seen_boxes[ids, None, None])
        places = (in_picture - centres) / halves
        maps = F.grid_sample(self.maps[ids].to(dtype), places, padding_mode="border", align_corners=False)
        known = (places.abs() <= 1).all(-1)[:, None]
        return Targets(self.pooled[ids].to(dtype), _unit_scale(maps), known.to(dtype))

    def describe(self) -> str:
        rows, columns = self._grid
        megabytes = math.ceil((self.pooled.nbytes + self.maps.nbytes) / 1e6)
        return (
            f"It sees each image once, at {self.live.size} px. "
            f"Its cached features and {rows} × {columns} maps take {megabytes:,} MB."
        )


def _write(cache: Tensor, ids: Tensor, rows: Tensor) -> None:
    cache[ids] = gather(rows.contiguous()).nan_to_num(0, 0, 0).to(cache.dtype)


def _centres_and_halves(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's centre and half its size, as (x, y), where the picture spans −1 to 1."""
    corners, sizes = boxes.chunk(2, -1)
    return 2 * corners + sizes - 1, sizes


def view_placements(batch: Batch) -> Tensor:
    """(views × images, 2, 3): the affine maps from a view's (x, y) to its picture's, where each spans −1 to 1."""
    assert batch.boxes is not None and batch.turns is not None
    assert batch.flips is not None and batch.vertical_flips is not None
    centres, halves = _centres_and_halves(batch.boxes.flatten(0, 1))
    is_flipped = torch.stack([batch.flips, batch.vertical_flips], -1).flatten(0, 1)
    scales = torch.where(is_flipped, -halves, halves)
    angles = batch.turns.flatten() * torch.pi / 2
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).unflatten(1, (2, 2))
    return torch.cat([scales[..., None] * rotations, centres[..., None]], 2)


def within_budget(
    live: LiveTargets, setup: Setup, budget_in_gib: float, dense: bool = True
) -> LiveTargets | CachedTargets:
    """A cache with the finest maps that fit. If not even one vector for each map fits, the live teacher.

    Without a `dense` loss, the maps are not used, and one vector for each will do.
    """
    values_per_image = int(budget_in_gib * GIB) // (setup.samples * CACHE_TYPE.itemsize)
    cells = (values_per_image - live.width) // live.channels
    if cells < 1:
        return live
    own_rows, own_columns = live.grid if dense else (1, 1)
    rows = min(max(math.isqrt(cells * own_rows // own_columns), 1), own_rows, cells)
    columns = min(math.ceil(rows * own_columns / own_rows), cells // rows)
    return CachedTargets(live, setup, (rows, columns))
