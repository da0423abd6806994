"""Views that are not square, and the evaluation view of the whole picture."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from PIL import Image

from support import CPU, LOADERS, first_crops, open_feed, run_command, unscaled
from viewmill import api
from viewmill.common.workers import Workers
from viewmill.pipelines.images.boxes import batch_boxes
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.plan import plan_step
from viewmill.pipelines.images.preprocessing import Preprocessing
from viewmill.pipelines.images.resize import portable
from viewmill.pipelines.images.resize.stored import resize_stored
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order


def cut_with_pillow(picture, box, shape):
    left, top, width, height = box.tolist()
    return np.asarray(picture.resize(shape[::-1], Image.Resampling.BILINEAR, (left, top, left + width, top + height)))


@pytest.mark.parametrize("loader", LOADERS)
def test_every_loader_cuts_oblong_views(folder, tmp_path, loader):
    views = [View(size=(12, 30)), View(size=(26, 10))]
    feed = open_feed(folder, views, loader, scratch=tmp_path)
    crops = first_crops(feed, 6)
    for number, (view, pixels) in enumerate(zip(views, crops.pixels, strict=True)):
        for image, boxes, crop in zip(crops.ids, crops.boxes, pixels[0].cpu().numpy(), strict=True):
            expected = cut_with_pillow(Image.open(folder / feed.source.name(image)), boxes[number], view.shape)
            assert np.abs(crop.astype(int) - expected).mean() < 2


def test_every_resize_makes_oblong_views(device):
    picture = torch.randint(256, (40, 50, 3), dtype=torch.uint8)
    arguments = np.array([[0, 40, 50]]), np.array([[[3, 5, 41, 30]]], np.float32)
    fused, plain = torch.empty(2, 1, 1, 9, 33, 3, dtype=torch.uint8, device=device)
    resize_stored(picture.flatten().to(device), *arguments, fused, Workers())
    portable.resize_stored(picture.flatten().to(device), *arguments, plain)
    expected = cut_with_pillow(Image.fromarray(picture.numpy()), arguments[1][0, 0], (9, 33))
    for made in (fused, plain):
        assert np.abs(made[0, 0].cpu().numpy().astype(int) - expected).max() <= 1


def test_crops_have_about_the_views_own_proportions():
    plan = plan_step(Order(500, 500, 0), [View(size=(32, 96))], 0)
    _, _, widths, heights = batch_boxes(plan.rules, np.tile([600, 1500], (500, 1)))[:, 0].T
    assert [(widths / heights).min(), (widths / heights).max()] == pytest.approx([2.25, 4], rel=0.02)


@pytest.mark.parametrize("shape", [(12, 30), (30, 12), (20, 22)])
@pytest.mark.parametrize("whole_picture", [False, True])
def test_evaluation_views_match_torchvision(folder, shape, whole_picture):
    preprocessing = replace(unscaled(size=min(shape)), centre_share=0.8, aspect=shape[1] / shape[0])
    preprocessing = replace(preprocessing, whole_picture=whole_picture)
    card = preprocessing.card()
    source = open_source(folder)
    ((_, batch),) = ImageFeed.for_evaluation(source, preprocessing, CPU).centres(16, np.arange(16))
    for image, view in enumerate(batch.stacks[0]):
        picture = Image.open(folder / source.name(image))
        resized = card["resize"]
        if not whole_picture:
            scale = max(resized[0] / picture.height, resized[1] / picture.width)
            resized = [int(scale * side + 1e-6) for side in (picture.height, picture.width)]
        expected = tv.center_crop(tv.resize(picture, resized), card["size"])
        assert (255 * view - tv.to_image(expected)).abs().max() < 1.5


@pytest.mark.parametrize("aspect", [0, -1, 1e9, float("nan"), 200])
def test_a_damaged_shape_is_refused(aspect):
    with pytest.raises(ValueError, match="bounds"):
        Preprocessing.from_description(unscaled().description() | {"aspect": aspect})


def test_the_shape_and_the_whole_picture_travel_with_the_weights(folder, tmp_path):
    settings = {"steps": 2, "batch_size": 8, "monitor.evaluations": 1, "views.both.size": [16, 40]}
    first = api.train("simclr-tiny", folder, tmp_path / "first", whole_picture=True, **settings)
    run = api.train("simclr-tiny", folder, tmp_path / "second", weights=str(first), **settings)
    backbone = api.load_backbone(run)
    card = json.loads(json.dumps(backbone.preprocessing))
    assert card["size"] == card["resize"] == [16, 40]
    embedded = api.embed(run, folder)
    pictures = torch.stack([tv.to_image(tv.resize(Image.open(folder / name), [16, 40])) for name in embedded.names])
    with torch.no_grad():
        expected = backbone(tv.normalize(pictures / 255, card["mean"], card["std"]))
    assert torch.cosine_similarity(torch.from_numpy(embedded.embeddings), expected).min() > 0.9999


@pytest.mark.parametrize("whole_picture", [False, True])
def test_timm_prepares_pictures_for_an_oblong_export_as_we_do(folder, tmp_path, capsys, whole_picture):
    import timm

    settings = {"steps": 1, "batch_size": 8, "monitor.evaluations": 0, "views.both.size": [32, 48]}
    run = api.train(
        "simclr-tiny", folder, tmp_path / "run", backbone="test_vit", whole_picture=whole_picture, **settings
    )
    run_command(capsys, "export", run, "--to", "timm", "--out", tmp_path / "timm")
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    ours = api.embed(run, folder / "class0")
    with torch.no_grad():
        theirs = model(torch.stack([transform(Image.open(folder / "class0" / name)) for name in ours.names]))
    assert torch.cosine_similarity(torch.from_numpy(ours.embeddings), theirs).min() > 0.999
    np.testing.assert_allclose(api.embed(tmp_path / "timm", folder / "class0").embeddings, ours.embeddings, atol=1e-4)
