"""Crop boxes. The plan draws a rule for each view; the box follows once the picture's size is known."""

import math

import numpy as np
from numpy.typing import NDArray

from ...common.jit import brief_kernel, exact_kernel
from .views import View

TRIES = 10
# A rule holds TRIES areas, TRIES aspect ratios, and then:
ACROSS, DOWN, NARROWEST, WIDEST, CENTRE_SHARE, RESIZED, SIZE, RULE_LENGTH = range(2 * TRIES, 2 * TRIES + 8)
DRAWS = 2 * TRIES + 2


def random_rules(view: View, draws: NDArray[np.float32]) -> NDArray[np.float32]:
    """Turn (..., DRAWS) uniform numbers into rules for the random resized crop."""
    rules = np.empty((*draws.shape[:-1], RULE_LENGTH), np.float32)
    least, most = view.area
    narrowest, widest = view.aspect
    rules[..., :TRIES] = least + (most - least) * draws[..., :TRIES]
    rules[..., TRIES:ACROSS] = narrowest * (widest / narrowest) ** draws[..., TRIES:ACROSS]
    rules[..., ACROSS:NARROWEST] = draws[..., ACROSS:NARROWEST]
    rules[..., NARROWEST:] = narrowest, widest, 1, 0, 0
    return rules


def centre_rule(share: float, size: int = 0) -> NDArray[np.float32]:
    """The centred square that covers `share` of the shorter side. No try fits, as each has no area.

    Given the view's `size`, it is exactly what torchvision's `Resize(size // share)` and `CenterCrop(size)` show.
    """
    rule = np.ones(RULE_LENGTH, np.float32)
    rule[:TRIES] = 0
    rule[CENTRE_SHARE] = share
    rule[RESIZED] = math.floor(size / share)
    rule[SIZE] = size
    return rule


@brief_kernel
def _resized_centre(side: int, shorter: int, resized: int, size: int) -> tuple[float, float]:
    """The start and length, along one side, of the centre that is cropped after a resize to whole pixels."""
    resized_side = resized * side // shorter
    scale = side / resized_side
    return round((resized_side - size) / 2) * scale, size * scale


@brief_kernel
def crop_boxes(rules: NDArray[np.float32], height: int, width: int) -> NDArray[np.float32]:
    """(left, top, width, height) for each view of one picture."""
    boxes = np.empty((len(rules), 4), np.float32)
    for view, rule in enumerate(rules):
        if rule[SIZE]:
            shorter = min(height, width)
            boxes[view, 0], boxes[view, 2] = _resized_centre(width, shorter, int(rule[RESIZED]), int(rule[SIZE]))
            boxes[view, 1], boxes[view, 3] = _resized_centre(height, shorter, int(rule[RESIZED]), int(rule[SIZE]))
            continue
        for attempt in range(TRIES):
            area = rule[attempt] * height * width
            aspect = rule[TRIES + attempt]
            wide = round(np.sqrt(area * aspect))
            high = round(np.sqrt(area / aspect))
            if 0 < wide <= width and 0 < high <= height:
                left = int(rule[ACROSS] * (width - wide + 1))
                top = int(rule[DOWN] * (height - high + 1))
                break
        else:
            wide = max(1, round(min(width, height * rule[WIDEST]) * rule[CENTRE_SHARE]))
            high = max(1, round(min(height, width / rule[NARROWEST]) * rule[CENTRE_SHARE]))
            left = (width - wide) // 2
            top = (height - high) // 2
        boxes[view, 0] = left
        boxes[view, 1] = top
        boxes[view, 2] = wide
        boxes[view, 3] = high
    return boxes


@exact_kernel
def batch_boxes(rules: NDArray[np.float32], shapes: NDArray[np.int64]) -> NDArray[np.float32]:
    """(images, views, 4), for pictures whose (height, width) are all known."""
    boxes = np.empty((len(rules), rules.shape[1], 4), np.float32)
    for image in range(len(rules)):
        boxes[image] = crop_boxes(rules[image], shapes[image, 0], shapes[image, 1])
    return boxes


@brief_kernel
def allowed_reduction(boxes: NDArray[np.float32], sizes: NDArray[np.int64]) -> float:
    """How far a picture can shrink before one of its boxes has fewer pixels than its view."""
    least = np.inf
    for view in range(len(boxes)):
        least = min(least, boxes[view, 2] / sizes[view], boxes[view, 3] / sizes[view])
    return least
