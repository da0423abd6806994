"""A ring buffer of recent keys, whole and equal on every rank."""

import torch
from torch import Tensor, nn

from ...common.collectives import gather
from .precision import unit


class Queue(nn.Module):
    """Of any length, whatever the batch. The count of keys lives on the host, so nothing waits for the device."""

    slots: Tensor
    slot_ids: Tensor

    def __init__(self, length: int, width: int, with_ids: bool = False) -> None:
        super().__init__()
        self.register_buffer("slots", unit(torch.randn(length, width)))
        self.register_buffer("slot_ids", torch.zeros(length, dtype=torch.long) if with_ids else None)
        self.pushed = 0

    @property
    def keys(self) -> Tensor:
        """The filled slots, not copied, in no useful order."""
        return self.slots[: self.pushed]

    @property
    def ids(self) -> Tensor:
        """The sample that each of `keys` came from."""
        return self.slot_ids[: self.pushed]

    @property
    def is_full(self) -> bool:
        return self.pushed >= len(self.slots)

    @torch.no_grad()
    def push(self, keys: Tensor, ids: Tensor | None = None) -> None:
        """Add every rank's keys in place of the oldest. A batch with a non-finite value is not written."""
        keys = gather(keys.detach())
        sound = torch.linalg.vector_norm(keys, torch.inf) < torch.inf
        self.pushed += len(keys)
        self._write(self.slots, keys, sound)
        if ids is not None:
            self._write(self.slot_ids, gather(ids), sound)

    def _write(self, slots: Tensor, rows: Tensor, sound: Tensor) -> None:
        rows = rows[-len(slots) :].to(slots.dtype)
        start = (self.pushed - len(rows)) % len(slots)
        room = len(slots) - start
        for place, part in [(start, rows)] if len(rows) <= room else [(start, rows[:room]), (0, rows[room:])]:
            old = slots[place : place + len(part)]
            torch.where(sound, part, old, out=old)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.pushed, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.pushed = int(state)
