"""Draws the tutorial's images, of which only a few have labels: python draw_parts.py FOLDER"""

import math
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 64
DRAWN_SIDE = 4 * SIDE  # shrinking the drawing smooths its edges
# The outline of each part, as radii at equal angles, and the radius of its hole.
PARTS = {
    "gear": ([1, 1, 0.75, 0.75] * 9, 0.25),
    "nut": ([1] * 6, 0.5),
    "plate": ([1] * 4, 0.3),
    "rotor": ([1, 1, 0.3, 0.3] * 3, 0.12),
    "saw": ([1, 0.8, 0.85] * 12, 0.12),
    "washer": ([0.9] * 48, 0.5),
}
IMAGES_OF_EACH_PART = {"train/{part}": 10, "train/unlabelled": 200, "test/{part}": 50}


def draw(part: str) -> Image.Image:
    colours = [tuple(random.choices(range(256), k=3)) for _ in range(7)]
    picture = Image.new("RGB", (DRAWN_SIDE, DRAWN_SIDE), colours[0])
    pen = ImageDraw.Draw(picture)
    for colour in colours[2:]:
        pen.line(random.choices(range(DRAWN_SIDE), k=4), colour, width=5)

    radii, hole = PARTS[part]
    size = DRAWN_SIDE * random.uniform(0.28, 0.42)
    x = random.uniform(size, DRAWN_SIDE - size)
    y = random.uniform(size, DRAWN_SIDE - size)
    turn = random.uniform(0, math.tau)
    outline = []
    for corner, radius in enumerate(radii):
        angle = turn + math.tau * corner / len(radii)
        outline.append((x + size * radius * math.cos(angle), y + size * radius * math.sin(angle)))
    pen.polygon(outline, colours[1], outline="black", width=3)
    pen.circle((x, y), size * hole, colours[0], outline="black", width=3)
    return picture.reduce(DRAWN_SIDE // SIDE)


random.seed(0)
for pattern, count in IMAGES_OF_EACH_PART.items():
    for part in PARTS:
        folder = Path(sys.argv[1], pattern.format(part=part))
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            draw(part).save(folder / f"{part}-{number}.png")
