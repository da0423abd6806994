"""A picture of a recipe's views, with captions that say what was done to each."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ..common.progress import printable
from ..pipelines.images import colours
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.views import View
from ..pipelines.order import Order
from .pictures import GAP, SMALLEST_CELL, displayable, enlarged, zoom_for

FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf")  # Pillow's own lacks most alphabets
FONT_SIZE = 10
LINE_HEIGHT = 13
BACKGROUND = "#eeeeee"  # so that white images have edges


class Cell(NamedTuple):
    picture: Image.Image | None
    caption: str


def view_sheet(feed: ImageFeed, order: Order, view_names: Sequence[str]) -> Image.Image:
    """The views of a run's first step: a row for each image, which begins with the image as evaluation sees it."""
    (batch,) = feed.batches(order, [0])
    assert batch.boxes is not None
    ids = batch.ids.cpu().numpy()
    plain = ImageFeed.for_evaluation(feed.source, feed.preprocessing, feed.device)
    ((_, centres),) = plain.centres(len(ids), ids)
    columns = [displayable(view, feed.preprocessing) for view in (*centres.views, *batch.views)]
    zoom = zoom_for(columns)
    areas = batch.boxes[..., 2:].prod(-1).numpy()
    changes = feed.plan(order, 0).colours

    headings = ["evaluation crop"]
    for name, view in zip(view_names, feed.views, strict=True):
        headings += [_heading(name, view)] * view.count
    rows = [[Cell(None, heading) for heading in headings]]
    for place, image in enumerate(ids.tolist()):
        captions = [feed.source.name(image), *map(describe_view, areas[:, place], changes[:, place])]
        pictures = [enlarged(column[place], zoom) for column in columns]
        rows.append(list(map(Cell, pictures, captions)))
    return _draw(rows, [max(column.shape[2] * zoom, SMALLEST_CELL) for column in columns])


def _heading(name: str, view: View) -> str:
    height, width = view.shape
    return ", ".join([f"views.{name}", f"{height}×{width}", *(f"then {step}" for step in view.kornia)])


def describe_view(area: float, row: NDArray[np.float32]) -> str:
    """Under the recipe's names. `row` is the view's row of `colours`, and `area` the share that its crop covers."""
    operations = row[colours.OPERATIONS : colours.AMOUNTS]
    is_grey = (operations == colours.SATURATION) & (row[colours.AMOUNTS :] == 0)
    steps = {
        "flip": row[colours.FLIP],
        "vertical_flip": row[colours.VERTICAL_FLIP],
        f"turn {90 * row[colours.TURNS]:.0f}°": row[colours.TURNS],
        "jitter": (operations[~is_grey] != colours.NOTHING).any(),
        "grey": is_grey.any(),
        f"blur {row[colours.SIGMA]:.1f}": row[colours.SIGMA],
        "solarise": row[colours.SOLARISE],
    }
    return ", ".join([f"area {area:.0%}", *(step for step, is_applied in steps.items() if is_applied)])


def _draw(rows: list[list[Cell]], widths: list[int]) -> Image.Image:
    font = ImageFont.truetype(FONT, FONT_SIZE)
    lefts = np.cumsum([GAP, *(width + 2 * GAP for width in widths)]).tolist()
    pictures = []
    lines = []
    top = GAP
    for row in rows:
        bottom = top
        for (picture, caption), left, width in zip(row, lefts, widths, strict=False):
            y = top
            if picture:
                pictures.append((picture, (left, top)))
                y += picture.height + 1
            for line in textwrap.wrap(printable(caption), int(width / font.getlength("m"))):
                lines.append(((left, y), line))
                y += LINE_HEIGHT
            bottom = max(bottom, y)
        top = bottom + 2 * GAP

    sheet = Image.new("RGB", (lefts[-1] - GAP, top - GAP), BACKGROUND)
    for picture, corner in pictures:
        sheet.paste(picture, corner)
    pen = ImageDraw.Draw(sheet)
    for corner, line in lines:
        pen.text(corner, line, "black", font)
    return sheet
