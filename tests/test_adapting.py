"""`adapt` and `distil`: the adapters, the teacher's targets and their cache, and the losses."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from families import save_transformers
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from support import CPU, QUICK, ROOT, assert_identical, final_state, interrupted_after, metrics, open_feed, unscaled
from viewmill import api
from viewmill.common.memory import GIB
from viewmill.methods import Setup
from viewmill.methods.parts.distillation import RIDGE_PENALTY, RidgeHead, relation_loss
from viewmill.methods.parts.targets import CachedTargets, LiveTargets, load_teacher, within_budget
from viewmill.models.adapters import Adapters
from viewmill.models.encoders.images import IMAGENET, ImageEncoder, load_image_encoder
from viewmill.pipelines.images.pixels import PixelFormat
from viewmill.pipelines.images.survey import Statistics
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order, Sweep

VIT = str(ROOT / "tests/reference/tiny_vit.safetensors")  # three blocks, 12 wide, with patches of 8 px


def run(recipe, data, out, **settings):
    return api.train(recipe, data, out, **QUICK | {"image_size": 32, "steps": 4} | settings)


def test_adapters_get_the_gradients_of_plain_lora():
    backbone = load_image_encoder(VIT).backbone.double()
    reference = copy.deepcopy(backbone)
    Adapters(backbone, 2, 1, 0)  # an earlier build of the method must leave no trace
    adapters = Adapters(backbone, 2, 1, 0).double()
    for adapter in adapters.each:
        nn.init.normal_(adapter.up, std=0.1)
    adapters.merge()
    assert len(backbone.net.blocks[0].attn.qkv._forward_hooks) == 1

    names = [f"net.blocks.{block}.attn.{layer}.weight" for block in (0, 1) for layer in ("qkv", "proj")]
    start = reference.state_dict()
    weights = {name: start[name] + each.up @ each.down for name, each in zip(names, adapters.each, strict=True)}
    images = torch.randn(3, 3, 32, 32, dtype=torch.float64)
    outputs = backbone(images), torch.func.functional_call(reference, weights, images)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sin().sum(), list(adapters.parameters())) for output in outputs))


def test_an_adapted_vit_is_a_plain_one_at_every_stage_and_resumes_exactly(folder, tmp_path, monkeypatch):
    settings = {"weights": VIT, "method.rank": 2, "method.frozen_share": 0.4}
    straight = run("adapt", folder, tmp_path / "straight", **settings)
    interrupted_after(monkeypatch, 2, lambda: run("adapt", folder, tmp_path / "broken", **settings))
    name = "blocks.1.attn.qkv.weight"
    state = final_state(tmp_path / "broken")
    merged = load_file(VIT)[name] + state["method/adapters.each.0.up"] @ state["method/adapters.each.0.down"]
    assert_close(api.load_backbone(tmp_path / "broken").net.state_dict()[name], merged)
    assert_identical(final_state(straight), final_state(run("adapt", folder, tmp_path / "broken", **settings)))

    start = load_file(VIT)
    saved = load_file(straight / "backbone.safetensors")
    assert saved.keys() == start.keys()
    assert torch.linalg.matrix_rank(saved[name] - start[name], atol=1e-6) == 2
    changed = {key for key in start if not torch.equal(saved[key], start[key])}
    assert {"blocks.1.norm1.weight", "blocks.2.mlp.fc1.weight", "norm.weight"} <= changed
    assert not [key for key in changed if key.startswith(("patch_embed", "blocks.0", "blocks.1.mlp"))]


def test_a_transformers_vit_gets_adapters_too(folder, tmp_path):
    save_transformers("dinov2", tmp_path / "start")
    adapted = run(
        "adapt", folder, tmp_path / "run", weights=str(tmp_path / "start"), chunks=2, method={"frozen_share": 0}
    )
    ups = [value for name, value in final_state(adapted).items() if name.startswith("method/") and "up" in name[-2:]]
    assert ups and all(up.any() for up in ups)


def test_cached_maps_follow_each_views_crop_flips_and_turns(tmp_path):
    """The teacher averages colours, which here tell the place. So the live teacher gives the exact targets."""
    for number in range(8):
        down, across = np.meshgrid(np.linspace(0, 255, 96), np.linspace(0, 255, 144), indexing="ij")
        pixels = np.stack([across, down, np.full_like(down, 100 + 20 * number)], -1)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number}.png")
    views = [View(size=32, count=2, area=(0.1, 0.8), vertical_flip=0.5, turn=1)]
    feed = open_feed(tmp_path, views, device=CPU)
    order = Order(8, 4, 0)
    setup = Setup(8, 4, 10, (2,), lambda step, augmented: feed.sweep(Sweep(order, step), augmented))
    live = LiveTargets(ImageEncoder.untrained(nn.AvgPool2d(2), unscaled()), unscaled())
    cached = within_budget(live, setup, 1)
    known_shares = []
    for batch in list(feed.batches(order, range(6))):
        cached.prepare(batch)
        targets = cached(batch.stacks[0], batch.ids)
        assert ((targets.maps - live(batch.stacks[0]).maps) * targets.known).abs().max() < 0.08
        known_shares.append(targets.known.mean())
    assert 0.6 < np.mean(known_shares) < 0.99  # the teacher saw only the middle two thirds


@pytest.mark.parametrize(("cells", "grid"), [(100, (4, 4)), (15, (3, 3)), (1, (1, 1)), (0.9, None)])
def test_the_cache_keeps_to_its_budget(cells, grid):
    student = replace(IMAGENET, size=32)
    budget = 1000 * 2 * 12 * (1 + cells)
    live = LiveTargets(load_teacher(VIT, student, None), student)
    targets = within_budget(live, Setup(1000, 16, 10, (1,)), budget / GIB)
    if grid is None:
        assert targets is live
    else:
        assert targets.maps.shape[2:] == grid
        assert targets.maps.nbytes + targets.pooled.nbytes <= budget


def test_the_teacher_sees_each_image_once_and_a_ramp_resumes_exactly(folder, tmp_path, monkeypatch):
    seen = []
    fill = CachedTargets._fill
    monkeypatch.setattr(CachedTargets, "_fill", lambda self: (fill(self), seen.append(self._filled_at_size)))
    settings = {"backbone": "small", "method.teacher": VIT, "steps": 12, "ramp": {"first": 0.5, "stages": 1}}
    straight = run("distil", folder, tmp_path / "straight", **settings)
    assert seen == [16, 32]
    interrupted_after(monkeypatch, 10, lambda: run("distil", folder, tmp_path / "broken", **settings))
    assert_identical(final_state(straight), final_state(run("distil", folder, tmp_path / "broken", **settings)))
    assert not [name for name in final_state(straight) if "targets" in name]
    assert metrics(straight)[0]["global_loss"] < 0.5  # a head that predicts nothing scores 1


def test_the_teacher_gets_its_own_normalisation_even_of_grey_images():
    student = replace(IMAGENET, size=32, format=PixelFormat(1, 8), statistics=Statistics((0.8,), (0.1,)))
    pixels = torch.rand(2, 1, 32, 32)
    targets = LiveTargets(load_teacher(VIT, student, None), student)((pixels - 0.8) / 0.1)
    mean = torch.tensor(IMAGENET.statistics.mean)[:, None, None]
    std = torch.tensor(IMAGENET.statistics.std)[:, None, None]
    assert_close(F.normalize(targets.pooled), F.normalize(api.load_backbone(VIT)((pixels - mean) / std)))


def test_the_heads_start_as_scikit_learns_ridge_regression():
    from sklearn.linear_model import Ridge

    features = torch.randn(60, 5, dtype=torch.float64)
    targets = torch.randn(60, 3, dtype=torch.float64) + 2
    head = RidgeHead(5, 3).double().requires_grad_(False)
    head.fit(head.moments(features[:20], targets[:20]) + head.moments(features[20:], targets[20:]))
    inputs = F.layer_norm(features, (5,)).numpy()
    assert_close(head(features).numpy(), Ridge(60 * RIDGE_PENALTY).fit(inputs, targets.numpy()).predict(inputs))


def test_the_relation_loss_is_a_divergence_between_similarities():
    from scipy.spatial.distance import cdist
    from scipy.stats import entropy

    def chances(rows):
        return np.exp(-cdist(rows, rows, "cosine") / 0.2) * (1 - np.eye(len(rows)))

    student = torch.randn(7, 4, dtype=torch.float64)
    teacher = torch.randn(7, 9, dtype=torch.float64)
    expected = entropy(chances(teacher), chances(student), axis=1).mean()
    assert relation_loss(student, teacher, 0.2).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method.teacher": None}, "needs a teacher"),
        ({"method.teacher": "/no/such/run"}, "does not exist"),
    ],
)
def test_a_missing_teacher_is_named(folder, tmp_path, settings, message):
    with pytest.raises(api.UserError, match=message):
        run("distil", folder, tmp_path / "run", backbone="small", **settings)
