"""The KoLeo regulariser (Sablayrolles et al. 2019), which spreads features evenly over the sphere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.collectives import gather
from .precision import full_precision, unit

EPSILON = 1e-8


@full_precision
def koleo(features: Tensor, group_size: int | None = None) -> Tensor:
    """−mean log(distance to the nearest neighbour), among the (samples, width) features of all ranks at unit length.

    With `group_size`, neighbours are sought within runs of about that many samples.
    """
    points = gather(unit(features))
    count = len(points)
    groups = max(count // group_size, 1) if group_size else 1
    with torch.no_grad():
        group = torch.arange(count, device=points.device) * groups // count
        cosines = (points @ points.T).masked_fill_(group[:, None] != group, -2)
        cosines.diagonal().fill_(-2)
    distances = F.pairwise_distance(points, points[cosines.argmax(1)], eps=EPSILON)
    return -(distances + EPSILON).log().mean()
