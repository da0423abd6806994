"""The losses of DINO, DINOv2, LeJEPA and MAE, against lightly's and against slow, obvious versions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support import stepper_and_batch
from viewmill.methods import ops
from viewmill.methods.lejepa import invariance
from viewmill.methods.ops import prototypes as blocks
from viewmill.methods.ops import tiled
from viewmill.models.memory import AllocationTrace
from viewmill.models.positions import sine_cosine_positions
from viewmill.pipelines.images.masks import block_masks, shuffled_patches


def assert_same_loss(ours, theirs, inputs, **tolerances):
    gradients = [torch.autograd.grad(3 * loss, inputs, retain_graph=True) for loss in (ours, theirs)]
    assert_close((ours, gradients[0]), (theirs, gradients[1]), check_dtype=False, **tolerances)


def cosines(embeddings, prototypes):
    return embeddings @ F.normalize(prototypes).T


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "LOGITS_AT_ONCE", {"cpu": 700, "other": 700})
    monkeypatch.setattr(tiled, "TILE_VALUES", 64)


@pytest.mark.parametrize("seed", range(3))
def test_the_prototype_loss_equals_a_sum_over_pairs(small_blocks, device, seed):
    torch.manual_seed(seed)
    views, samples, count = (int(torch.randint(*bounds, ())) for bounds in ((2, 6), (3, 9), (20, 70)))
    like = {"dtype": torch.float64, "device": device}
    prototypes = torch.randn(count, 8, **like, requires_grad=True)
    theirs = torch.randn(count, 8, **like)
    classes, patches = (
        ops.unit(torch.randn(*shape, 8, **like)).requires_grad_() for shape in ((views, samples), (1, 23))
    )
    teacher_classes, teacher_patches = (ops.unit(torch.randn(*shape, 8, **like)) for shape in ((2, samples), (1, 23)))
    offsets, weights = 0.1 * torch.randn(count, **like), torch.rand(23, **like)

    def entropy(student, teacher):
        targets = ((cosines(teacher, theirs) - offsets) / 0.04).softmax(1)
        return F.cross_entropy(cosines(student, prototypes) / 0.1, targets, reduction="none")

    pairs = [entropy(classes[one], teacher_classes[other]) for one in range(views) for other in (0, 1) if one != other]
    expected = torch.stack([torch.stack(pairs).mean(), entropy(patches[0], teacher_patches[0]) @ weights])
    terms = [ops.Term(classes, teacher_classes, offsets), ops.Term(patches, teacher_patches, offsets, weights)]
    total, each = ops.prototype_loss(terms, prototypes, ops.unit_prototypes(theirs), 0.1, 0.04)
    assert_close(each, expected)
    assert_same_loss(total, expected.sum(), (classes, patches, prototypes))


def loss_over_many_prototypes(samples):
    prototypes = torch.randn(4096, 16, requires_grad=True)
    student, teacher = ops.unit(torch.randn(2, 1, samples, 16))
    teacher_prototypes = ops.unit_prototypes(prototypes)
    offsets = ops.sinkhorn_offsets(teacher[0], teacher_prototypes, 0.04)
    term = ops.Term(student.requires_grad_(), teacher, offsets)
    loss, _ = ops.prototype_loss([term], prototypes, teacher_prototypes, 0.1, 0.04)
    return loss, *torch.autograd.grad(loss, (student, prototypes))


def test_the_prototype_loss_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(blocks, "LOGITS_AT_ONCE", {"cpu": 2**18})
    with AllocationTrace("cpu") as allocations:
        loss_over_many_prototypes(4000)
    assert max(allocations.history) < 4000 * 4096 * 4 / 5


def test_the_prototype_loss_in_bfloat16_is_close():
    exact = loss_over_many_prototypes(50)
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = loss_over_many_prototypes(50)
    for one, other in zip(exact, narrow, strict=True):
        assert other.dtype == torch.float32 and 0 < (one - other).norm() < 0.1 * one.norm()


@pytest.mark.parametrize("temperature", [0.07, 0.005])
def test_sinkhorn_offsets_give_sinkhorns_codes_and_skip_padding(small_blocks, temperature):
    embeddings, prototypes = ops.unit(torch.randn(40, 8).double()), torch.randn(30, 8).double()
    scores = cosines(embeddings[:33], prototypes)
    offsets = ops.sinkhorn_offsets(embeddings, ops.unit_prototypes(prototypes), temperature, torch.arange(40) < 33)
    assert_close(((scores - offsets) / temperature).softmax(1), ops.sinkhorn(scores, temperature))


def logits_of(head, features):
    return cosines(head(features), head.prototypes)


CENTRED = {"method.prototypes": 20, "method.teacher_temperature": [0.04, 0.04], "method.targets": "centring"}


def test_dino_matches_lightly_as_its_centre_moves():
    from lightly.loss import DINOLoss

    stepper, batch = stepper_and_batch("dino", **CENTRED, **{"views.local": {"size": 16, "count": 3}})
    method, peer = stepper.method, DINOLoss(20, teacher_temp=0.04)
    for _ in range(3):
        student = logits_of(method.head, method.backbone(batch.stacks)).split(16)
        teacher = logits_of(method.teacher_head, method.teacher_backbone(batch.stacks[0])).split(16)
        inputs = method.head.prototypes, *method.backbone.parameters()
        assert_same_loss(method(batch).loss, peer(teacher, student), inputs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("images", [6, 5])
def test_dinov2_is_lightlys_three_losses_as_its_centres_move(images):
    from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss

    settings = {"views.local": {"size": 16, "count": 3}, "precision": "fp64", "method.koleo_weight": 0.1}
    stepper, batch = stepper_and_batch("dinov2", images=images, **CENTRED, **settings)
    method, dino, ibot = stepper.method, DINOLoss(20), IBOTPatchLoss(20)
    method.draw(batch)
    for _ in range(3):
        masked = method.backbone.features(batch.stacks[0], mask=method.mask)
        plain = method.teacher_backbone.features(batch.stacks[0])
        pooled = torch.cat([masked.pooled, method.backbone(batch.stacks[1])])
        teacher_classes = logits_of(method.teacher_head, plain.pooled).split(images)
        expected = dino(teacher_classes, logits_of(method.head, pooled).split(images))
        teacher_patches = logits_of(method.teacher_head, plain.tokens[method.mask])
        patches = logits_of(method.head, masked.tokens[method.mask])
        expected += ibot(teacher_patches, patches, method.mask.unflatten(1, masked.grid))
        expected += 0.1 * sum(map(KoLeoLoss(), masked.pooled.chunk(2)))
        inputs = method.head.prototypes, *method.backbone.parameters()
        assert_same_loss(method(batch).loss, expected, inputs, atol=1e-4, rtol=1e-4)  # lightly's weights are float32


def test_koleo_in_groups_is_lightlys_on_each():
    from lightly.loss import KoLeoLoss

    features = torch.randn(24, 5, dtype=torch.float64, requires_grad=True)
    assert_same_loss(ops.koleo(features, 8), sum(map(KoLeoLoss(), features.split(8))) / 3, features)


@pytest.mark.parametrize("shape", [(30, 6), (4, 30, 6)])
def test_sigreg_equals_lightlys(shape):
    from lightly.loss.lejepa_loss import SIGReg

    embeddings = (2 * torch.randn(shape, dtype=torch.float64) + 0.3).requires_grad_()
    torch.manual_seed(1)
    directions = torch.randn(6, 50, dtype=torch.float64).T
    torch.manual_seed(1)
    theirs = SIGReg(num_vectors=50)(embeddings)
    assert_same_loss(ops.sigreg(embeddings, directions), theirs, embeddings, atol=1e-6, rtol=1e-6)


def test_sigreg_alone_tells_a_gaussian_from_the_rest():
    gaussian = torch.randn(16, 1000, 32)
    assert ops.sigreg(gaussian, 64) == pytest.approx(1.05, abs=0.15)
    assert min(ops.sigreg(other, 64) for other in (0.7 * gaussian, gaussian + 0.3, 0 * gaussian)) > 10


def test_lejepa_equals_lightly():
    from lightly.loss import LeJEPALoss

    stepper, batch = stepper_and_batch("lejepa", precision="fp64", **{"views.local": {"size": 16, "count": 3}})
    method = stepper.method
    method.draw(batch)
    peer = LeJEPALoss(method.config.sigreg_weight)
    peer.sigreg._generate_unit_vectors = lambda *_: F.normalize(method.directions.double()).T
    views = method.setup.views[0]
    embeddings = method.projector(method.backbone(batch.stacks)).unflatten(0, (-1, 16))
    theirs = peer(global_proj=embeddings[:views], local_proj=embeddings[views:])
    assert_same_loss(method(batch).loss, theirs, list(method.parameters()), atol=1e-6, rtol=1e-5)
    assert invariance(embeddings[:1].expand(3, -1, -1), 2) == 0


def test_mae_equals_a_decoder_in_the_patches_own_order():
    from lightly.models.utils import normalize_mean_var, patchify

    stepper, batch = stepper_and_batch("mae", images=3, precision="fp64", **{"method.mask_ratio": 0.75})
    method, (views,) = stepper.method, batch.stacks
    method.draw(batch)
    decoder, patches = method.decoder, method.order.shape[1]
    targets = normalize_mean_var(patchify(views, method.patching.height))
    errors = []
    for image, (visible, hidden) in enumerate(order.split([patches // 4, patches * 3 // 4]) for order in method.order):
        pooled, seen, grid = method.backbone.features(views[image, None], keep=visible[None])
        tokens = decoder.mask_token.repeat(patches, 1).index_copy(0, visible, decoder.embed(seen[0]))
        tokens = tokens + sine_cosine_positions(grid, tokens.shape[1], tokens)
        tokens = torch.cat([decoder.embed(pooled), tokens])[None]
        for block in decoder.blocks.net:
            tokens = block(tokens)
        errors.append((decoder.predict(tokens)[0, 1:] - targets[image])[hidden].square())
    learning = [each for each in method.parameters() if each.requires_grad]
    assert_same_loss(method(batch).loss, torch.stack(errors).mean(), learning)


def test_the_fixed_positions_are_lightlys():
    from lightly.models.utils import get_2d_sine_cosine_positional_embedding

    theirs = get_2d_sine_cosine_positional_embedding(24, 5, cls_token=False)
    assert_close(sine_cosine_positions((5, 5), 24, torch.zeros(1)), torch.as_tensor(theirs).float())


@pytest.mark.parametrize("seed", range(8))
def test_block_masks_are_stratified_of_one_size_and_alike_on_any_ranks(seed):
    generator = np.random.default_rng(seed)
    grid, each = tuple(generator.integers(2, 15, 2)), int(generator.integers(2, 20))
    patches, batch_size = math.prod(grid), 4 * each
    whole = block_masks(seed, np.arange(batch_size), batch_size, grid, (0.1, 0.5))
    counts = whole.mask.sum(1).reshape(2, -1)
    assert ((counts > 0).sum(0) == 1).all()
    even = np.linspace(max(round(0.1 * patches), 1), round(0.5 * patches), batch_size)
    assert np.abs(np.sort(counts.sum(0)) - even).max() <= 1 + 2 * patches / batch_size

    parts = [block_masks(seed, places, batch_size, grid, (0.1, 0.5)) for places in np.arange(batch_size).reshape(4, -1)]
    joined = np.concatenate([part.mask.reshape(2, each, -1) for part in parts], 1)
    assert np.array_equal(joined.reshape(whole.mask.shape), whole.mask)
    later = block_masks(seed + 100, np.arange(each), batch_size, grid, (0.1, 0.5))
    assert len({len(part.positions) for part in (*parts, later)}) == 1
    for mask, positions, weights in parts:
        spread = np.bincount(positions, weights, mask.size).reshape(mask.shape)
        np.testing.assert_allclose(spread, mask / mask.sum(1, keepdims=True).clip(1))


def test_block_masks_are_blocks_and_shuffles_are_even():
    masks = block_masks(0, np.arange(200), 200, (14, 14), (0.1, 0.5)).mask.reshape(-1, 14, 14)
    assert (masks[:, :, 1:] & masks[:, :, :-1]).sum() > 0.7 * masks.sum()  # scattered patches would give 0.33
    orders = shuffled_patches(0, np.arange(4000), 16)
    assert (np.sort(orders) == np.arange(16)).all()
    assert np.abs(np.bincount(orders[:, :4].ravel()) - 1000).max() < 120
