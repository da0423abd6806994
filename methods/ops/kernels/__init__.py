"""The fused operations in Triton. `tiled.py` has the same functions in torch, and documents them.

Temperatures are compile-time constants, since Triton would round an argument to float32.
"""

from .contrast import attend, key_gradient, queue_loss
from .sinkhorn import WIDEST_ROW, codes
from .swapped import swapped

__all__ = ["WIDEST_ROW", "attend", "codes", "key_gradient", "queue_loss", "swapped"]
