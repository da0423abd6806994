"""A ring buffer of recent keys, whole and equal on every rank."""

import torch
from torch import Tensor, nn

from ...common.collectives import gather
from .precision import unit


class Queue(nn.Module):
    """Of any length, whatever the batch. Its pointer lives on the device, so a full queue can be in a CUDA graph."""

    slots: Tensor
    slot_ids: Tensor
    pushed: Tensor

    def __init__(self, length: int, width: int, with_ids: bool = False) -> None:
        super().__init__()
        self.register_buffer("slots", unit(torch.randn(length, width)))
        self.register_buffer("slot_ids", torch.zeros(length, dtype=torch.long) if with_ids else None)
        self.register_buffer("pushed", torch.zeros((), dtype=torch.long), persistent=False)
        self.filled = 0  # known to the host, as it gives `keys` their shape

    @property
    def keys(self) -> Tensor:
        """The filled slots, not copied, in no useful order."""
        return self.slots[: self.filled]

    @property
    def ids(self) -> Tensor:
        """The sample that each of `keys` came from."""
        return self.slot_ids[: self.filled]

    @property
    def is_full(self) -> bool:
        return self.filled == len(self.slots)

    @torch.no_grad()
    def push(self, keys: Tensor, ids: Tensor | None = None) -> None:
        """Add every rank's keys in place of the oldest. A batch with a non-finite value is not written."""
        keys = gather(keys.detach())
        finite = torch.linalg.vector_norm(keys, torch.inf) < torch.inf
        self.pushed += len(keys)
        self.filled = min(self.filled + len(keys), len(self.slots))
        kept = min(len(keys), len(self.slots))
        places = (self.pushed + torch.arange(-kept, 0, device=keys.device)) % len(self.slots)
        _write(self.slots, places, keys[-kept:], finite)
        if ids is not None:
            _write(self.slot_ids, places, gather(ids)[-kept:], finite)

    def get_extra_state(self) -> Tensor:
        return self.pushed

    def set_extra_state(self, pushed: Tensor) -> None:
        self.pushed.copy_(pushed)
        self.filled = min(int(pushed), len(self.slots))


def _write(slots: Tensor, places: Tensor, rows: Tensor, wanted: Tensor) -> None:
    slots.index_copy_(0, places, torch.where(wanted, rows.to(slots.dtype), slots.index_select(0, places)))
