"""The maths that methods share. Everything here also works without the trainer.

Each operation runs in Triton on CUDA and in tiled torch elsewhere, in float32 or wider whatever autocast says,
and spans all ranks when torch.distributed is initialised.
"""

from ...common.collectives import gather
from .contrast import batch_infonce, log_partition, nt_xent, queue_infonce
from .information import contingency, normalised_mutual_information
from .kmeans import kmeans, whiten
from .lars import LARS
from .momentum import annealed_momentum, momentum_update
from .muon import Muon
from .precision import full_precision, unit
from .queue import Queue
from .sinkhorn import balanced_labels, sinkhorn
from .swapped import swapped_loss

__all__ = [
    "LARS",
    "Muon",
    "Queue",
    "annealed_momentum",
    "balanced_labels",
    "batch_infonce",
    "contingency",
    "full_precision",
    "gather",
    "kmeans",
    "log_partition",
    "momentum_update",
    "normalised_mutual_information",
    "nt_xent",
    "queue_infonce",
    "sinkhorn",
    "swapped_loss",
    "unit",
    "whiten",
]
