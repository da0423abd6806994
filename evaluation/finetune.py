"""Semi-supervised evaluation: fine-tune the whole backbone on a small share of the labels."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ..models.encoders.images import ImageEncoder
from ..models.memory import autocasting
from ..pipelines.images.sources import Subset
from ..pipelines.images.views import View
from .accuracy import classifier_scores
from .features import fastest_dtype
from .pairs import LabelledPair
from .supervised import cropped_batches, fit, protocol_view, trainable_copy, zero_linear

BATCH = 64
FEWEST_STEPS = 50
HEAD_RATE = 0.01


def balanced_subset(ids: NDArray[np.int64], labels: NDArray[np.int32], share: float) -> NDArray[np.int64]:
    """The same for every encoder: that share of each class, and at least one image of it."""
    shuffled = np.random.default_rng(0).permutation(ids)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    classes = np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1)
    return np.sort(np.concatenate([members[: max(round(share * len(members)), 1)] for members in classes]))


def tuned_copy(
    encoder: ImageEncoder, images: Subset, view: View, device: torch.device, epochs: int, lr: float, batch_size: int
) -> tuple[ImageEncoder, nn.Linear]:
    """A copy of the encoder and a new linear head, trained together."""
    steps = max(epochs * len(images) // batch_size, FEWEST_STEPS)
    tuned = trainable_copy(encoder, device)
    head = zero_linear(tuned.backbone.width, len(images.classes), device)
    groups = [{"params": tuned.backbone.parameters(), "lr": lr}, {"params": head.parameters(), "lr": HEAD_RATE}]
    optimiser = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    dtype = fastest_dtype(encoder, device)

    def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
        views, labels = batch
        with autocasting(device, dtype):
            features = tuned.backbone(views)
        return F.cross_entropy(head(features.float()), labels)

    batches = cropped_batches(tuned, images, view, batch_size, steps, device)
    fit(optimiser, loss, batches, steps, f"fine-tuning on {len(images):,} images")
    return tuned, head


def finetune(
    encoder: ImageEncoder, pair: LabelledPair, share: float, device: torch.device, epochs: int, lr: float
) -> dict[str, float]:
    ids = balanced_subset(pair.sides(encoder, device).bank, pair.train.labels, share)
    tuned, head = tuned_copy(encoder, Subset(pair.train, ids), protocol_view(encoder), device, epochs, lr, BATCH)
    return classifier_scores(head, pair.embed_val(tuned, device)) | {"labelled_images": len(ids)}
