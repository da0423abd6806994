import copy

import pytest
import torch
from torch.testing import assert_close

from support import assert_identical, final_state, interrupted_after, train
from viewmill.methods.ops import Muon
from viewmill.methods.ops.muon import orthogonalise


@pytest.mark.parametrize("shape", [(3, 8, 20), (2, 20, 8), (1, 1, 5)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    torch.manual_seed(0)
    matrices = 1e-4 * torch.randn(shape, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    middle = left.mT @ orthogonalise(matrices) @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    assert_close(middle, values.diag_embed())
    assert values.min() > 0.65 and values.max() < 1.25


def test_it_steps_as_torchs_muon_and_adamw_do():
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in ((12, 30), (12, 30), (30, 12), (7,))]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    optimisers = [
        Muon([{"params": ours[:3], "orthogonal": True}, {"params": ours[3:]}], 0.05, weight_decay=0.1),
        torch.optim.Muon(theirs[:3], 0.05, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.05, weight_decay=0.1),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.05 * (other - first).norm()  # torch's works in bfloat16


def test_a_run_with_muon_resumes_exactly(folder, tmp_path, monkeypatch):
    def run(out):
        return train("vicreg", folder, tmp_path / out, steps=4, **{"optimiser.name": "muon"})

    interrupted_after(monkeypatch, 2, lambda: run("broken"))
    state = final_state(run("straight"))
    assert_identical(state, final_state(run("broken")))
    assert "optimiser/backbone.net.1.0.weight/momentum_buffer" in state
    assert "optimiser/backbone.net.1.1.weight/exp_avg" in state
