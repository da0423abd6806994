"""Values and gradients from the methods' authors' code. reference/README.md gives each file's origin."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import CPU
from viewmill.methods import Setup, ops
from viewmill.methods.byol import byol_loss
from viewmill.methods.lewel_b import LewelB
from viewmill.methods.parts.alignment import align, alignment_maps
from viewmill.methods.swav import SwAV
from viewmill.models.backbone import Backbone
from viewmill.models.norms import GroupedBatchNorm


def load(name, device=CPU):
    """Inputs that have a reference gradient come ready to collect one."""
    with np.load(Path(__file__).with_name("reference") / f"{name}.npz") as file:
        return {
            key: file[key].item()
            if file[key].ndim == 0
            else torch.tensor(file[key], device=device, requires_grad=f"grad_{key}" in file)
            for key in file
        }


def agree(ours, theirs):
    torch.testing.assert_close(
        ours.detach().cpu(), torch.as_tensor(theirs, dtype=ours.dtype).cpu(), rtol=1e-9, atol=1e-11
    )


def check_loss(loss, case, *inputs):
    agree(loss, case["loss"])
    loss.backward()
    for name in inputs:
        agree(case[name].grad, case[f"grad_{name}"])


def backbone_of_width(width):
    backbone = Backbone(nn.Identity())
    backbone.width = width
    return backbone


def test_reference_ntxent(device):
    case = load("ntxent", device)
    check_loss(ops.nt_xent(case["z1"], case["z2"], case["temperature"]), case, "z1", "z2")


def test_reference_moco_infonce(device):
    case = load("moco_infonce", device)
    queue = ops.Queue(*case["queue"].shape)
    queue.slots = case["queue"].clone()
    queue.set_extra_state(torch.tensor(len(case["queue"]) + case["queue_ptr"]))
    agree(ops.log_partition(ops.unit(case["q"]) / case["temperature"], queue.keys), case["logits"][:, 1:].logsumexp(1))
    loss = ops.queue_infonce(case["q"], case["k"], queue.keys, case["temperature"])
    queue.push(ops.unit(case["k"]))  # before backward, which must not notice
    check_loss(loss, case, "q")
    agree(queue.slots, case["queue_after"])
    assert queue.pushed % len(queue.slots) == case["queue_ptr_after"]


def test_reference_moco_split_bn():
    case = load("moco_split_bn")
    plain = nn.BatchNorm2d(len(case["weight"]), case["eps"], case["momentum"]).double()
    plain.load_state_dict(
        {name: case[name] for name in ("weight", "bias", "running_mean", "running_var")}, strict=False
    )
    # The authors put sample i in group i mod G. Our groups are runs of neighbours.
    layer, by_group = (
        GroupedBatchNorm(plain, case["groups"], len(case["x"])),
        (torch.arange(len(case["x"])) % case["groups"]).argsort(stable=True),
    )
    output = layer(case["x"][by_group])
    agree(output, case["y"][by_group])
    output.backward(case["upstream"][by_group])
    agree(case["x"].grad, case["grad_x"])
    for name in ("weight", "bias"):
        agree(getattr(layer, name).grad, case[f"grad_{name}"])
    for name in ("running_mean", "running_var"):
        agree(getattr(layer, name), case[f"{name}_after"])


def test_reference_byol():
    case = load("byol")
    check_loss(byol_loss([case["p1"], case["p2"]], [case["t1"], case["t2"]]), case, "p1", "p2")


def test_reference_swav_sinkhorn(device):
    case = load("swav_sinkhorn", device)
    agree(ops.sinkhorn(case["scores"], case["epsilon"], case["iterations"]), case["codes"])


@pytest.mark.parametrize("name", ["swav_loss", "swav_loss_queue"])
def test_reference_swav_loss(device, name):
    case = load(name, device)
    (views, images, width), stored = case["z"].shape, case.get("queue", [])
    settings = {key: case[key] for key in ("temperature", "epsilon", "iterations")}
    config = SwAV.Config(
        **settings, width=width, global_views=case["n_global"], queue=len(stored[0]) if len(stored) else 0
    )
    method = SwAV(config, backbone_of_width(4), Setup(10_000, images, 10, (views,))).to(device, torch.float64)
    method.prototypes, method.queueing = nn.Parameter(case["prototypes"].detach()), len(stored) > 0
    for queue, keys in zip(method.queues, stored, strict=True):
        queue.push(keys.flip(0))  # the file has the newest first
    codes, make_codes = [], method.codes
    method.codes = lambda *given: (codes.append(make_codes(*given)), codes[-1])[1]

    check_loss(method.loss(case["z"]).loss, case, "z")
    agree(method.prototypes.grad, case["grad_prototypes"])
    agree(torch.stack(codes), case["codes"])
    for queue, after in zip(method.queues, case.get("queue_after", []), strict=True):
        agree(queue.keys[queue.keys[:, 0].argsort()], after[after[:, 0].argsort()])


def test_reference_sela_assign(device):
    case = load("sela_assign", device)
    found = ops.balanced_labels(case["logits"], case["lam"], case["tolerance"])
    assert torch.equal(found.labels, case["labels"]) and found.iterations == case["iterations"]
    agree((case["lam"] * (case["logits"] - found.offsets)).softmax(1) / len(found.labels), case["plan"])
    check_loss(F.cross_entropy(case["logits"], found.labels), case, "logits")


def test_reference_lewel_align():
    case = load("lewel_align")
    maps = alignment_maps(case["scores"].flatten(2).mT, case["scale"])
    aligned = align(case["features"].flatten(2).mT, maps, case["groups"])
    agree(maps.mT, case["maps"].flatten(2))
    agree(aligned, case["aligned"])
    aligned.backward(case["upstream"])
    for name in ("scores", "features"):
        agree(case[name].grad, case[f"grad_{name}"])


def test_reference_lewel_b_loss():
    case = load("lewel_b_loss")
    width, hidden = case["online_g_w2"].shape
    config = LewelB.Config(
        width=width, hidden=hidden, **{key: case[key] for key in ("groups", "scale", "global_weight")}
    )
    method = LewelB(config, backbone_of_width(case["features"].shape[2]), Setup(100, 6, 10)).double()
    networks = {"online_g": method.head.whole, "online_a": method.head.aligned, "pred_g": method.whole_predictor}
    networks |= {
        "target_g": method.target.head.whole,
        "target_a": method.target.head.aligned,
        "pred_a": method.aligned_predictor,
    }
    for name, network in networks.items():
        network[1].eps = case["bn_eps"]
        for parameter, part in zip(network.parameters(), ("w1", "gamma", "beta", "w2"), strict=True):
            parameter.data = case[f"{name}_{part}"].detach()

    projections = [method.online(view) for view in case["features"]]
    agree(torch.stack(projections)[:, :, 0], case["z_global"])
    agree(torch.stack(projections)[:, :, 1:], case["z_aligned"])
    check_loss(method.loss(projections, [method.target(view) for view in case["target_features"]]), case, "features")
    agree(method.head.whole[0].weight.grad, case["grad_online_g_w1"])
