"""Trains every method in one launch, and records each step's gradients and images. For `test_ranks.py`."""

import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from held_support import HELD_METHODS, train_held
from support import METHODS, TINY_VIT, train
from viewmill.common.collectives import gather, own_rows, rank, ranks
from viewmill.engine.step import Stepper
from viewmill.methods import ops

SETTINGS = {"steps": 5, "precision": "fp64", "optimiser.name": "sgd", "optimiser.lr": 0.1, "monitor.evaluations": 1}
CASES = {name: (name, {}) for name in METHODS} | {
    "2 + 6 crops": ("swav", {"views.local.count": 6, "optimiser.name": "lars"}),
    "timm's fused norms": ("simclr", {"backbone": "test_efficientnet"}),
    "cached": ("simclr", {"chunks": 2}),  # a chunk for each view, whose norms then span the ranks
    "cached and compiled": ("simclr", {"chunks": 2, "compile": True}),
    "adapters": ("adapt with a teacher", {"weights": TINY_VIT}),
    "dinov2 adapters": ("dinov2", {"weights": TINY_VIT, "backbone": "", "views.local": {"size": 16, "count": 2}}),
    "heads first": ("simclr", {"weights": "simclr"}),
}


def record_all(data, held, out):
    take_step, seen = Stepper.__call__, {}

    def recorded(self, batch, step):
        output = take_step(self, batch, step)
        seen[f"{step}/ids"] = gather(batch.ids.contiguous())
        if isinstance(batch.stacks[0], torch.Tensor):
            seen[f"{step}/views"] = gather(batch.views[-1].contiguous())
        seen.update(
            {
                f"{step}/{name}": each.grad.contiguous().clone()
                for name, each in self.method.named_parameters()
                if each.grad is not None
            }
        )
        return output

    Stepper.__call__ = recorded
    torch.compile = partial(torch.compile, backend="aot_eager", fullgraph=True)  # traces both ways, with no compiler
    for case, (method, settings) in CASES.items():
        seen.clear()
        train(
            method,
            data,
            out / case,
            **SETTINGS | settings | ({"weights": str(out / settings["weights"])} if "weights" in settings else {}),
        )
        if rank() == 0:
            save_file(seen, out / case / "seen.safetensors")

    for case in HELD_METHODS:
        seen.clear()
        with mock.patch("torch.nn.functional.dropout", lambda values, *_: values):
            train_held(case, held, out / case, **SETTINGS | {"optimiser.lr": 0.01}, dropout=False)
        if rank() == 0:
            save_file(seen, out / case / "seen.safetensors")

    reference = np.load(Path(__file__).with_name("reference") / "swav_sinkhorn.npz")
    codes = gather(
        ops.sinkhorn(
            own_rows(torch.tensor(reference["scores"])), reference["epsilon"].item(), reference["iterations"].item()
        )
    )
    embeddings = torch.randn(12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    own = own_rows(embeddings).requires_grad_()
    torch.manual_seed(rank())  # the first rank's directions must count
    score = ops.sigreg(own, 20)
    gradient = gather(torch.autograd.grad(score, own)[0]) / ranks()  # as DDP would average it
    if rank() == 0:
        np.save(out / "codes.npy", codes.numpy())
        save_file({"score": score.detach(), "gradient": gradient}, out / "sigreg.safetensors")


if __name__ == "__main__":
    record_all(*map(Path, sys.argv[1:]))
