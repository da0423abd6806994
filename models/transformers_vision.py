"""The image models of the transformers library."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..common.errors import UserError
from . import hugging_face
from .backbone import Backbone, Features, average_pool
from .tokens import Patching, VisionTransformer

# The model's `pooler_output`, its class token, or the mean of its last states.
ImagePooling = Literal["library", "first", "mean"]


class Family(NamedTuple):
    pooling: ImagePooling  # where there is no `pooler_output` to use, what the library's classifier reads
    is_plain_vit: bool = False


FAMILIES = {
    **dict.fromkeys(("vit", "deit", "vit_mae", "vit_msn"), Family("first", is_plain_vit=True)),
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "dinov3_vit"), Family("first", is_plain_vit=True)),
    **dict.fromkeys(("clip_vision_model", "siglip_vision_model"), Family("library", is_plain_vit=True)),
    "ijepa": Family("mean", is_plain_vit=True),
    **dict.fromkeys(("beit", "swin", "swinv2", "focalnet"), Family("library")),
    **dict.fromkeys(("resnet", "regnet", "bit", "convnext", "convnextv2"), Family("library")),
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), Family("library")),
    **dict.fromkeys(("segformer", "pvt_v2"), Family("mean")),
}


class Transformers(Backbone[Tensor]):
    net: Any

    def __init__(self, net: nn.Module, pooling: ImagePooling | None) -> None:
        """Weights that name no `pooling` were trained on a map's mean, or else on the first token."""
        super().__init__(net)
        self.pooling = pooling
        self._arguments = set(inspect.signature(self.net.forward).parameters)

    def _run(self, images: Tensor, **options: Any) -> Any:
        if "interpolate_pos_encoding" in self._arguments:
            options["interpolate_pos_encoding"] = True
        if "noise" in self._arguments:  # MAE sorts its patches by it, even when it hides none
            rows, columns = self.grid(images)
            options["noise"] = torch.arange(rows * columns, device=images.device).expand(len(images), -1)
        return self.net(images, **options)

    def grid(self, images: Tensor) -> tuple[int, int]:
        patch = self.net.config.patch_size
        height, width = (patch, patch) if isinstance(patch, int) else patch
        return Patching(height, width).grid(images)

    def _pool(self, output: Any) -> Tensor:
        states = output.last_hidden_state
        if self.pooling == "library":
            return output.pooler_output.flatten(1)
        if states.ndim == 4:
            return average_pool(states)
        return states.mean(1) if self.pooling == "mean" else states[:, 0]

    def _pooled(self, inputs: Tensor) -> Tensor:
        return self._pool(self._run(inputs))

    def _maps(self, images: Tensor) -> list[Tensor]:
        output = self._run(images, output_hidden_states=True)
        earlier = output.get("reshaped_hidden_states") or output.hidden_states
        return [self._as_map(states, images, output) for states in (*earlier[1:-1], output.last_hidden_state)]

    def _pooled_and_tokens(self, inputs: Tensor) -> Features:
        output = self._run(inputs, output_hidden_states=True)
        return Features.of_map(self._pool(output), self._as_map(output.last_hidden_state, inputs, output))

    def _as_map(self, states: Tensor, images: Tensor, output: Any) -> Tensor:
        if states.ndim == 4:
            return states
        stages = output.get("reshaped_hidden_states")  # of Swin and its like, whose grid shrinks
        rows, columns = stages[-1].shape[2:] if stages else self.grid(images)
        return states[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))


class TransformersViT(VisionTransformer, Transformers):
    def __init__(self, net: nn.Module, pooling: ImagePooling | None) -> None:
        super().__init__(net, pooling)
        self.patching = Patching(self.patch_layer.stride[0], self.patch_layer.stride[1])
        self.hook_into(self.patch_layer, rotary=self.net.config.model_type == "dinov3_vit")

    @property
    def token_width(self) -> int:
        return self.net.config.hidden_size

    def _own_mask_token(self) -> nn.Parameter | None:
        return getattr(getattr(self.net, "embeddings", None), "mask_token", None)

    def _encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self._run(images)
        return self._pool(output), output.last_hidden_state


def wrap(net: Any, pooling: ImagePooling | None) -> Transformers:
    if hasattr(net.config, "mask_ratio"):
        net.config.mask_ratio = 0.0  # MAE would hide random patches at every call
    pooler = getattr(net, "pooler", None)
    if pooling is None and pooler is not None and list(pooler.parameters()):
        net.pooler = None  # BEiT's, which files without a pooling do not hold
    family = FAMILIES.get(net.config.model_type)
    return TransformersViT(net, pooling) if family and family.is_plain_vit else Transformers(net, pooling)


def from_pretrained(repository: str, options: Mapping[str, Any]) -> Transformers:
    config = hugging_face.read_config(repository, options)
    family = FAMILIES.get(config["model_type"])
    if family is None:
        raise UserError(
            f"{repository} is a {config['model_type']} model, whose image features viewmill cannot read. "
            f"Of transformers' models, it reads {', '.join(sorted(FAMILIES))}."
        )
    has_head = config.get("vision_use_head", True)  # SigLIP's attention pooling is optional
    return wrap(hugging_face.from_pretrained(repository, config), family.pooling if has_head else "mean")
