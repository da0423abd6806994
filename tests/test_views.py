"""Every back end of the colour chain, held to torchvision and to Kornia."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from PIL import Image, ImageOps
from torch.utils._python_dispatch import TorchDispatchMode

from support import CPU, open_feed, unscaled
from viewmill.common.errors import UserError
from viewmill.pipelines.images import colours
from viewmill.pipelines.images.augment import Augment, cpu
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.pixels import RGB, PixelFormat
from viewmill.pipelines.images.plan import plan_step
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.survey import Statistics
from viewmill.pipelines.images.views import View, by_resolution
from viewmill.pipelines.order import Order

STRONG = {
    "jitter": {"p": 0.9, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.5},
    "grey": 0.3,
    "blur": {"p": 0.5},
    "solarise": 0.3,
}
ADJUST = {
    colours.BRIGHTNESS: tv.adjust_brightness,
    colours.CONTRAST: tv.adjust_contrast,
    colours.SATURATION: tv.adjust_saturation,
    colours.HUE: tv.adjust_hue,
}


def augment(view, crops, rows, device, backend="fused", pixel_format=RGB, dtype=torch.float32, statistics=None):
    stage = Augment(
        by_resolution([view])[0], pixel_format, statistics or unscaled(pixel_format).statistics, device, dtype, backend
    )
    return stage(crops[None].to(device), rows[None]).cpu()


def rows_for(view, count, seed=0, rgb=True):
    return plan_step(Order(count, count, seed), [view], 0, rgb).colours[0]


def noise(count, size, pixel_format=RGB):
    shape = count, *View(size=size).shape, pixel_format.channels
    return torch.from_numpy(np.random.default_rng(size).integers(0, pixel_format.white + 1, shape, pixel_format.dtype))


def with_torchvision(crop, row, taps):
    image = crop.permute(2, 0, 1) / 255
    image = tv.horizontal_flip(image) if row[colours.FLIP] else image
    image = tv.vertical_flip(image) if row[colours.VERTICAL_FLIP] else image
    image = tv.rotate(image, 90 * float(row[colours.TURNS])) if row[colours.TURNS] else image
    for operation, amount in zip(row[colours.OPERATIONS : colours.AMOUNTS], row[colours.AMOUNTS :], strict=True):
        image = ADJUST[operation](image, float(amount)) if operation else image
    image = tv.gaussian_blur(image, taps, float(row[colours.SIGMA])) if row[colours.SIGMA] else image
    return tv.solarize(image, 0.5) if row[colours.SOLARISE] else image


@pytest.mark.parametrize(
    ("size", "grey_first"), [(5, False), (33, True), (50, False), ((14, 45), False), ((70, 6), True)]
)
def test_the_chain_matches_torchvision_and_kornia(device, size, grey_first):
    view = View(size=size, grey_first=grey_first, vertical_flip=0.5, turn=isinstance(size, int), **STRONG)
    crops, rows = noise(12, size), rows_for(view, 12, view.shape[0])
    statistics = Statistics((0.5, 0.4, 0.3), (0.9, 1.0, 1.1))
    expected = torch.stack(
        [with_torchvision(crop, row, min(23, 2 * min(view.shape) - 1)) for crop, row in zip(crops, rows, strict=True)]
    )
    for backend in ("fused", "kornia"):
        views = augment(view, crops, rows, device, backend, statistics=statistics)
        assert views.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(views, tv.normalize(expected, statistics.mean, statistics.std), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "pixel_format", [PixelFormat(1), PixelFormat(1, 16), PixelFormat(3, 16), PixelFormat(13, 16)], ids=str
)
def test_other_depths_and_bands_match_kornia(device, pixel_format):
    view = View(size=18, **STRONG)
    crops, rows = noise(6, 18, pixel_format), rows_for(view, 6, rgb=pixel_format.channels == 3)
    fused, portable = (augment(view, crops, rows, device, backend, pixel_format) for backend in ("fused", "kornia"))
    torch.testing.assert_close(fused, portable, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("size", "pixel_format"), [(2, RGB), (37, RGB), (33, PixelFormat(3, 16)), (9, PixelFormat(1)), (6, PixelFormat(5))]
)
def test_every_mix_of_flips_and_turns_moves_pixels_as_torchvision_does(device, size, pixel_format):
    crops = noise(16, size, pixel_format)
    rows = np.zeros((16, colours.COLUMNS), np.float32)
    rows[:, [colours.FLIP, colours.VERTICAL_FLIP, colours.TURNS]] = list(np.ndindex(2, 2, 4))
    expected = torch.stack([with_torchvision(crop.float(), row, 0) for crop, row in zip(crops, rows, strict=True)])
    for backend in ("fused", "kornia"):
        views = augment(View(size=size), crops, rows, device, backend, pixel_format)
        torch.testing.assert_close(views, expected * 255 / pixel_format.white, atol=1e-6, rtol=0)


@pytest.mark.parametrize("sigma", [0.7, 2.0])
def test_an_impulse_spreads_by_the_sigma_asked(device, sigma):
    view, crops = (
        View(size=41, flip=0, blur={"p": 1, "sigma": (sigma, sigma)}),
        torch.zeros(1, 41, 41, 3, dtype=torch.uint8),
    )
    crops[0, 20, 20] = 255
    blurred = augment(view, crops, rows_for(view, 1), device)[0, 0]
    for profile in (blurred.sum(0), blurred.sum(1)):
        assert (profile * (torch.arange(41) - 20) ** 2).sum().sqrt() == pytest.approx(sigma, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("backend", ["fused", "kornia"])
def test_black_white_and_grey_stay_finite_and_neutral(device, backend, dtype):
    view = View(size=8, **STRONG)
    crops = torch.tensor([0, 128, 255] * 3, dtype=torch.uint8).view(9, 1, 1, 1).repeat(1, 8, 8, 3)
    views = augment(view, crops, rows_for(view, 9), device, backend, dtype=dtype)
    assert views.dtype == dtype
    assert (views.float().amax(1) - views.float().amin(1)).max() < 0.01


def test_extra_kornia_steps_reach_their_own_view_before_normalisation(folder):
    erased = View(size=16, kornia={"RandomErasing": {"p": 1.0, "scale": [0.3, 0.3], "value": 1.0}})
    plain, mixed = (
        next(open_feed(folder, [View(size=16), second]).batches(Order(64, 8, 0), [0]))
        for second in (View(size=16), erased)
    )
    torch.testing.assert_close(plain.views[0], mixed.views[0])
    assert ((mixed.views[1] == 1).all(1).flatten(1).float().mean(1) > 0.2).all()


@pytest.mark.parametrize(
    ("steps", "cause"),
    [({"Rotate": {}}, "no class"), ({"RandomRotation": {"angle": 3}}, "angle"), ({"CenterCrop": {"size": 4}}, "size")],
)
def test_a_wrong_kornia_step_is_named(folder, steps, cause):
    with pytest.raises(UserError, match=cause):
        open_feed(folder, [View(size=16, kornia=steps)])


@pytest.mark.parametrize("loader", ["native", "resident"])
def test_views_are_the_same_on_any_threads_and_after_a_restart(folder, loader):
    views = [
        View(size=24, count=2, kornia={"RandomRotation": {"degrees": 20}}, **STRONG),
        View(size=12, count=3, **STRONG),
    ]
    straight = list(open_feed(folder, views, loader, threads=1).batches(Order(64, 16, 5), range(6)))
    restarted = list(open_feed(folder, views, loader, threads=8).batches(Order(64, 16, 5), range(3, 6)))
    assert [stack.shape for stack in straight[0].stacks] == [(32, 3, 24, 24), (48, 3, 12, 12)]
    for first, second in zip(straight[3:], restarted, strict=True):
        assert all(map(torch.equal, first.stacks, second.stacks))
    assert not torch.equal(straight[0].stacks[1], straight[4].stacks[1])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        self.calls.append(str(function))
        return function(*arguments, **named or {})


@pytest.mark.kernels
def test_launches_do_not_grow_with_the_batch_and_nothing_is_read_back(folder, triton_device, monkeypatch):
    from viewmill.pipelines.images.augment import cuda as colour
    from viewmill.pipelines.images.resize import cuda as resize

    launches = []
    for kernel in (colour.luma_kernel, colour.shade_kernel, colour.blur_kernel, resize.resize_kernel):
        monkeypatch.setattr(kernel, "run", lambda *_, kernel=kernel, **__: launches.append(kernel))
    feed, counts = open_feed(folder, [View(size=8, count=2, **STRONG)], "resident", triton_device), []
    next(feed.batches(Order(64, 1, 0), [0]))  # allocates the store
    launches.clear()
    for batch_size in (4, 64):
        with Recorder() as recorder:
            next(feed.batches(Order(64, batch_size, 0), [0]))
        counts.append(len(recorder.calls))
        assert not [call for call in recorder.calls if "scalar_dense" in call or "nonzero" in call]
    assert counts[0] == counts[1]
    assert len(launches) == 2 * 5


@pytest.mark.parametrize("backend", ["fused", "kornia"])
def test_a_large_batch_is_made_in_slices_with_the_same_views(backend, monkeypatch):
    views = [View(size=8, count=2, **STRONG), View(size=8, kornia={"RandomVerticalFlip": {"p": 1.0}})]
    crops = torch.randint(256, (3, 5, 8, 8, 3), dtype=torch.uint8)
    rows = plan_step(Order(5, 5, 0), views, 0).colours

    def augment():
        return Augment(by_resolution(views)[0], RGB, Statistics((0.5,) * 3, (0.2,) * 3), CPU, backend=backend)

    whole = augment()
    monkeypatch.setattr("viewmill.pipelines.images.augment.VALUES_AT_ONCE", 4 * 8 * 8 * 3)
    sliced = augment()
    made = sliced(crops, rows)
    torch.testing.assert_close(made, whole(crops, rows))
    assert made.is_contiguous(memory_format=torch.channels_last)
    assert sliced.reserved_bytes(20) - sliced.reserved_bytes(15) == 2 * made.nbytes


@pytest.mark.parametrize("loader", ["native", "resident"])
def test_a_batchs_boxes_and_flips_say_how_to_cut_its_views_again(folder, loader):
    feed = open_feed(folder, [View(size=12, count=2), View(size=8)], loader, CPU)
    batch = next(feed.batches(Order(64, 6, 0), [0]))
    assert batch.flips.any() and not batch.flips.all()
    for views, boxes, flips in zip(batch.views, batch.boxes, batch.flips, strict=True):
        for image, view, box, flip in zip(batch.ids.tolist(), views, boxes, flips, strict=True):
            original = Image.open(folder / feed.source.name(image))
            left, top, width, height = (box * torch.tensor(original.size * 2)).round().tolist()
            cut = original.resize(view.shape[1:], Image.Resampling.BILINEAR, (left, top, left + width, top + height))
            expected = tv.to_image(ImageOps.mirror(cut) if flip else cut)
            assert (255 * view - expected).abs().mean() < 2


@pytest.mark.parametrize("share", [0.875, 0.95, 1.0])
def test_evaluation_sees_what_torchvisions_resize_and_centre_crop_show(folder, share):
    preprocessing = replace(unscaled(size=24), centre_share=share)
    source = open_source(folder)
    ((_, batch),) = ImageFeed.for_evaluation(source, preprocessing, CPU).centres(16, np.arange(16))
    for image, view in enumerate(batch.stacks[0]):
        resized = tv.resize(Image.open(folder / source.name(image)), [preprocessing.card()["resize"]])
        assert (255 * view - tv.to_image(tv.center_crop(resized, [24]))).abs().max() < 1.5


def test_new_boxes_and_sizes_compile_nothing(folder):
    next(open_feed(folder, [View(size=8, **STRONG)], device=CPU).batches(Order(64, 4, 0), [0]))
    compiled = len(cpu.colour_views.signatures)
    list(open_feed(folder, [View(size=19, count=3, **STRONG)], device=CPU).batches(Order(64, 7, 1), range(4)))
    assert len(cpu.colour_views.signatures) == compiled


@pytest.mark.parametrize("size", [(9, 16), (12, 48), (35, 41)])
@pytest.mark.parametrize("sigma", [(0.1, 2.0), (2.0, 5.0)])
def test_the_cpu_chain_matches_kornia_for_whole_vectors_and_every_radius(size, sigma):
    view = View(size=size, vertical_flip=0.5, **{**STRONG, "blur": {"p": 0.8, "sigma": sigma}})
    crops = noise(40, size[1])[:, : size[0]].contiguous()
    rows = rows_for(view, 40, size[1])
    fused, portable = (augment(view, crops, rows, CPU, backend) for backend in ("fused", "kornia"))
    torch.testing.assert_close(fused, portable, atol=1e-3, rtol=0)


def test_any_turn_of_the_hue_matches_torchvision_where_channels_tie():
    crops = torch.cartesian_prod(*[torch.tensor([0, 90, 200, 255], dtype=torch.uint8)] * 3).view(1, 8, 8, 3)
    turns = np.linspace(-0.5, 0.5, 37)
    rows = np.zeros((len(turns), colours.COLUMNS), np.float32)
    rows[:, colours.OPERATIONS] = colours.HUE
    rows[:, colours.AMOUNTS] = turns
    expected = torch.stack([with_torchvision(crops[0], row, 0) for row in rows])
    views = augment(View(size=8), crops.repeat(len(turns), 1, 1, 1), rows, CPU)
    torch.testing.assert_close(views, expected, atol=1e-5, rtol=0)
