import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from viewmill.pipelines.images import colours
from viewmill.pipelines.images.boxes import batch_boxes, centre_rule
from viewmill.pipelines.images.plan import plan_step, plan_unaugmented
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order, Sweep

VIEW = View(size=32, count=2, jitter={"p": 0.8}, grey=0.2, blur={"p": 0.5}, solarise=0.1)


def boxes_of(plan, height, width):
    return batch_boxes(plan.rules, np.tile([height, width], (len(plan.ids), 1)))


def test_batches_mix_sorted_classes_and_change_each_epoch():
    order = Order(20_000, 256, seed=0)
    assert all(len(set(order.ids(step) // 1000)) >= 19 for step in range(order.steps_per_epoch))
    first = set(order.ids(0))
    assert max(len(first & set(order.ids(order.steps_per_epoch + step))) for step in range(order.steps_per_epoch)) < 20


def test_three_ranks_share_an_epoch_and_the_dropped_tail_varies():
    orders = [Order(1003, 30, seed=1, rank=rank, ranks=3) for rank in range(3)]
    assert [order.steps_per_epoch for order in orders] == [33] * 3
    tails = []
    for epoch in range(2):
        seen = np.concatenate([order.ids(33 * epoch + step) for step in range(33) for order in orders])
        assert len(set(seen)) == len(seen) == 990
        tails.append(set(range(1003)) - set(seen))
    assert tails[0] != tails[1]


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_hold_slices_of_one_plan(ranks):
    whole = plan_step(Order(100, 16, 3), [VIEW], 9)
    parts = [plan_step(Order(100, 16, 3, rank, ranks), [VIEW], 9) for rank in range(ranks)]
    assert np.array_equal(whole.ids, np.concatenate([part.ids for part in parts]))
    assert np.array_equal(whole.rules, np.concatenate([part.rules for part in parts]))
    assert np.array_equal(whole.colours, np.concatenate([part.colours for part in parts], 1))
    assert not np.array_equal(parts[0].colours, parts[1].colours)


def test_a_sweep_holds_every_sample():
    sweep = Sweep(Order(103, 16, 0), step=5)
    assert set(np.concatenate([sweep.ids(step) for step in range(sweep.steps_per_epoch)])) == set(range(103))


def test_every_view_draws_its_own_box_factors_order_and_sigma():
    plan = plan_step(Order(256, 256, 0), [View(size=32, count=2, jitter={"p": 1}, blur={"p": 1})], 0)
    rows = plan.colours.reshape(512, -1)
    assert len(np.unique(boxes_of(plan, 300, 400).reshape(-1, 4), axis=0)) > 500
    assert len(np.unique(rows[:, colours.OPERATIONS : colours.AMOUNTS], axis=0)) == 24
    assert len(np.unique(rows[:, colours.AMOUNTS])) > 500
    assert len(np.unique(rows[:, colours.SIGMA])) > 500


def test_steps_happen_as_often_as_asked_and_independently():
    rows = plan_step(Order(8000, 8000, 0), [VIEW], 0).colours
    taken = rows[..., [colours.FLIP, colours.OPERATIONS, colours.OPERATIONS + 4, colours.SIGMA, colours.SOLARISE]] > 0
    assert taken.mean((0, 1)) == pytest.approx([0.5, 0.8, 0.2, 0.5, 0.1], abs=0.015)
    assert np.abs(np.corrcoef(np.concatenate(taken, 1).T) - np.eye(10)).max() < 0.05


@pytest.mark.parametrize("shape", [(375, 500), (40, 600), (1, 1), (8, 8)])
def test_boxes_are_distributed_as_torchvisions(shape):
    ours = boxes_of(plan_step(Order(1500, 1500, 0), [View(size=32)], 0), *shape)[:, 0]
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(1, *shape), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    )
    assert (ours[:, :2] >= 0).all() and (ours[:, 2:] >= 1).all() and (ours[:, :2] + ours[:, 2:] <= shape[::-1]).all()
    for own, other in zip(ours.T, theirs[:, [1, 0, 3, 2]].T, strict=True):
        assert ks_2samp(own, other, method="asymp").statistic < 0.07


def test_the_evaluation_view_is_the_centre_square():
    plan = plan_unaugmented(0, np.arange(1), [centre_rule(0.875, (32, 32), resizes_first=False)])
    assert boxes_of(plan, 256, 400).tolist() == [[[88, 16, 224, 224]]]


def test_turns_and_vertical_flips_happen_as_asked_and_change_no_other_draw():
    order = Order(8000, 8000, 0)
    plain = plan_step(order, [VIEW], 0)
    turned = plan_step(order, [VIEW.model_copy(update={"vertical_flip": 0.3, "turn": 0.8})], 0)
    own_columns = [colours.VERTICAL_FLIP, colours.TURNS]
    flips, turns = turned.colours[..., own_columns].reshape(-1, 2).T
    shares = np.histogram2d(flips, turns, (2, 4))[0] / len(flips)
    assert shares == pytest.approx(np.outer([0.7, 0.3], [0.4, 0.2, 0.2, 0.2]), abs=0.01)
    turned.colours[..., own_columns] = 0
    assert np.array_equal(turned.colours, plain.colours) and np.array_equal(turned.rules, plain.rules)
