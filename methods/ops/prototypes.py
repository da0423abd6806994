"""Self-distillation over many prototypes, as in DINO and iBOT, without holding the logits of all samples.

Logits are made for a block of samples at a time, and are overwritten at once by their gradient.
Under bfloat16 autocast the matrix products are in bfloat16. Softmaxes are always in float32 or wider.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...common.collectives import gather
from ...common.devices import uses_triton
from .precision import full_precision, widened
from .tiled import row_tiles

LOGITS_AT_ONCE = {"cpu": 2**24, "other": 2**27}  # enough rows for the products to run at full speed


class UnitPrototypes(NamedTuple):
    """Prototypes at unit length, in the type of the matrix products. They carry no gradient."""

    vectors: Tensor
    lengths: Tensor


class Term(NamedTuple):
    """Cross-entropies of the student against softmax((the teacher's cosines − offsets) / its temperature).

    With one view each, the two are matched. With more, each student view is matched with every other teacher view.
    """

    student: Tensor  # (views, samples, width), of unit length, with the teacher's views first
    teacher: Tensor  # (the teacher's views, samples, width), of unit length
    offsets: Tensor  # (prototypes,): a running centre, or `sinkhorn_offsets`
    weights: Tensor | None = None  # (samples,); by default they give the mean


@torch.no_grad()
def unit_prototypes(prototypes: Tensor) -> UnitPrototypes:
    kind = prototypes.device.type
    is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    is_narrow = is_autocast and torch.get_autocast_dtype(kind) == torch.bfloat16  # float16 would lose small shares
    vectors = torch.empty_like(prototypes, dtype=torch.bfloat16 if is_narrow else None)
    lengths = prototypes.new_empty(len(prototypes), 1)
    for rows in row_tiles(prototypes):
        lengths[rows] = torch.linalg.vector_norm(prototypes[rows], dim=1, keepdim=True).clamp_min_(1e-12)
        torch.div(prototypes[rows], lengths[rows], out=vectors[rows])
    return UnitPrototypes(vectors, lengths)


@torch.no_grad()
@full_precision
def mean_cosines(embeddings: Tensor, prototypes: UnitPrototypes, counted: Tensor | None = None) -> Tensor:
    """With each prototype, over the `counted` (samples, width) rows of all ranks. The mean row gives them."""
    shares = torch.ones_like(embeddings[:, 0]) if counted is None else counted.to(embeddings.dtype)
    mean = gather((shares @ embeddings)[None]).sum(0) / gather(shares.sum()[None]).sum()
    return widened(prototypes.vectors @ mean.to(prototypes.vectors.dtype))


@torch.no_grad()
@full_precision
def sinkhorn_offsets(
    embeddings: Tensor,
    prototypes: UnitPrototypes,
    temperature: float | Tensor,
    counted: Tensor | None = None,
    iterations: int = 3,
) -> Tensor:
    """Offsets under which softmax((cosines − offsets) / temperature) equals `sinkhorn(cosines, temperature)`."""
    log_counts = torch.zeros_like(embeddings[:, 0]) if counted is None else counted.to(embeddings.dtype).log()
    log_scales = embeddings.new_zeros(len(prototypes.vectors))
    for iteration in range(iterations):
        log_sums = torch.full_like(log_scales, -torch.inf)
        for block in _blocks(embeddings[None], len(log_scales)):
            logits = _logits(embeddings[block], prototypes, temperature)
            for rows in row_tiles(logits):
                tile = logits[rows] + log_scales
                tile = tile.log_softmax(1) if iteration else tile
                log_sums = log_sums.logaddexp(tile.add_(log_counts[block][rows, None]).logsumexp(0))
        log_scales -= gather(log_sums[None]).logsumexp(0)
    return -temperature * (log_scales - log_scales.mean())


def prototype_loss(
    terms: Sequence[Term],
    prototypes: Tensor,
    teacher_prototypes: UnitPrototypes,
    temperature: float,
    teacher_temperature: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """The sum of the terms, and each of them without a gradient. The student's `prototypes` may have any length."""
    loss = _Loss(unit_prototypes(prototypes), teacher_prototypes, temperature, teacher_temperature)
    return _WithGradient.apply(loss, terms, prototypes, *(term.student for term in terms))


def _blocks(views: Tensor, prototypes: int) -> Iterator[slice]:
    """Equal runs of the samples of (views, samples, width)."""
    count, samples, _ = views.shape
    most = max(LOGITS_AT_ONCE["cpu" if views.device.type == "cpu" else "other"] // (count * prototypes), 1)
    size = -(-samples // -(-samples // most))
    return (slice(start, start + size) for start in range(0, samples, size))


def _logits(embeddings: Tensor, prototypes: UnitPrototypes, temperature: float | Tensor) -> Tensor:
    return (embeddings / temperature).to(prototypes.vectors.dtype) @ prototypes.vectors.T


def _pairs(views: int, teacher_views: int, like: Tensor) -> Tensor:
    """(views, the teacher's views): the weight of each pair in a sample's loss."""
    if views == 1:
        return like.new_ones(1, 1)
    others = 1 - torch.eye(views, teacher_views, dtype=like.dtype, device=like.device)
    return others / (teacher_views * (views - 1))


def cross_entropies_(logits: Tensor, teacher_logits: Tensor, shifts: Tensor, pairs: Tensor) -> Tensor:
    """Each sample's loss against softmax(teacher_logits − shifts). The logits are replaced by its gradient."""
    losses = shifts.new_empty(logits.shape[1])
    masses = pairs.sum(1)[:, None, None]
    for rows in row_tiles(logits[0], len(logits) * len(shifts)):
        targets = (teacher_logits[:, rows] - shifts).softmax(2)
        targets = (pairs @ targets.flatten(1)).view(len(pairs), -1, len(shifts)) if len(pairs) > 1 else targets
        scores = logits[:, rows].to(shifts.dtype)
        shares = scores.softmax(2)
        log_sums = scores.amax(2, keepdim=True) - shares.amax(2, keepdim=True).log()
        agreements = targets.flatten(0, 1)[:, None] @ scores.flatten(0, 1)[:, None].mT
        losses[rows] = (masses * log_sums - agreements.view_as(log_sums)).sum((0, 2))
        logits[:, rows] = targets.addcmul_(shares, masses, value=-1).neg_()
    return losses


class _Loss:
    """Works out terms one after another, and gathers their gradient for the prototypes."""

    def __init__(
        self, student: UnitPrototypes, teacher: UnitPrototypes, temperature: float, teacher_temperature: float | Tensor
    ) -> None:
        self._student = student
        self._teacher = teacher
        self._temperature = temperature
        self._teacher_temperature = teacher_temperature
        self._gradient = torch.zeros_like(student.vectors, dtype=student.lengths.dtype)
        self._cross_entropies_ = cross_entropies_
        if uses_triton(student.vectors.device):
            from .kernels import prototypes as kernels

            self._cross_entropies_ = kernels.cross_entropies_

    @full_precision
    def add(self, term: Term) -> tuple[Tensor, Tensor]:
        """The term's value, and its gradient for the student's embeddings."""
        student = term.student
        vectors = self._student.vectors
        views, samples, _ = student.shape
        weights = student.new_full((samples,), 1 / samples) if term.weights is None else term.weights.to(student.dtype)
        pairs = _pairs(views, len(term.teacher), student)
        shifts = (term.offsets / self._teacher_temperature).to(student.dtype)
        losses = torch.empty_like(weights)
        gradient = torch.empty_like(student)
        for block in _blocks(student, len(vectors)):
            logits = _logits(student[:, block], self._student, self._temperature)
            teacher_logits = _logits(term.teacher[:, block], self._teacher, self._teacher_temperature)
            losses[block] = self._cross_entropies_(logits, teacher_logits, shifts, pairs)
            scales = weights[block, None] / self._temperature
            gradient[:, block] = (logits @ vectors) * scales
            weighted = (student[:, block] * scales).flatten(0, 1).to(vectors.dtype)
            for rows in row_tiles(vectors):
                self._gradient[rows] += logits.flatten(0, 1)[:, rows].T @ weighted
            del logits, teacher_logits  # before the next block's are made
        return losses @ weights, gradient

    def prototype_gradient(self, prototypes: Tensor, upstream: Tensor) -> Tensor:
        """Through their scaling to unit length. It uses the gathered gradient up."""
        lengths = self._student.lengths
        for rows in row_tiles(prototypes):
            tile = self._gradient[rows]
            along = (tile * prototypes[rows]).sum(1, keepdim=True) / lengths[rows].square()
            tile.addcmul_(prototypes[rows], along, value=-1).mul_(upstream / lengths[rows])
        return self._gradient


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: _Loss, terms: Sequence[Term], prototypes: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = zip(*map(loss.add, terms), strict=True)
        each = torch.stack(values)
        ctx.loss = loss
        ctx.save_for_backward(prototypes, *gradients)
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.loss is None:
            raise RuntimeError("prototype_loss scales its gradient in place, so it allows one backward pass.")
        prototypes, *gradients = ctx.saved_tensors
        prototype_gradient = ctx.loss.prototype_gradient(prototypes, upstream)
        ctx.loss = None
        return None, None, prototype_gradient, *(gradient * upstream for gradient in gradients)
