"""Detection: fine-tune torchvision's Faster R-CNN, or Mask R-CNN where there are masks, and score as COCO does."""

from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from ..common.errors import UserError
from ..models.backbone import Backbone
from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from ..models.memory import autocasting
from ..models.norms import freeze_batch_norms
from . import intervals
from .annotations import Annotated, CocoObject
from .average_precision import coco_mask, is_counted, mean_average_precision
from .dense import read_picture
from .features import fastest_dtype
from .intervals import Result
from .supervised import fit, shuffled, trainable_copy

STRIDES = (4, 8, 16, 32)
LEVELS = [str(stride) for stride in STRIDES]
BATCH = 2
HEAD_RATE = 5e-4
REGIONS = 128


class Pyramid(nn.Module):
    """The backbone's last four maps at strides 4 to 32. Those of other strides, such as a ViT's, are resampled."""

    def __init__(self, backbone: Backbone, example: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.backbone = backbone
        self.out_channels = min(max(backbone.width // 4, 64), 256)
        with evaluating(backbone):
            self.fpn = FeaturePyramidNetwork([level.shape[1] for level in self._levels(example)], self.out_channels)

    def _levels(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone.maps(images)
        sizes = [[side // stride for side in images.shape[2:]] for stride in STRIDES]
        chosen = ([maps[0]] * len(STRIDES) + maps)[-len(STRIDES) :]
        return [
            each if list(each.shape[2:]) == size else F.interpolate(each, size, mode="bilinear")
            for each, size in zip(chosen, sizes, strict=True)
        ]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        with autocasting(images.device, self._dtype):
            levels = self._levels(images.contiguous(memory_format=torch.channels_last))
            merged = self.fpn(OrderedDict(zip(LEVELS, levels, strict=True)))
        return {name: level.float() for name, level in merged.items()}  # bfloat16 would misplace boxes by pixels


def build_detector(encoder: ImageEncoder, classes: int, masks: bool, size: int, device: torch.device) -> nn.Module:
    """It normalises as the backbone was trained to expect, and keeps the backbone's batch-norm statistics."""
    backbone = trainable_copy(encoder, device).backbone
    preprocessing = encoder.preprocessing
    anchors = tuple((4 * stride, 8 * stride) for stride in STRIDES)
    example = torch.zeros(1, preprocessing.format.channels, 224, 224, device=device)
    detector = (MaskRCNN if masks else FasterRCNN)(
        Pyramid(backbone, example, fastest_dtype(encoder, device)),
        classes + 1,
        min_size=size,
        max_size=size * 5 // 3,
        image_mean=preprocessing.statistics.mean,
        image_std=preprocessing.statistics.std,
        rpn_anchor_generator=AnchorGenerator(anchors, ((0.5, 1.0, 2.0),) * len(anchors)),
        box_roi_pool=MultiScaleRoIAlign(LEVELS, 7, 2),
        box_batch_size_per_image=REGIONS,
        rpn_pre_nms_top_n_train=1000,
        rpn_post_nms_top_n_test=300,
        **({"mask_roi_pool": MultiScaleRoIAlign(LEVELS, 14, 2)} if masks else {}),
    )
    detector.to(device).train()
    freeze_batch_norms(backbone)
    return detector


def as_annotated(annotated: Annotated, encoder: ImageEncoder, device: torch.device) -> Tensor:
    """The picture, turned back to the way it lay when its objects were marked."""
    picture = read_picture(annotated.path, encoder, device)
    orientation = annotated.ignored_orientation
    if orientation in (3, 4, 7, 8):
        picture = picture.flip(1)
    if orientation in (2, 3, 6, 7):
        picture = picture.flip(2)
    return picture.transpose(1, 2) if orientation > 4 else picture


def _drawn_mask(found: CocoObject, height: int, width: int) -> NDArray[np.uint8]:
    mask = found["segmentation"]
    if isinstance(mask, list):  # polygons
        mask = coco_mask.merge(coco_mask.frPyObjects(mask, height, width))
    elif isinstance(mask["counts"], list):  # run lengths that are not yet compressed
        mask = coco_mask.frPyObjects(mask, height, width)
    return coco_mask.decode(mask)


def _target(
    objects: list[CocoObject], picture: Tensor, numbers: dict[str, int], masks: bool, flip: bool
) -> dict[str, Tensor]:
    objects = list(filter(is_counted, objects))
    _, height, width = picture.shape
    boxes = picture.new_tensor([found["bbox"] for found in objects]).view(-1, 4)
    if flip:
        boxes[:, 0] = width - boxes[:, 0] - boxes[:, 2]
    boxes[:, 2:] += boxes[:, :2]
    labels = picture.new_tensor([numbers[found["name"]] for found in objects]).long()
    target = {"boxes": boxes, "labels": labels}
    if masks:
        drawn = np.array([_drawn_mask(found, height, width) for found in objects], np.uint8)
        stacked = torch.from_numpy(drawn.reshape(-1, height, width)).to(picture.device)
        target["masks"] = stacked.flip(2) if flip else stacked
    return target


def _detections(output: dict[str, Tensor], image: int) -> list[CocoObject]:
    corners = output["boxes"]
    boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1)
    rows = zip(boxes.tolist(), output["labels"].tolist(), output["scores"].tolist(), strict=True)
    found = [{"image_id": image, "bbox": box, "category_id": label, "score": score} for box, label, score in rows]
    for each, mask in zip(found, output.get("masks", ()), strict=False):
        inside = (mask[0] > 0.5).byte().cpu().numpy()
        each["segmentation"] = coco_mask.encode(np.asfortranarray(inside))
    return found


def detect(
    encoder: ImageEncoder,
    train: list[Annotated],
    val: list[Annotated],
    device: torch.device,
    epochs: int = 12,
    size: int = 480,
    lr: float = 1e-4,
) -> Result:
    """`size` is the pictures' shorter side, and `lr` the backbone's rate."""
    if not any(is_counted(found) for picture in val for found in picture.objects):
        raise UserError("There is no score: the validation pictures hold no objects but crowds and difficult ones.")
    everything = [found for picture in train + val for found in picture.objects]
    names = sorted({found["name"] for found in everything})
    numbers = {name: number for number, name in enumerate(names, 1)}
    masks = all(found.get("segmentation") for found in everything)
    torch.manual_seed(0)
    detector = build_detector(encoder, len(numbers), masks, size, device)

    def loss(ids: NDArray[np.int64]) -> Tensor:
        pictures = []
        targets = []
        for index, flip in zip(ids, (torch.rand(len(ids)) < 0.5).tolist(), strict=True):
            picture = as_annotated(train[index], encoder, device)
            pictures.append(picture.flip(2) if flip else picture)
            targets.append(_target(train[index].objects, picture, numbers, masks, flip))
        losses = detector(pictures, targets)
        return torch.stack(list(losses.values())).sum()

    transferred = set(detector.get_submodule("backbone.backbone").parameters())
    groups = [
        {"params": [each for each in detector.parameters() if each in transferred], "lr": lr},
        {"params": [each for each in detector.parameters() if each not in transferred], "lr": HEAD_RATE},
    ]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    steps = max(epochs * len(train) // BATCH, 1)
    fit(optimiser, loss, shuffled(len(train), BATCH, steps), steps, "detecting")

    sizes = []
    found = []
    with evaluating(detector):
        for image, annotated in enumerate(val):
            picture = as_annotated(annotated, encoder, device)
            sizes.append((picture.shape[1], picture.shape[2]))
            found += _detections(detector([picture])[0], image)
    scores = mean_average_precision(val, sizes, found, numbers, "bbox")
    if masks:
        mask_scores = mean_average_precision(val, sizes, found, numbers, "segm")
        scores |= {f"mask_{name}": score for name, score in mask_scores.items()}
    return {**intervals.entries(scores), "detector": "Mask R-CNN" if masks else "Faster R-CNN"}
