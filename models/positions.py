"""Fixed positions for the tokens of an image."""

import torch
from torch import Tensor

LONGEST_PERIOD = 10_000


def sine_cosine_positions(grid: tuple[int, int], width: int, like: Tensor) -> Tensor:
    """(rows × columns, width): sines and cosines of the column, then of the row. Channels left over are zero."""
    waves = width // 4
    rates = LONGEST_PERIOD ** -(torch.arange(waves, dtype=like.dtype, device=like.device) / waves)
    places = torch.arange(grid[0] * grid[1], device=like.device)
    angles = [along[:, None] * rates for along in (places % grid[1], places // grid[1])]
    spare = like.new_zeros(len(places), width - 4 * waves)
    return torch.cat([*(wave(angle) for angle in angles for wave in (torch.sin, torch.cos)), spare], 1)
