"""Time and memory of the fused losses, with gradient, against lightly and the plain formula, eager and compiled."""

# ruff: noqa: E402
from viewmill.engine.process import tune_process

tune_process()  # before torch loads, so that the peers get the command's huge pages and heap as well

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import harness
from gpu_plan import QUEUE, SINKHORN
from harness import OURS
from viewmill.methods import ops

TEMPERATURE = 0.1
EPSILON = 0.05
WIDTH = 128
PROTOTYPES = 3000
Calls = dict[str, Callable[[], Any]]


def random(*shape: int) -> Tensor:
    return torch.randn(*shape, device=harness.device())


def cosines(*shape: int) -> Tensor:
    return ops.unit(random(*shape, WIDTH)) @ ops.unit(random(PROTOTYPES, WIDTH)).T


def with_gradient(losses: dict[str, Callable[..., Tensor]], *inputs: Tensor) -> Calls:
    leaves = [each for each in inputs if each.requires_grad]
    return {
        name: partial(lambda loss: torch.autograd.grad(loss(*inputs), leaves), loss) for name, loss in losses.items()
    }


def plain_sinkhorn(scores: Tensor) -> Tensor:
    plan = (scores / EPSILON).exp()
    for _ in range(3):
        plan = plan / plan.sum(0, keepdim=True)
        plan = plan / plan.sum(1, keepdim=True)
    return plan


def queue_infonce(variants: Callable[..., dict[str, Any]]) -> Calls:
    from lightly.loss import NTXentLoss

    queries = random(256, WIDTH).requires_grad_()
    keys = random(256, WIDTH)
    queue = ops.Queue(65536, WIDTH).to(harness.device())
    queue.push(ops.unit(random(65536, WIDTH)))

    def fused(queries: Tensor, keys: Tensor) -> Tensor:
        loss = ops.queue_infonce(queries, keys, queue.keys, TEMPERATURE)
        queue.push(ops.unit(keys))
        return loss

    def plain(queries: Tensor, keys: Tensor) -> Tensor:
        queries = F.normalize(queries)
        logits = (
            torch.cat([(queries * F.normalize(keys)).sum(1, keepdim=True), queries @ queue.slots.T], 1) / TEMPERATURE
        )
        return -logits.log_softmax(1)[:, 0].mean()

    logits = random(256, 65536)
    peer = NTXentLoss(TEMPERATURE, memory_bank_size=(65536, WIDTH)).to(harness.device())
    floor = {f"{OURS}: its 2 products": lambda: torch.mm(queries.detach(), queue.slots.T, out=logits) @ queue.slots}
    return with_gradient({OURS: fused, **variants(peer, "lightly"), **variants(plain)}, queries, keys) | floor


def sinkhorn(variants: Callable[..., dict[str, Any]]) -> Calls:
    from lightly.loss.swav_loss import sinkhorn as peer

    scores = cosines(4096)
    return {
        name: partial(call, scores)
        for name, call in {OURS: ops.sinkhorn, **variants(peer, "lightly"), **variants(plain_sinkhorn)}.items()
    }


def nt_xent(variants: Callable[..., dict[str, Any]]) -> Calls:
    from lightly.loss import NTXentLoss

    def plain(first: Tensor, second: Tensor) -> Tensor:
        views = F.normalize(torch.cat([first, second]))
        logits = (views / TEMPERATURE @ views.T).fill_diagonal_(-torch.inf)
        return F.cross_entropy(logits, torch.arange(len(views), device=views.device).roll(len(first)))

    losses = {
        OURS: partial(ops.nt_xent, temperature=TEMPERATURE),
        **variants(NTXentLoss(TEMPERATURE), "lightly"),
        **variants(plain),
    }
    return with_gradient(losses, random(4096, WIDTH).requires_grad_(), random(4096, WIDTH).requires_grad_())


def swav_loss(variants: Callable[..., dict[str, Any]]) -> Calls:
    """From the scores of 8 crops of 256 images, Sinkhorn included. lightly gets a tensor for each crop."""
    from lightly.loss import SwaVLoss

    def fused(scores: Tensor) -> Tensor:
        return ops.swapped_loss(scores, torch.stack([ops.sinkhorn(view) for view in scores[:2]]), TEMPERATURE)

    def plain(scores: Tensor) -> Tensor:
        codes = [plain_sinkhorn(view) for view in scores[:2].detach()]
        logs = (scores / TEMPERATURE).log_softmax(2).unbind()
        return (
            -sum((codes[given] * logs[view]).sum(1).mean() for given in range(2) for view in range(8) if view != given)
            / 14
        )

    scores = cosines(8, 256).requires_grad_()
    peer = SwaVLoss(TEMPERATURE)
    views = [view.detach().requires_grad_() for view in scores]
    ours = with_gradient({OURS: fused, **variants(plain)}, scores)
    return ours | with_gradient(variants(lambda *views: peer(list(views[:2]), list(views[2:])), "lightly"), *views)


CASES = {
    QUEUE: queue_infonce,
    SINKHORN: sinkhorn,
    "NT-Xent, batch 4096": nt_xent,
    "SwAV loss, 8 crops": swav_loss,
}


def main() -> None:
    options = harness.parser(__doc__, CASES).parse_args()

    def variants(loss: Callable[..., Tensor], name: str = "plain") -> dict[str, Any]:
        return {name: loss} if options.quick else {name: loss, f"{name}, compiled": torch.compile(loss)}

    torch.manual_seed(0)
    results = {
        case: harness.compare(CASES[case](variants), 3 if options.quick else 9) for case in options.cases or CASES
    }
    harness.report(results, options.json)


if __name__ == "__main__":
    main()
