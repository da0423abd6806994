"""For methods that label the whole data set themselves, now and then."""

import torch
from torch import Tensor, nn

from ...common.collectives import from_first_rank
from ...common.errors import UserError
from ..ops import normalised_mutual_information


class PseudoLabels(nn.Module):
    """Each sample's cluster under each of several heads, equal on all ranks."""

    table: Tensor
    stability: Tensor

    def __init__(self, samples: int, clusters: int, heads: int = 1) -> None:
        super().__init__()
        if clusters > samples:
            raise UserError(f"{samples:,} images cannot fill {clusters:,} clusters. Lower --method.clusters.")
        self.register_buffer("table", torch.zeros(samples, heads, dtype=torch.long))
        self.register_buffer("stability", torch.zeros(()))

    def replace(self, labels: list[Tensor]) -> None:
        """Rounding can differ between devices, so the first rank's labels hold."""
        table = from_first_rank(torch.stack(labels, 1).to(self.table.device))
        self.stability.fill_(100 * normalised_mutual_information(table[:, 0], self.table[:, 0]))
        self.table.copy_(table)

    @property
    def metrics(self) -> dict[str, Tensor]:
        return {"nmi_previous": self.stability}


def step_generator(step: int) -> torch.Generator:
    """Equal on all ranks, and after a restart."""
    return torch.Generator().manual_seed(step)
