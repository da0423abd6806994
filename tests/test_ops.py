"""The fused operations against slow, obvious formulas."""

import copy
import json
import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from viewmill.methods import ops
from viewmill.methods.ops import tiled


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled, "TILE_ROWS", 16)
    monkeypatch.setattr(tiled, "TILE_VALUES", 512)


def assert_same_with_gradients(ours, plain, inputs, **tolerance):
    assert_close(ours, plain, **tolerance)
    upstream = torch.randn_like(ours)
    assert_close(torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(plain, inputs, upstream), **tolerance)


def log_domain_sinkhorn(scores, epsilon, iterations):
    plan = scores.double() / epsilon
    for _ in range(iterations):
        plan = plan.log_softmax(0).log_softmax(1)
    return plan.exp()


@pytest.mark.parametrize(
    ("count", "keys", "width", "own"), [(1, 1, 1, None), (37, 101, 24, None), (37, 101, 130, 33), (20, 20, 300, 0)]
)
@pytest.mark.parametrize("scale", [1, 30])
def test_log_partition(device, small_tiles, count, keys, width, own, scale):
    inputs = [
        (scale * torch.randn(rows, width, dtype=torch.float64, device=device)).requires_grad_()
        for rows in (count, keys)
    ]
    logits = inputs[0] @ inputs[1].T
    if own is not None:
        logits.diagonal(own).fill_(-torch.inf)
    assert_same_with_gradients(ops.log_partition(*inputs, own), logits.logsumexp(1), inputs)


def test_batch_infonce(device):
    inputs = queries, keys, hard = [torch.randn(9, 20, device=device, requires_grad=True) for _ in range(3)]
    plain = F.cross_entropy(
        F.normalize(queries) @ F.normalize(torch.cat([keys, hard])).T / 0.05, torch.arange(9, device=device)
    )
    assert_same_with_gradients(ops.batch_infonce(queries, keys, 0.05, hard), plain, inputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("count", "negatives", "width"), [(1, 1, 2), (37, 1000, 24), (70, 33, 130), (5, 9, 300)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_queue_infonce(device, count, negatives, width, dtype, tolerance):
    queries, keys = (3 * torch.randn(count, width, dtype=dtype, device=device) for _ in range(2))
    queue = F.normalize(torch.randn(negatives, width, dtype=dtype, device=device))
    anchors = F.normalize(queries.requires_grad_().double())
    logits = torch.cat([(anchors * F.normalize(keys.double())).sum(1, keepdim=True), anchors @ queue.double().T], 1)
    plain = -(logits / 0.07).log_softmax(1)[:, 0].mean().to(dtype)
    ours = ops.queue_infonce(queries, keys, queue, 0.07)
    assert_same_with_gradients(ours, plain, [queries], atol=tolerance, rtol=tolerance)


def test_losses_ignore_autocast(device):
    first, second = torch.randn(2, 16, 32, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        loss = ops.nt_xent(first, second, 0.01)
    assert_close(loss, ops.nt_xent(first.double(), second.double(), 0.01).float(), rtol=1e-4, atol=0)


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __init__(self, given):
        super().__init__()
        self.given = given.untyped_storage().data_ptr()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != self.given:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def test_neither_the_logits_nor_a_copy_of_the_queue_are_made():
    queue, queries = ops.Queue(65_536, 64), torch.randn(128, 64, requires_grad=True)
    queue.push(queue.slots.clone())
    with LargestTensor(queue.slots) as watched:
        ops.queue_infonce(queries, queries, queue.keys, 0.1).backward()
        queue.push(queries)
    assert 0 < watched.largest < queue.slots.nbytes / 5


@pytest.mark.parametrize("length", [1, 7, 16])
def test_the_queue_holds_the_latest_keys_and_only_those(length):
    queue, expected = ops.Queue(length, 1), deque(maxlen=length)
    for batch in torch.arange(60.0).split([3, 1, 5, 20, 4, 7, 2, 18]):
        queue.push(batch[:, None])
        expected.extend(batch.tolist())
        assert sorted(queue.keys.flatten().tolist()) == list(expected)


def test_an_empty_queue_gives_no_loss_and_no_gradient(device):
    queries = torch.randn(4, 8, device=device, requires_grad=True)
    loss = ops.queue_infonce(queries, queries, ops.Queue(16, 8).to(device).keys, 0.1)
    assert loss == 0 and not torch.autograd.grad(loss, queries)[0].any()


@pytest.mark.parametrize("hazard", ["none", "signs", "dead prototype", "outlier", "both"])
@pytest.mark.parametrize("iterations", [1, 3, 10])
def test_sinkhorn_matches_float64_at_a_sharp_epsilon_under_autocast(device, small_tiles, hazard, iterations):
    scores = torch.rand(50, 21, device=device) * 0.5 + 0.5
    scores = (scores - 0.75).sign() if hazard == "signs" else scores
    if hazard in ("dead prototype", "both"):
        scores[:, 3] = -1
    if hazard in ("outlier", "both"):
        scores[7] = -1
    with torch.autocast(device.type, torch.bfloat16):
        codes = ops.sinkhorn(scores.bfloat16(), 0.01, iterations, rows=30)
    assert_close(codes, log_domain_sinkhorn(scores.bfloat16(), 0.01, iterations)[:30].float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scale", [1, 2, 4, 6, 50])
@pytest.mark.parametrize("offset", ["none", "row", "column"])
def test_sinkhorn_is_right_whether_or_not_it_needs_its_shifts(device, scale, offset):
    scores = torch.rand(40, 12, device=device) * 2 - 1
    scores[3] -= scale * (offset == "row")
    scores[:, 3] += scale * (offset == "column")
    for signed in (scores, -scores):
        assert_close(ops.sinkhorn(signed), log_domain_sinkhorn(signed, 0.05, 3).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("views", "given", "prototypes"), [(2, 2, 5), (5, 2, 1100), (3, 1, 40)])
def test_swapped_loss(device, small_tiles, views, given, prototypes):
    scores = torch.randn(views, 3, prototypes, dtype=torch.float64, device=device, requires_grad=True)
    codes = torch.randn_like(scores[:given]).softmax(2)
    terms = [
        F.cross_entropy(scores[view] / 0.1, codes[other])
        for other in range(given)
        for view in range(views)
        if view != other
    ]
    assert_same_with_gradients(ops.swapped_loss(scores, codes, 0.1), torch.stack(terms).mean(), [scores])


def test_balanced_labels_in_float32_survive_confident_and_lopsided_logits():
    logits = 3 * torch.randn(600, 6) + torch.tensor([20.0, 0, 0, 0, -10, -20])
    found = ops.balanced_labels(logits, most=5000)
    assert found.converged and (found.labels.bincount() - 100).abs().max() <= 3
    assert (
        found.labels == log_domain_sinkhorn(logits.log_softmax(1), 1 / 25, found.iterations).argmax(1)
    ).float().mean() > 0.99
    assert not ops.balanced_labels(logits, most=3).converged


def test_momentum_update_moves_parameters_and_only_on_request_statistics():
    online, target = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    online.weight.data.fill_(3)
    online.running_mean.fill_(10)
    ops.momentum_update(target, online, 0.75)
    assert target.weight.tolist() == [1.5] * 3 and not target.running_mean.any()
    ops.momentum_update(target, online, 0.75, buffers=True)
    assert target.running_mean.tolist() == [2.5] * 3
    assert [ops.annealed_momentum(0.9, progress) for progress in (0, 0.5, 1)] == pytest.approx([0.9, 0.95, 1])


@pytest.mark.parametrize(
    "options",
    [{}, {"rate_in_momentum": True}, {"separate_norms": True}, {"separate_norms": True, "clip": True, "trust": 0.5}],
    ids=str,
)
def test_lars_follows_each_papers_formula(options):
    weights = [nn.Parameter(each.double()) for each in (torch.randn(4, 3), torch.zeros(2, 2), torch.randn(3))]
    expected, velocities = copy.deepcopy([each.data for each in weights]), [0, 0, 0]
    optimiser = ops.LARS(
        [{"params": weights[:2]}, {"params": weights[2:], "adapt": False, "weight_decay": 0}],
        1,
        weight_decay=0.1,
        **options,
    )
    for rate in (0.5, 0.2, 0.3):
        for at, weight in enumerate(expected):
            weights[at].grad = (gradient := torch.randn_like(weight)).clone()
            direction = gradient + 0.1 * weight * (at < 2)
            if at < 2 and weight.any():
                divisor = (
                    gradient.norm() + 0.1 * weight.norm() + 1e-8 if options.get("separate_norms") else direction.norm()
                )
                ratio = options.get("trust", 0.001) * weight.norm() / divisor
                direction *= min(ratio / rate, 1) if options.get("clip") else ratio
            inside = rate if options.get("rate_in_momentum") else 1
            velocities[at] = 0.9 * velocities[at] + inside * direction
            weight -= rate / inside * velocities[at]
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
        assert_close([each.data for each in weights], expected)


def test_kmeans_takes_the_same_steps_as_scikit_learn(small_tiles):
    points = torch.randn(700, 5, dtype=torch.float64)
    start = ops.kmeans(points, 70, 0, torch.Generator().manual_seed(1)).centres
    ours, theirs = (
        ops.kmeans(points, 70, 5, torch.Generator().manual_seed(1)),
        KMeans(70, init=start.numpy(), max_iter=5, tol=0).fit(points.numpy()),
    )
    assert ours.labels.tolist() == theirs.labels_.tolist() and ours.inertia.item() == pytest.approx(theirs.inertia_)


@pytest.mark.parametrize("spherical", [False, True])
def test_fifty_clusters_from_ten_distinct_points_stay_finite(spherical):
    found = ops.kmeans(ops.unit(torch.randn(10, 8)).repeat(30, 1), 50, spherical=spherical)
    assert found.centres.isfinite().all() and found.inertia < 1e-2 and len(found.labels.unique()) == 10


def test_empty_clusters_are_reseeded():
    points = torch.cat([torch.zeros(300, 4), 5 + torch.randn(100, 4)])  # most starts are the same point
    assert len(ops.kmeans(points, 12, 30).labels.unique()) >= 9


def test_kmeans_memory_is_bounded_at_a_million_rows():
    points = torch.randn(1_000_000, 4)
    with LargestTensor(points) as watched:
        ops.kmeans(points, 200, 1)
    assert watched.largest <= points.nbytes


def test_whitening_evens_out_the_leading_directions():
    white = ops.whiten(torch.randn(4000, 6) * torch.tensor([100, 10, 1, 0.5, 0.01, 0]) + 7, 4)
    assert_close(white.T @ white / 1000, torch.eye(4), atol=0.05, rtol=0)


def test_every_triton_kernel_compiles_within_each_cards_shared_memory():
    pytest.importorskip("triton")
    # The most for one block, by compute capability, from the table in CUDA's programming guide.
    kibibytes = {"80": 163, "86": 99, "89": 99, "90": 227}
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *kibibytes]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    needed = json.loads(done.stdout)
    for card, limit in kibibytes.items():
        assert 0 < max(needed[card].values()) <= 1024 * limit, (card, needed[card])


@pytest.mark.parametrize(("pairs", "temperature"), [(1, 0.5), (7, 0.1), (24, 0.025), (37, 0.024), (37, 2.0)])
def test_nt_xent_from_half_of_its_matrix_equals_the_plain_formula(monkeypatch, pairs, temperature):
    monkeypatch.setattr("viewmill.methods.ops.tiled.SQUARE_SIDE", 16)
    monkeypatch.setattr("viewmill.methods.ops.tiled.KEPT_SQUARES", 4)  # the others are made again
    views = torch.randn(2 * pairs, 3).requires_grad_()  # in three dimensions, cosines come near 1 and -1
    directions = F.normalize(views.double())
    logits = (directions @ directions.T / temperature).fill_diagonal_(-torch.inf)
    plain = F.cross_entropy(logits, torch.arange(2 * pairs).roll(pairs)).float()
    ours = ops.nt_xent(*views.chunk(2), temperature)
    ours.backward(retain_graph=True)  # which must leave the kept squares as they are
    assert_close(*((loss, torch.autograd.grad(3 * loss, views)) for loss in (ours, plain)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("unfused", [{"cpu"}, set()])
def test_a_momentum_on_the_device_moves_an_ema_as_a_number_does(monkeypatch, unfused):
    monkeypatch.setattr("viewmill.methods.ops.momentum.UNFUSED_DEVICES", unfused)
    target, online = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4)
    expected = 0.9 * target.weight.detach() + 0.1 * online.weight.detach()
    ops.momentum_update(target, online, torch.tensor(0.9, dtype=torch.float64))
    assert_close(target.weight.detach(), expected)
