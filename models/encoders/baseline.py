"""The untrained network that a trained one is compared with."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from .base import Encoder

STATISTICS_SAMPLE = 1024


def fitted_baseline[AnyEncoder: Encoder](
    build: Callable[[], AnyEncoder],
    batches_of: Callable[[NDArray[np.int64]], Iterable[object]],
    samples: int,
    device: torch.device,
    most: int = STATISTICS_SAMPLE,
) -> AnyEncoder:
    """The encoder that `build` makes, with seeded random weights and with batch-norm statistics fitted to the data.

    Without those statistics, an untrained network is too easy to beat. `batches_of` turns the ids of up to `most`
    of the data's `samples` into the network's inputs.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        encoder = build()
    ids = np.random.default_rng(0).permutation(samples)[:most]
    torch.optim.swa_utils.update_bn(batches_of(ids), encoder.backbone.to(device))
    return encoder
