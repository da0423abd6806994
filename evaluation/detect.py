"""Detection: fine-tune torchvision's Faster R-CNN, or Mask R-CNN where there are masks, and score as COCO does."""

import contextlib
import io
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from ..common.errors import import_extra
from ..models.backbone import Backbone
from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from ..models.norms import freeze_batch_norms
from .annotations import Annotated
from .dense import read_picture
from .supervised import fit, shuffled, trainable_copy

INSTALL = "pip install pycocotools"
coco, coco_eval, coco_mask = (import_extra(f"pycocotools.{part}", INSTALL) for part in ("coco", "cocoeval", "mask"))
STRIDES = (4, 8, 16, 32)
LEVELS = [str(stride) for stride in STRIDES]
BATCH, HEAD_RATE, REGIONS = 2, 5e-4, 128


class Pyramid(nn.Module):
    """The backbone's last four maps at strides 4 to 32. Those of other strides, such as a ViT's, are resampled."""

    def __init__(self, backbone: Backbone, example: Tensor) -> None:
        super().__init__()
        self.backbone, self.out_channels = backbone, min(max(backbone.width // 4, 64), 256)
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
        return self.fpn(
            OrderedDict(zip(LEVELS, self._levels(images.contiguous(memory_format=torch.channels_last)), strict=True))
        )


def build_detector(encoder: ImageEncoder, classes: int, masks: bool, size: int, device: torch.device) -> nn.Module:
    """It normalises as the backbone was trained to expect, and keeps the backbone's batch-norm statistics."""
    backbone, preprocessing = trainable_copy(encoder, device).backbone, encoder.preprocessing
    anchors = tuple((4 * stride, 8 * stride) for stride in STRIDES)
    detector = (MaskRCNN if masks else FasterRCNN)(
        Pyramid(backbone, torch.zeros(1, preprocessing.format.channels, 224, 224, device=device)),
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


def _encoded_mask(segmentation: Any, height: int, width: int) -> dict[str, Any]:
    if isinstance(segmentation, list):  # polygons
        return coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    return (
        coco_mask.frPyObjects(segmentation, height, width) if isinstance(segmentation["counts"], list) else segmentation
    )


def _target(
    objects: list[dict[str, Any]], picture: Tensor, numbers: dict[str, int], masks: bool, flip: bool
) -> dict[str, Tensor]:
    objects, (_, height, width) = [found for found in objects if not found["iscrowd"]], picture.shape
    boxes = picture.new_tensor([found["bbox"] for found in objects]).view(-1, 4)
    if flip:
        boxes[:, 0] = width - boxes[:, 0] - boxes[:, 2]
    boxes[:, 2:] += boxes[:, :2]
    target = {"boxes": boxes, "labels": picture.new_tensor([numbers[found["name"]] for found in objects]).long()}
    if masks:
        drawn = np.array(
            [coco_mask.decode(_encoded_mask(found["segmentation"], height, width)) for found in objects], np.uint8
        )
        target["masks"] = (
            torch.from_numpy(drawn.reshape(-1, height, width)).to(picture.device).flip([2] if flip else [])
        )
    return target


def mean_average_precision(
    truth: list[Annotated],
    sizes: list[tuple[int, int]],
    found: list[dict[str, Any]],
    numbers: dict[str, int],
    kind: str,
) -> dict[str, float]:
    """In percent, over IoU thresholds 0.5 to 0.95, and at 0.5 and 0.75. `kind` is bbox or segm."""
    if not found:
        return {"map": 0.0, "map50": 0.0, "map75": 0.0}
    objects = [
        {"area": each["bbox"][2] * each["bbox"][3], **each, "image_id": image, "category_id": numbers[each["name"]]}
        for image, picture in enumerate(truth)
        for each in picture.objects
    ]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools narrates
        wanted = coco.COCO()
        wanted.dataset = {
            "info": {},
            "images": [{"id": image, "height": height, "width": width} for image, (height, width) in enumerate(sizes)],
            "categories": [{"id": number} for number in numbers.values()],
            "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
        }
        wanted.createIndex()
        scoring = coco_eval.COCOeval(wanted, wanted.loadRes(found), kind)
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return dict(zip(("map", "map50", "map75"), (100 * scoring.stats[:3]).tolist(), strict=True))


def _detections(output: dict[str, Tensor], image: int) -> list[dict[str, Any]]:
    boxes = torch.cat([output["boxes"][:, :2], output["boxes"][:, 2:] - output["boxes"][:, :2]], 1)
    rows = zip(boxes.tolist(), output["labels"].tolist(), output["scores"].tolist(), strict=True)
    found = [{"image_id": image, "bbox": box, "category_id": label, "score": score} for box, label, score in rows]
    for each, mask in zip(found, output.get("masks", ()), strict=False):
        each["segmentation"] = coco_mask.encode(np.asfortranarray((mask[0] > 0.5).byte().cpu().numpy()))
    return found


def detect(
    encoder: ImageEncoder,
    train: list[Annotated],
    val: list[Annotated],
    device: torch.device,
    epochs: int = 12,
    size: int = 480,
    lr: float = 1e-4,
) -> dict[str, Any]:
    """`size` is the pictures' shorter side, and `lr` the backbone's rate."""
    everything = [found for picture in train + val for found in picture.objects]
    numbers = {name: number for number, name in enumerate(sorted({found["name"] for found in everything}), 1)}
    masks = all(found.get("segmentation") for found in everything)
    torch.manual_seed(0)
    detector: Any = build_detector(encoder, len(numbers), masks, size, device)

    def loss(ids: Any) -> Tensor:
        pictures, targets = [], []
        for index, flip in zip(ids, (torch.rand(len(ids)) < 0.5).tolist(), strict=True):
            pictures.append(read_picture(train[index].path, encoder, device).flip([2] if flip else []))
            targets.append(_target(train[index].objects, pictures[-1], numbers, masks, flip))
        return torch.stack(list(detector(pictures, targets).values())).sum()

    transferred = set(detector.backbone.backbone.parameters())
    groups = [
        {"params": [each for each in detector.parameters() if (each in transferred) == old], "lr": rate}
        for old, rate in ((True, lr), (False, HEAD_RATE))
    ]
    steps = max(epochs * len(train) // BATCH, 1)
    fit(
        torch.optim.AdamW(groups, weight_decay=0.05, fused=True),
        loss,
        shuffled(len(train), BATCH, steps),
        steps,
        "detecting",
    )

    sizes, found = [], []
    with evaluating(detector):
        for image, annotated in enumerate(val):
            picture = read_picture(annotated.path, encoder, device)
            sizes.append((picture.shape[1], picture.shape[2]))
            found += _detections(detector([picture])[0], image)
    scores: dict[str, Any] = mean_average_precision(val, sizes, found, numbers, "bbox")
    if masks:
        scores |= {
            f"mask_{name}": value for name, value in mean_average_precision(val, sizes, found, numbers, "segm").items()
        }
    return scores | {"detector": "Mask R-CNN" if masks else "Faster R-CNN"}
