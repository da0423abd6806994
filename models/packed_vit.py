"""timm's plain ViT, run with less work for the same result. Training uses it; scoring and exports use timm's own pass.

- Crops of all sizes go through each layer together. Only attention takes them apart.
- Stochastic depth runs a branch on the samples that it keeps, where timm runs all and zeroes some.
- Where only the class token is read, the last block works out nothing else.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEWEST_SKIPPED = 2  # samples; with fewer, rounding their number would distort the rate
MOST_UNFUSED_TOKENS = 300  # beyond it, the attention's shares would take much of a step's memory
Stacks = list[Tensor]  # each is (samples, tokens, channels)


def is_supported(net: Any) -> bool:
    from timm.layers import Attention, Mlp, SwiGLU
    from timm.layers.mlp import GluMlp
    from timm.models.vision_transformer import Block, VisionTransformer

    def is_plain(block: Any) -> bool:
        if type(block) is not Block or type(block.attn) is not Attention:
            return False
        return type(block.mlp) in (Mlp, GluMlp, SwiGLU) and getattr(block.attn, "gate", None) is None

    return type(net) is VisionTransformer and not net.grad_checkpointing and all(map(is_plain, net.blocks))


def run_blocks(blocks: Sequence[Any], stacks: Stacks, first_only: Sequence[bool]) -> Stacks:
    """The last states of each stack: of all its tokens, or where `first_only` says so, of its first."""
    for depth, block in enumerate(blocks, 1):
        shortened = first_only if depth == len(blocks) else [False] * len(stacks)
        attention = partial(_attention, block, shortened)
        stacks = _add_branch(stacks, attention, block.drop_path1)
        stacks = _add_branch(stacks, partial(_feed_forward, block), block.drop_path2)
    return stacks


def _for_each_token(layers: Callable[[Tensor], Tensor], stacks: Stacks) -> Stacks:
    if len(stacks) == 1:
        return [layers(stacks[0])]
    shapes = [stack.shape[:2] for stack in stacks]
    packed = layers(torch.cat([stack.flatten(0, 1) for stack in stacks]))
    parts = packed.split([samples * tokens for samples, tokens in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _attention(block: Any, first_only: Sequence[bool], stacks: Stacks) -> Stacks:
    layer = block.attn
    dropout = layer.attn_drop.p if layer.training else 0.0
    projected = _for_each_token(lambda tokens: layer.qkv(block.norm1(tokens)), stacks)
    attended = []
    for stack, is_short in zip(projected, first_only, strict=True):
        by_head = stack.unflatten(2, (3, layer.num_heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in by_head)
        queries = layer.q_norm(queries[:, :, :1] if is_short else queries)
        mixed = _attend(queries, layer.k_norm(keys), values, dropout)
        attended.append(mixed.transpose(1, 2).flatten(2))
    return _for_each_token(lambda tokens: block.ls1(layer.proj_drop(layer.proj(layer.norm(tokens)))), attended)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
    """Torch's fused CPU kernel is seldom faster than the plain products, and in bfloat16 up to seven times as slow."""
    if values.device.type != "cpu" or keys.shape[2] > MOST_UNFUSED_TOKENS:
        return F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
    shares = (queries * queries.shape[3] ** -0.5 @ keys.mT).softmax(3)
    return F.dropout(shares, dropout) @ values


def _feed_forward(block: Any, stacks: Stacks) -> Stacks:
    return _for_each_token(lambda tokens: block.ls2(block.mlp(block.norm2(tokens))), stacks)


def _add_branch(stacks: Stacks, branch: Callable[[Stacks], Stacks], drop_path: nn.Module) -> Stacks:
    """The branch may give fewer tokens than it got: the first ones."""
    rate = getattr(drop_path, "drop_prob", 0.0) if drop_path.training else 0.0
    if rate * min(map(len, stacks)) < FEWEST_SKIPPED:
        updates = branch(stacks)
        return [_as_long_as(stack, update) + drop_path(update) for stack, update in zip(stacks, updates, strict=True)]
    chosen = [_random_samples(stack, 1 - rate) for stack in stacks]
    updates = branch([stack.index_select(0, rows) for stack, rows in zip(stacks, chosen, strict=True)])
    return [
        _as_long_as(stack, update).index_add(0, rows, update.to(stack.dtype), alpha=len(stack) / len(rows))
        for stack, rows, update in zip(stacks, chosen, updates, strict=True)
    ]


def _as_long_as(stack: Tensor, update: Tensor) -> Tensor:
    return stack if stack.shape[1] == update.shape[1] else stack[:, : update.shape[1]]


def _random_samples(stack: Tensor, share: float) -> Tensor:
    count = max(round(share * len(stack)), 1)
    return torch.rand(len(stack), device=stack.device).topk(count, sorted=False).indices
