"""DINO and DINOv2 from lightly's parts, on a timm ViT, with a recipe's settings and every usual speed-up."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.utils import update_momentum
from lightly.transforms import DINOTransform
from timm.layers import Attention
from torch import Tensor, nn

import harness
import peers
from viewmill.engine.launch import DTYPES, choose_precision
from viewmill.models import vision
from viewmill.models.memory import autocasting
from viewmill.pipelines.images.masks import block_masks


def global_size(config: Any) -> int:
    return next(iter(config.views.values())).size


def transform(config: Any) -> DINOTransform:
    local = config.views["local"]
    return DINOTransform(global_size(config), local_crop_size=local.size, n_local_views=local.count)


class LightlyDINO:
    """Crops of one size share a pass, and only masked tokens enter the head. The masks are drawn once, untimed."""

    def __init__(self, config: Any, fused_attention: bool = True, compiled: bool = False) -> None:
        method = config.method
        device = harness.device()
        architecture = vision.choose_architecture(config.backbone, 3, global_size(config), config.backbone_options)
        vit = vision.build_network("timm", architecture.name.removeprefix(vision.TIMM), 3, architecture.options)
        for layer in vit.modules():
            if isinstance(layer, Attention):
                layer.fused_attn = fused_attention
        head = DINOv2ProjectionHead(vit.embed_dim, method.hidden, method.width, method.prototypes)
        head.last_layer.weight_g.requires_grad_(False)
        head.last_layer.weight = head.last_layer.weight.detach()  # so that it can be copied
        self.student = nn.ModuleList([MaskedVisionTransformerTIMM(vit, pos_embed_initialization="skip"), head]).to(
            device
        )
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        self._encode = torch.compile(_encode, dynamic=False) if compiled else _encode
        self.losses = nn.ModuleList([DINOLoss(method.prototypes), IBOTPatchLoss(method.prototypes)]).to(device)
        self._koleo = KoLeoLoss()
        self._optimiser = torch.optim.AdamW(self.student.parameters(), 1e-4, fused=True)
        self._images = config.batch_size
        self._dtype = DTYPES[choose_precision("auto")]
        self.mask: Tensor | None = None
        if method.name == "dinov2":
            grid = vit.patch_embed.grid_size
            masks = block_masks(0, torch.arange(self._images).numpy(), self._images, grid, method.mask_ratio)
            self.mask = torch.from_numpy(masks.mask).to(device)

    def step(self, stacks: Sequence[Tensor]) -> None:
        with autocasting(harness.device(), self._dtype):
            loss = self._loss(*stacks)
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.student.parameters(), 3.0)
        self._optimiser.step()
        update_momentum(self.student, self.teacher, 0.996)

    def _loss(self, global_crops: Tensor, local_crops: Tensor) -> Tensor:
        backbone, head = self.student
        teacher_backbone, teacher_head = self.teacher
        with_class_token = None if self.mask is None else nn.functional.pad(self.mask, (1, 0))
        tokens = self._encode(backbone, global_crops, with_class_token)
        classes = torch.cat([tokens[:, 0], self._encode(backbone, local_crops, None)[:, 0]])
        with torch.no_grad():
            teacher_tokens = self._encode(teacher_backbone, global_crops, None)
        if with_class_token is None:
            return self.distil(head(classes), teacher_head(teacher_tokens[:, 0]))
        student = head(torch.cat([classes, tokens[with_class_token]]))
        teacher = teacher_head(torch.cat([teacher_tokens[:, 0], teacher_tokens[with_class_token]]))
        return self.distil(student, teacher) + 0.1 * sum(map(self._koleo, tokens[:, 0].chunk(2)))

    def distil(self, student: Tensor, teacher: Tensor) -> Tensor:
        """From the logits of the class tokens, and then those of the masked patches."""
        dino, ibot = self.losses
        patches = len(teacher) - 2 * self._images
        student_classes, student_patches = student.split([len(student) - patches, patches])
        teacher_classes, teacher_patches = teacher.split([len(teacher) - patches, patches])
        loss = dino(teacher_classes.chunk(2), student_classes.split(self._images))
        return loss if self.mask is None else loss + ibot(teacher_patches, student_patches, self.mask[:, None])


def _encode(backbone: MaskedVisionTransformerTIMM, images: Tensor, mask: Tensor | None) -> Tensor:
    return backbone.encode(images, mask=mask)


def lightly_loop(config: Any, files: list[str], compiled: bool, tick: harness.Tick) -> None:
    model = LightlyDINO(config, compiled=compiled)
    views_of = transform(config)
    for views in peers.epochs(peers.Job(files, [], config.batch_size), lambda file: views_of(peers.open_rgb(file))):
        model.step([torch.cat(views[:2]), torch.cat(views[2:])])
        tick(config.batch_size)
