"""What every method must do, and then what is particular to each."""

import copy
import csv
import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.testing import assert_close

from held_support import HELD_METHODS, train_held
from support import (
    METHODS,
    QUICK,
    ROOT,
    TINY_VIT,
    assert_identical,
    expecting_updates,
    final_state,
    interrupted_after,
    metrics,
    narrow_vit,
    run_command,
    step_without_waiting,
    stepper_and_batch,
    takes_tokens,
    train,
)
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.recipes import recipe_names
from viewmill.engine.training_backbone import TrainingBackbone
from viewmill.methods import Setup
from viewmill.methods.barlow_twins import barlow_twins_loss
from viewmill.methods.novel_categories import neighbour_pairs
from viewmill.methods.parts.shuffled_norm import Shuffle
from viewmill.methods.parts.teacher import FrozenTeacher
from viewmill.methods.rotation import quarter_turns
from viewmill.methods.vicreg import vicreg_loss
from viewmill.models import networks
from viewmill.models.encoders.images import IMAGENET, ImageEncoder, load_image_encoder
from viewmill.pipelines.batch import Batch
from viewmill.pipelines.images.views import by_resolution

every_method = pytest.mark.parametrize("method", METHODS)


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if not name.endswith("-base")])
def test_every_recipe_builds_its_method(recipe):
    config, method_class = load_config(recipe)
    has_teacher = bool(getattr(config.method, "teacher", None))
    if has_teacher:
        config, _ = load_config(recipe, {"method.teacher": TINY_VIT, "method.teacher_size": 32})
    network = narrow_vit() if takes_tokens(config.method.name) else "small"
    encoder = ImageEncoder.untrained(network, IMAGENET).with_front(config.front).check_sizes([32])
    backbone = encoder.backbone
    setup = Setup(
        20_000,
        config.batch_size,
        100,
        tuple(each.count for each in by_resolution(config.views.values())),
        None,
        torch.arange(20_000) % 10,
        encoder,
    )
    with torch.device("cpu" if config.front or has_teacher else "meta"):
        assert method_class(config.method, backbone, setup).backbone is backbone


@every_method
def test_resume_is_exact_and_the_export_loads_strictly(folder, tmp_path, monkeypatch, capsys, method):
    with expecting_updates():
        straight = train(method, folder, tmp_path / "straight", steps=14)
    interrupted_after(monkeypatch, 7, lambda: train(method, folder, tmp_path / "broken", steps=14))
    broken = train(method, folder, tmp_path / "broken", steps=14)
    assert "Resuming from step 7." in capsys.readouterr().err
    assert_identical(final_state(straight), final_state(broken))
    assert [(row["step"], row["loss"]) for row in metrics(broken)] == [
        (row["step"], row["loss"]) for row in metrics(straight)
    ]
    assert metrics(straight)[-1]["skipped"] == 0

    library = "timm" if load_image_encoder(broken).architecture.name.startswith("timm") else "torchvision"
    run_command(capsys, "export", broken, "--to", library, "--out", tmp_path / "export")
    images = torch.randn(2, 3, 32, 32)
    assert_close(
        networks.load(tmp_path / "export/model.safetensors")(images),
        api.load_backbone(straight)(images),
        atol=1e-4,
        rtol=1e-4,
    )


@every_method
def test_a_step_never_reads_the_device(monkeypatch, method):
    """The meta device has no values to read. It has no fused optimisers either, which the next test covers."""
    stepper, batch = stepper_and_batch(method, torch.device("meta"))
    monkeypatch.setattr(stepper.optimiser, "step", lambda: None)
    stepper.method.relabelling_steps = set
    for step in (1, 2, 3):
        assert stepper(batch, step).loss.is_meta
    assert all(each.grad is not None for each in stepper.method.backbone.parameters() if each.requires_grad)


@pytest.mark.cuda
@every_method
def test_a_step_on_the_gpu_never_waits_for_it(method):
    stepper, batch = stepper_and_batch(method, torch.device("cuda"))
    assert step_without_waiting(stepper, batch, batch).loss.isfinite()


@pytest.mark.parametrize(
    ("method", "optimiser"),
    [*((name, "adamw") for name in METHODS), ("byol", "lars"), ("moco-v2", "sgd"), ("vicreg", "muon")],
)
def test_a_non_finite_step_reaches_nothing(method, optimiser):
    stepper, batch = stepper_and_batch(method, **{"optimiser.name": optimiser})
    poisoned = Batch(
        batch.ids, tuple(stack.index_fill(0, torch.arange(0, len(stack), 16), torch.nan) for stack in batch.stacks)
    )
    stepper(batch, 0)
    stepper(batch, 1)
    before = {
        name: value.clone() for name, value in stepper.method.backbone.state_dict().items() if value.is_floating_point()
    }
    stepper(poisoned, 2)
    assert_identical(before, {name: stepper.method.backbone.state_dict()[name] for name in before})
    assert [name for name, value in stepper.state()[0].items() if not value.isfinite().all()] == []
    assert stepper(batch, 3).loss.isfinite() and stepper.skipped == 1


@every_method
def test_gradient_caching_equals_the_whole_batch_without_batch_norm(method):
    states = []
    for chunks in (1, 4):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.GroupNorm(2, 16), nn.Tanh())
        stepper, batch = stepper_and_batch(
            method,
            network=None if takes_tokens(method) else network,
            images=32,
            chunks=chunks,
            precision="fp64",
            **{"optimiser.name": "sgd"},
        )
        for step in range(3):
            stepper(batch, step)
        states.append(stepper.state()[0])
    assert_close(*states, atol=1e-9, rtol=1e-7)


def test_gradient_caching_with_batch_norm_and_dropout():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(0.5))
    backbone, images = ImageEncoder.untrained(network, IMAGENET).backbone, torch.randn(32, 3, 16, 16)
    sizes = []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    backbone.width = 4
    torch.manual_seed(1)
    cached = torch.autograd.grad(TrainingBackbone(backbone, chunks=4)(images).square().sum(), network.parameters())
    assert sizes == [8] * 8 and network[1].num_batches_tracked == 1
    assert_close(network[1].running_mean, 0.1 * network[0](images).mean((0, 2, 3)))

    torch.manual_seed(1)
    kept = torch.cat([backbone.pooled(chunk) for chunk in images.chunk(4)])
    assert_close(cached, torch.autograd.grad(kept.square().sum(), network.parameters()))


def test_with_caching_the_queue_and_teacher_move_once_and_negatives_are_printed(folder, tmp_path, capsys):
    stepper, batch = stepper_and_batch("moco-v2", chunks=4)
    method = stepper.method
    before = method.key_encoder[1][0].weight.clone()
    stepper(batch, 0)
    assert method.queue.pushed == 16
    assert_close(method.key_encoder[1][0].weight, before.lerp(method.head[0].weight, 1 - method.config.momentum))
    train("simclr", folder, tmp_path, steps=1, batch_size=32, chunks=4)
    assert "62 negatives" in capsys.readouterr().err


def test_a_queue_near_the_size_of_the_data_is_cut(folder, tmp_path, capsys):
    assert len(final_state(train("moco-v2", folder, tmp_path, steps=1))["method/queue.slots"]) == 16
    assert "a quarter of the data set" in capsys.readouterr().err


def test_mocos_keys_are_normalised_with_other_batch_mates_than_its_queries():

    stepper, batch = stepper_and_batch("moco-v2")
    encoder, images = stepper.method.key_encoder, batch.views[0]
    changed = torch.cat([10 * images[:1], images[1:]])

    def affected(encode):
        return ((encode(images) - encode(changed)).abs().amax(1) > 1e-5).nonzero().flatten().tolist()

    shuffle = Shuffle(len(batch))
    shuffle.draw(batch)
    keys = affected(lambda views: shuffle(encoder, views))
    assert affected(encoder) == [0, 1, 2, 3] and len(keys) == 4 and keys[0] == 0 and keys != [0, 1, 2, 3]
    assert torch.equal(shuffle(nn.Identity(), images), images)


def test_the_memory_bank_is_indexed_by_id_and_scored_before_it_moves():
    stepper, batch = stepper_and_batch("memory-bank", **{"method.negatives": None, "method.momentum": 0.5})
    method, ids = stepper.method, torch.arange(100, 116)
    before = method.bank.clone()
    output = method(Batch(ids, batch.stacks))
    assert_close(output.loss, F.cross_entropy(output.embeddings @ before.T / method.config.temperature, ids))
    assert_close(method.bank, before.index_copy(0, ids, F.normalize(before[ids] + output.embeddings)))


def test_swavs_prototypes_wait_and_its_queue_starts_when_told():
    stepper, batch = stepper_and_batch("swav", **{"method.frozen_epochs": 0.25, "method.queue_from_epoch": 0.25})
    method = stepper.method
    start = method.prototypes.detach().clone()
    for step, moved in enumerate([False, False, True]):
        stepper(batch, step)
        assert torch.allclose(method.prototypes, start, atol=1e-6) != moved
        assert method.queues[0].pushed == 16 * moved


def test_deepcluster_starts_a_new_classifier_and_balances_by_size(folder, tmp_path):
    run = train("deepcluster", folder, tmp_path, steps=5)
    state = final_state(run)
    labels = state["method/labels.table"][:, 0]
    assert state["optimiser/classifier.weight/step"] == 1 and state["optimiser/backbone.net.0.0.weight/step"] == 5
    shares = labels.bincount(state["method/balance"][labels])
    assert_close(shares[shares > 0], torch.full_like(shares[shares > 0], 64 / len(labels.unique())))
    assert metrics(run)[-1]["nmi_labels"] > 10 and metrics(run)[-1]["nmi_previous"] > 10
    rows = list(csv.DictReader((run / "clusters.csv").read_text().splitlines()))
    assert rows[0]["name"] == "class0/0.jpg" and [int(row["cluster"]) for row in rows] == labels.tolist()


def test_selas_labels_are_balanced(folder, tmp_path):
    table = final_state(train("sela", folder, tmp_path, steps=4, **{"method.sharpness": 200, "method.tolerance": 0.1}))[
        "method/labels.table"
    ]
    assert all((head.bincount() - 16).abs().max() <= 4 for head in table.T)


@pytest.mark.parametrize(
    "switch", [{"maps": "uniform"}, {"maps": "grid"}, {"coupled": False}, {"global_weight": 1}], ids=str
)
def test_lewels_switches(switch):
    stepper, batch = stepper_and_batch("lewel-b", **{f"method.{key}": value for key, value in switch.items()})
    stepper(batch, 0)
    head, feature_map = stepper.method.head, torch.randn(2, 256, 4, 4)
    _, _, maps = head.project(feature_map)
    assert_close(maps.sum(1), torch.ones(2, head.config.width))
    assert (maps.std(1).max() == 0) == (switch == {"maps": "uniform"})
    assert (maps == 0).any() == (switch == {"maps": "grid"})
    assert head.aligned[0].weight.grad.any() == (switch != {"global_weight": 1})
    assert (head.scorer is None) == ("coupled" not in switch)


@pytest.mark.parametrize("method", ["lewel-m", "lewel-b", "colourisation", "inpainting", "mae"])
def test_pictures_of_the_output(folder, tmp_path, method):
    assert Image.open(train(method, folder, tmp_path, steps=2) / "pictures.png").width >= 300


def test_rotations_are_counter_clockwise_and_labelled():
    images = torch.randn(3, 3, 8, 8)
    turned, turns = quarter_turns(images)
    assert turns.tolist() == [0] * 3 + [1] * 3 + [2] * 3 + [3] * 3
    assert torch.equal(turned[4, :, -1, 0], images[1, :, 0, 0])  # the top left corner goes to the bottom left


def test_colourisation_sees_only_lightness_and_targets_the_right_bins():
    from kornia.color import lab_to_rgb

    method = stepper_and_batch("colourisation")[0].method
    front, lab = (
        method.backbone.front,
        torch.tensor([[60.0, 0, 0], [60, 30, -20]])[..., None, None].expand(2, 3, 32, 32),
    )
    views = (lab_to_rgb(lab) - front.mean) / front.std
    assert_close(front(views), torch.full_like(views, 0.4), atol=1e-3, rtol=0)
    nearest, weights = method.targets(views)
    assert method.bins[nearest[1, 0, 0, 0]].tolist() == [30, -20] and not weights[0].any()
    assert weights[1, 0, 0, 0] / weights[1, 0, 0, 1] == pytest.approx(math.exp(2), rel=0.01)


@pytest.mark.parametrize("mask", ["centre", "random"])
def test_inpainting_cannot_see_what_it_hides(mask):
    stepper, batch = stepper_and_batch("inpainting", **{"method.mask": mask, "method.rim": 1})
    hidden, _, patch = stepper.method.masks(batch)
    views = batch.stacks[0]
    assert 0.19 <= hidden.float().mean() <= 0.3
    assert torch.equal(
        stepper.method.paint(views, hidden, patch), stepper.method.paint(views + 5 * hidden, hidden, patch)
    )


def test_novel_categories_never_sees_withheld_labels(folder, tmp_path):

    data = shutil.copytree(folder, tmp_path / "data")
    (data / "unlabelled").mkdir()
    for name in ("class2", "class3"):
        (data / name).rename(data / "unlabelled" / name)
    runs = [
        train("novel-categories", each, tmp_path / name, steps=4)
        for name, each in (("withheld", folder), ("unknown", data))
    ]
    assert_identical(
        *({name: value for name, value in final_state(run).items() if name.startswith("method/")} for run in runs)
    )
    assert len((runs[1] / "clusters.csv").read_text().splitlines()) == 1 + 32
    assert (
        "cluster_acc" in (runs[0] / "run.json").read_text() and "cluster_acc" not in (runs[1] / "run.json").read_text()
    )


def test_neighbour_pairs_follow_symmetric_sne_among_the_unlabelled():
    features, members = torch.randn(12, 3), torch.arange(12) % 3 > 0
    vectors = F.normalize(features[members])
    chances = (-torch.cdist(vectors, vectors).square() / 0.5).exp().fill_diagonal_(0)
    chances /= chances.sum(1, keepdim=True)
    assert torch.equal(
        neighbour_pairs(features, members, 0.5, 2)[members][:, members],
        ((chances + chances.T) / 2 > 2 / 7).fill_diagonal_(True),
    )


def test_barlow_twins_and_vicreg_match_lightly():
    from lightly.loss import BarlowTwinsLoss, VICRegLoss

    views = [(0.8 * torch.randn(24, 10, dtype=torch.float64)).requires_grad_() for _ in range(2)]
    for ours, theirs in (
        (barlow_twins_loss(*views, 0.005), BarlowTwinsLoss()(*views)),
        (vicreg_loss(*views, 25, 25, 1), VICRegLoss()(*views)),
    ):
        assert_close((ours, torch.autograd.grad(ours, views)), (theirs, torch.autograd.grad(theirs, views)))


def unique_eigenvectors(matrices, eigh=torch.linalg.eigh):
    """Their signs, and the basis for a repeated eigenvalue, would depend on the version of LAPACK."""
    uneven = torch.arange(1, matrices.shape[-1] + 1).double().sqrt()
    vectors = eigh(matrices.double() + 1e-3 * uneven.diag()).eigenvectors
    signs = (uneven @ vectors).sign()
    return SimpleNamespace(eigenvectors=(vectors * signs[:, None]).to(matrices.dtype))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU draws other random numbers")
@pytest.mark.parametrize("method", [*METHODS, *HELD_METHODS])
def test_the_seeded_losses_are_unchanged(folder, held, tmp_path, monkeypatch, method):
    """A change to a method or its recipe must change the pinned losses on purpose."""
    if method.startswith("gcc"):
        monkeypatch.setattr(torch.linalg, "eigh", unique_eigenvectors)
    settings = {"steps": 5, "precision": "fp64", "monitor.every": 1}
    if method in METHODS:
        run = train(method, folder, tmp_path, **settings)
    else:
        run = train_held(method, held, tmp_path, **settings)
    pinned = json.loads((ROOT / "tests/reference/seeded_losses.json").read_text())[method]
    assert [row["loss"] for row in metrics(run)] == pytest.approx(pinned, rel=1e-4, abs=1e-9)


def test_a_frozen_teacher_stays_as_it_is_and_out_of_checkpoints(folder, tmp_path, monkeypatch):
    teachers = []

    class Distil(api.Method):
        def __init__(self, config, backbone, setup):
            super().__init__(config, backbone, setup)
            self.teacher = FrozenTeacher(ImageEncoder.untrained("small", IMAGENET).check_sizes([32]).backbone)
            teachers.append((self.teacher, copy.deepcopy(self.teacher.backbone.state_dict())))

        def forward(self, batch):
            student = self.backbone.features(batch.stacks[0])
            return api.Output(F.mse_loss(student.tokens, self.teacher(batch.stacks[0]).tokens))

    def distil(out):
        return api.train("simclr-tiny", folder, tmp_path / out, method=Distil, steps=4, chunks=2, **QUICK)

    interrupted_after(monkeypatch, 2, lambda: distil("broken"))
    states = [final_state(distil(out)) for out in ("broken", "straight")]
    assert_identical(*states)
    assert not [name for name in states[0] if "teacher" in name]
    for teacher, start in teachers:
        assert_identical(teacher.backbone.cpu().state_dict(), start)
