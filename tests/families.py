"""Tiny random models of timm's and transformers' families, saved as their own libraries save them."""

import json

import timm
import torch

SIZE = 32
_VIT = {"img_size": SIZE, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
# A name → timm's model and its arguments.
TIMM = {
    "vit": ("vit_tiny_patch16_224", _VIT),
    "vit-no-class-token": ("vit_base_patch16_gap_224", _VIT),
    "vit-registers": ("vit_small_patch14_reg4_dinov2", _VIT),
    "deit-distilled": ("deit_tiny_distilled_patch16_224", _VIT),
    "clip": ("vit_base_patch16_clip_224", _VIT),
    "siglip": ("vit_base_patch16_siglip_224", _VIT),
    "eva02": ("eva02_tiny_patch14_224", _VIT),
    "beit": ("beit_base_patch16_224", _VIT),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": SIZE, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    ),
    "convnext": ("convnext_atto", {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16]}),
    "resnet": ("test_resnet", {}),
    "efficientnet": ("test_efficientnet", {}),
}

_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_PATCHES = {"image_size": SIZE, "patch_size": 8, **_LAYERS}
_TEXT = {**_LAYERS, "vocab_size": 10, "bos_token_id": 0, "eos_token_id": 1}
_WINDOWS = {"image_size": SIZE, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_BOTH = {"vision_config": _PATCHES, "text_config": _TEXT}
_CONVNEXT = {**_STAGES, "num_stages": 2}
_MOBILE = {"depth_multiplier": 0.05, "finegrained_output": False}
_PYRAMID = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "sr_ratios": [1] * 4}
# A model's type → its config.
TRANSFORMERS = {
    **dict.fromkeys(("vit", "deit", "vit_mae", "vit_msn", "ijepa", "beit"), _PATCHES),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), _PATCHES),
    "dinov3_vit": {**_PATCHES, "num_register_tokens": 2},
    **dict.fromkeys(("clip", "siglip"), _BOTH),
    **dict.fromkeys(("swin", "swinv2"), _WINDOWS),
    "focalnet": {"image_size": SIZE, "embed_dim": 8, "depths": [1, 1], "hidden_sizes": [16, 16]},
    **dict.fromkeys(("convnext", "convnextv2"), _CONVNEXT),
    "resnet": {**_STAGES, "embedding_size": 8},
    "regnet": {**_STAGES, "embedding_size": 8, "groups_width": 8},
    "bit": {"hidden_sizes": [32, 32], "depths": [1, 1], "embedding_size": 8, "num_groups": 2},
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), _MOBILE),
    **dict.fromkeys(("segformer", "pvt_v2"), _PYRAMID),
}


def _randomised(model):
    """Fresh norms, layer scales and class tokens are so plain that they would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_timm(name, folder):
    torch.manual_seed(0)
    architecture, arguments = TIMM[name]
    overlay = {"input_size": (3, SIZE, SIZE)}
    model = _randomised(timm.create_model(architecture, num_classes=5, pretrained_cfg_overlay=overlay, **arguments))
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def save_transformers(kind, folder, config=None):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config or TRANSFORMERS[kind])
    model = _randomised(transformers.AutoModel.from_config(config))
    model.save_pretrained(folder)
    card = {"size": {"height": SIZE, "width": SIZE}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(card))
    return getattr(model, "vision_model", model)
