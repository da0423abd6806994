"""The resize in plain torch, for devices without Triton: two matrix products for all pictures of one shape."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....common.devices import to_device

VALUES_AT_ONCE = 2**25  # bounds the float copies of pictures


def _filter_weights(starts: Tensor, lengths: Tensor, limit: int, size: int) -> Tensor:
    """(images, views, size, limit): the share of each input position along an axis in each output position."""
    scale = (lengths / size)[..., None]
    centres = starts[..., None] + (torch.arange(size, device=starts.device) + 0.5) * scale
    distances = (torch.arange(limit, device=starts.device) + 0.5 - centres[..., None]).abs()
    weights = (scale.clamp_min(1)[..., None] - distances).clamp_min(0)
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-9)


def resize_stored(store: Tensor, layout: NDArray[np.int64], boxes: NDArray[np.float32], out: Tensor) -> None:
    """Fill `out` (views, images, height, width, channels) from `boxes` (images, views, 4).

    Each picture lies in the flat `store` at its (offset, height, width) in `layout`.
    """
    views, _, out_height, out_width, channels = out.shape
    white = torch.iinfo(store.dtype).max
    if store.dtype == torch.uint16:  # which torch cannot index; the same bits as int16 can be
        store = store.view(torch.int16)
        out = out.view(torch.int16)
    for height, width in np.unique(layout[:, 1:], axis=0).tolist():
        alike = np.flatnonzero((layout[:, 1] == height) & (layout[:, 2] == width))
        windows = store.unfold(0, height * width * channels, 1)
        at_once = max(VALUES_AT_ONCE // (views * max(height, out_height) * max(width, out_width) * channels), 1)
        for first in range(0, len(alike), at_once):
            images = alike[first : first + at_once]
            stored = windows[to_device(layout[images, 0], store.device)]
            pictures = (stored.int() & white).float().view(-1, height, width, channels)
            lefts, tops, widths, heights = to_device(boxes[images], store.device).unbind(-1)
            rows = torch.einsum("ivyh,ihwc->ivywc", _filter_weights(tops, heights, height, out_height), pictures)
            crops = torch.einsum("ivxw,ivywc->viyxc", _filter_weights(lefts, widths, width, out_width), rows)
            out[:, to_device(images, store.device)] = (crops + 0.5).int().clamp_max(white).to(out.dtype)
