"""Where a recipe must agree with its authors' code."""

import pytest
import torch
from torch.testing import assert_close

from support import QUICK, final_state, interrupted_after, stepper_and_batch, train
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.loop import Training
from viewmill.engine.step import section


def built(recipe, folder, tmp_path, **settings):
    return Training(*load_config(recipe, {"data": folder, "out": tmp_path} | QUICK | settings)).method


@pytest.mark.parametrize(
    ("recipe", "start"),
    [("simclr-imagenet", 0), ("byol-cifar", 0), ("barlow-twins-cifar", 0), ("vicreg-cifar", 0), ("moco-v2-cifar", 1)],
)
def test_residual_blocks_start_as_their_authors_do(folder, tmp_path, recipe, start):
    block = built(recipe, folder, tmp_path, backbone="resnet18").backbone.net.layer2[1]
    assert (block.bn2.weight == start).all() and (block.bn1.weight == 1).all()


def test_barlow_twins_vectors_learn_at_the_authors_real_rate():
    optimiser = load_config("barlow-twins-imagenet")[0].optimiser
    assert optimiser.lr * optimiser.vector_share == pytest.approx(0.0048 / 16)


def test_dinos_student_alone_drops_paths_and_a_small_batch_slows_its_teacher(folder, tmp_path):
    small = {"method.prototypes": 8, "backbone_options.depth": 2}
    method = built("dino-imagenet", folder, tmp_path, **small)
    assert method.backbone.net.blocks[1].drop_path1.drop_prob == pytest.approx(0.1)
    assert method.teacher[0].net.blocks[1].drop_path1.drop_prob == 0
    assert method.head.mlp[0].weight.std().item() == pytest.approx(0.02, rel=0.02) and not method.head.mlp[0].bias.any()
    for batch_size, momentum in ((64, 0.9995), (256, 0.9995), (1024, 0.996), (4096, 0.996)):
        method.setup = type(method.setup)(10**6, batch_size, 100)
        method.before_step(0)
        assert method.momentum.item() == pytest.approx(momentum, abs=1e-9)
    assert (
        built("dino-imagenet", folder, tmp_path, backbone="resnet18", **{"method.prototypes": 8}).backbone.width == 512
    )


def test_dino_hands_over_its_teacher_from_a_checkpoint_and_at_the_end(folder, tmp_path, monkeypatch):
    interrupted_after(monkeypatch, 2, lambda: train("dino", folder, tmp_path, steps=4))
    for finished in (False, True):
        state = final_state(train("dino", folder, tmp_path, steps=4) if finished else tmp_path)
        exported = api.load_backbone(tmp_path).net.state_dict()
        assert_close(exported, section(state, "method/teacher.0.net."))
        assert not torch.equal(exported["0.0.weight"], state["method/backbone.net.0.0.weight"])


def test_dino_tiny_trains_its_prototypes_after_an_epoch():
    stepper, batch = stepper_and_batch("dino")
    start = stepper.method.head.prototypes.detach().clone()
    for step, moved in ((7, False), (8, True)):
        stepper(batch, step)
        assert torch.equal(stepper.method.head.prototypes, start) != moved
