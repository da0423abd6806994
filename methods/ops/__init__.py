"""The maths that methods share. Everything here also works without the trainer.

Each operation runs in Triton on CUDA and in tiled torch elsewhere, in float32 or wider whatever autocast says,
and spans all ranks when torch.distributed is initialised.
"""

from ...common.collectives import gather
from .contrast import batch_infonce, log_partition, nt_xent, queue_infonce
from .information import contingency, normalised_mutual_information
from .kmeans import kmeans, whiten
from .koleo import koleo
from .lars import LARS
from .momentum import annealed_momentum, momentum_update
from .muon import Muon
from .precision import full_precision, unit
from .prototypes import Term, mean_cosines, prototype_loss, sinkhorn_offsets, unit_prototypes
from .queue import Queue
from .sigreg import sigreg
from .sinkhorn import balanced_labels, sinkhorn
from .swapped import swapped_loss

__all__ = [
    "LARS",
    "Muon",
    "Queue",
    "Term",
    "annealed_momentum",
    "balanced_labels",
    "batch_infonce",
    "contingency",
    "full_precision",
    "gather",
    "kmeans",
    "koleo",
    "log_partition",
    "mean_cosines",
    "momentum_update",
    "normalised_mutual_information",
    "nt_xent",
    "prototype_loss",
    "queue_infonce",
    "sigreg",
    "sinkhorn",
    "sinkhorn_offsets",
    "swapped_loss",
    "unit",
    "unit_prototypes",
    "whiten",
]
