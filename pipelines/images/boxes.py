"""Crop boxes. The plan draws a rule for each view; the box follows once the picture's size is known."""

import math

import numpy as np
from numpy.typing import NDArray

from ...common.jit import brief_kernel, exact_kernel
from .views import Shape, View

TRIES = 10
# A rule holds TRIES areas, TRIES aspect ratios, and then:
ACROSS, DOWN, NARROWEST, WIDEST, CENTRE_SHARE = range(2 * TRIES, 2 * TRIES + 5)
# And, for a centre that is cropped after a resize, the view's sides and the least sides of the resized picture:
HEIGHT, WIDTH, RESIZED_HEIGHT, RESIZED_WIDTH, RULE_LENGTH = range(CENTRE_SHARE + 1, CENTRE_SHARE + 6)
ANY_ASPECT = 2.0**31  # no picture is wider than this, for its height
DRAWS = 2 * TRIES + 2


def random_rules(view: View, draws: NDArray[np.float32]) -> NDArray[np.float32]:
    """Turn (..., DRAWS) uniform numbers into rules for the random resized crop."""
    rules = np.empty((*draws.shape[:-1], RULE_LENGTH), np.float32)
    least, most = view.area
    height, width = view.shape
    narrowest, widest = (aspect * (width / height) for aspect in view.aspect)
    rules[..., :TRIES] = least + (most - least) * draws[..., :TRIES]
    rules[..., TRIES:ACROSS] = narrowest * (widest / narrowest) ** draws[..., TRIES:ACROSS]
    rules[..., ACROSS:NARROWEST] = draws[..., ACROSS:NARROWEST]
    rules[..., NARROWEST:] = narrowest, widest, 1, 0, 0, 0, 0
    return rules


def _fixed_rule(narrowest: float, widest: float, share: float) -> NDArray[np.float32]:
    """No try fits, as each has no area. That leaves `share` of the largest centred box of such an aspect ratio."""
    rule = np.zeros(RULE_LENGTH, np.float32)
    rule[TRIES:ACROSS] = 1
    rule[NARROWEST:HEIGHT] = narrowest, widest, share
    return rule


def whole_rule() -> NDArray[np.float32]:
    return _fixed_rule(1 / ANY_ASPECT, ANY_ASPECT, 1)


def centre_rule(share: float, shape: Shape, resizes_first: bool) -> NDArray[np.float32]:
    """The centred box with the view's proportions, whose sides are `share` of the largest that fits.

    With `resizes_first`, a square is exactly what torchvision's `Resize(size // share)` and `CenterCrop(size)` show.
    """
    height, width = shape
    rule = _fixed_rule(width / height, width / height, share)
    if resizes_first:
        rule[HEIGHT:] = height, width, math.floor(height / share), math.floor(width / share)
    return rule


@brief_kernel
def _resized_centre(side: int, tighter: int, resized: int, size: int) -> tuple[float, float]:
    """The start and length, along one side, of the centre that is cropped after a resize to whole pixels.

    The resize takes the picture's `tighter` side to the length `resized`.
    """
    resized_side = resized * side // tighter
    scale = side / resized_side
    return round((resized_side - size) / 2) * scale, size * scale


@brief_kernel
def crop_boxes(rules: NDArray[np.float32], height: int, width: int) -> NDArray[np.float32]:
    """(left, top, width, height) for each view of one picture."""
    boxes = np.empty((len(rules), 4), np.float32)
    for view, rule in enumerate(rules):
        if rule[HEIGHT]:
            has_spare_width = int(rule[RESIZED_HEIGHT]) * width >= int(rule[RESIZED_WIDTH]) * height
            tighter = height if has_spare_width else width
            resized = int(rule[RESIZED_HEIGHT if has_spare_width else RESIZED_WIDTH])
            boxes[view, 0], boxes[view, 2] = _resized_centre(width, tighter, resized, int(rule[WIDTH]))
            boxes[view, 1], boxes[view, 3] = _resized_centre(height, tighter, resized, int(rule[HEIGHT]))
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
def allowed_reduction(boxes: NDArray[np.float32], shapes: NDArray[np.int64]) -> float:
    """How far a picture can shrink before one of its boxes has fewer pixels than its view's (height, width)."""
    least = np.inf
    for view in range(len(boxes)):
        least = min(least, boxes[view, 2] / shapes[view, 1], boxes[view, 3] / shapes[view, 0])
    return least


@brief_kernel
def rows_needed(boxes: NDArray[np.float32], shapes: NDArray[np.int64], reduction: int) -> int:
    """Of the full-size picture, from its top, if it is decoded at up to this reduction."""
    lowest = 0.0
    for view in range(len(boxes)):
        top = boxes[view, 1]
        height = boxes[view, 3]
        lowest = max(lowest, top + height + height / shapes[view, 0] / 2)  # the filter reaches beyond the box
    return math.ceil(lowest) + 4 * reduction  # and so does the decoder's own, which upsamples the chroma
