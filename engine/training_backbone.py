"""What the engine adds to a method's backbones: compilation, gradient caching and frozen batch norm."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..models.backbone import Backbone, Features, Inputs
from ..models.norms import batch_norms, freeze_batch_norms, restoring, running_statistics
from ..pipelines.batch import Samples

Chunkable = Tensor | Samples
RECOMPILE_LIMIT = 64  # each size of view, with and without gradients, is a graph; past this, torch runs eagerly


def _forward(backbone: Backbone[Inputs], inputs: Inputs, spatial: bool) -> Tensor:
    return backbone.forward(inputs, spatial)


def _features(backbone: Backbone[Inputs], inputs: Inputs, keep: Tensor | None, mask: Tensor | None) -> Features:
    return backbone.features(inputs, keep, mask)


class TrainingBackbone(Backbone):
    """Stands in a method for a plain backbone, whose weights it shares under the same names.

    Scoring and saving go on using the plain one.
    """

    def __init__(self, plain: Backbone, chunks: int = 1, compiled: bool = False, frozen_norms: bool = False) -> None:
        super().__init__(plain.net)
        self.front = plain.front
        self.width = plain.width
        self.pretrained = plain.pretrained
        self.mask_token = plain.mask_token
        self.has_unused_parameters = plain.has_unused_parameters
        self.training = plain.training
        self.chunks = chunks
        self._frozen_norms = frozen_norms
        forward = _forward
        features = _features
        if compiled:
            torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
            torch._dynamo.config.optimize_ddp = False  # it would cut the graph at each of DDP's buckets
            forward = torch.compile(forward, dynamic=False)
            features = torch.compile(features, dynamic=False)
        self._forward = partial(forward, plain)
        self._features = partial(features, plain)
        self._plain_maps = plain.maps

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._frozen_norms:
            freeze_batch_norms(self)
        return self

    def _forward_stack(self, inputs: Chunkable, spatial: bool) -> Tensor:
        if self.chunks == 1:
            return self._forward(inputs, spatial)
        return torch.cat(self._cached(self._forward, [(chunk, spatial) for chunk in inputs.chunk(self.chunks)]))

    def features(self, inputs: Chunkable, keep: Tensor | None = None, mask: Tensor | None = None) -> Features:
        if self.chunks == 1:
            return self._features(inputs, keep, mask)
        return self._features_in_chunks(self._features, inputs, keep, mask)

    def _features_in_chunks(
        self, encode: Callable[..., Features], inputs: Chunkable, keep: Tensor | None, mask: Tensor | None
    ) -> Features:
        chunks = inputs.chunk(self.chunks)
        keeps, masks = ([None] * len(chunks) if each is None else each.chunk(self.chunks) for each in (keep, mask))
        parts = self._cached(encode, list(zip(chunks, keeps, masks, strict=True)))
        pooled = torch.cat([part.pooled for part in parts])
        return Features(pooled, torch.cat([part.tokens for part in parts]), parts[0].grid)

    def pooled(self, inputs: Chunkable) -> Tensor:
        return self.forward(inputs)

    def maps(self, images: Tensor) -> list[Tensor]:
        return self._plain_maps(images)

    def _cached[Result](self, encode: Callable[..., Result], chunks: Sequence[tuple[Any, ...]]) -> list[Result]:
        """Gradient caching: keep only each chunk's output, and run it again, with the same randomness, in backward.

        Heads and the loss still see the whole batch, so every negative counts. Each chunk moves the running statistics
        from the same start, and their mean is kept. Changing the layers' momentum instead would recompile them.
        """
        statistics = running_statistics(self)
        counts = [layer.num_batches_tracked for layer in batch_norms(self) if layer.num_batches_tracked is not None]
        if torch.is_grad_enabled():
            encode = partial(
                checkpoint,
                encode,
                use_reentrant=False,
                context_fn=lambda: (nullcontext(), restoring(statistics + counts)),
            )
        outputs = []
        moved = []
        for number, chunk in enumerate(chunks):
            with restoring(statistics), restoring(counts if number else []):
                outputs.append(encode(*chunk))
                if statistics:
                    moved.append(torch.cat(statistics))
        if statistics:
            torch._foreach_copy_(statistics, torch.stack(moved).mean(0).split([len(each) for each in statistics]))
        return outputs
