"""The captions of `viewmill views` say what the pixels show, and progress lines give no wild forecast."""

import numpy as np
import pytest
from PIL import Image

from support import CPU
from viewmill.common import progress
from viewmill.evaluation import view_sheet
from viewmill.models.encoders.images import IMAGENET
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.views import Jitter, View
from viewmill.pipelines.order import Order

ORANGE = (200, 120, 40)


def drawn_cells(tmp_path, monkeypatch, view):
    """Of images whose top left quarter is orange, and whose rest is black."""
    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[:16, :16] = ORANGE
    for number in range(12):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    monkeypatch.setattr(view_sheet, "_draw", lambda rows, widths: rows)
    feed = ImageFeed(open_source(tmp_path), [view], IMAGENET, CPU)
    headings, *rows = view_sheet.view_sheet(feed, Order(12, 12, seed=0), ["mine"])
    assert [cell.caption for cell in headings[1:]] == ["views.mine, 32×32"] * view.count
    assert {row[0].caption for row in rows} == {f"{number}.png" for number in range(12)}
    return [(np.asarray(cell.picture).astype(int), cell.caption.split(", ")) for row in rows for cell in row[1:]]


def test_captions_name_the_flips_and_turns(tmp_path, monkeypatch):
    view = View(size=32, count=3, area=(1, 1), aspect=(1, 1), vertical_flip=0.5, turn=1)
    for pixels, steps in drawn_cells(tmp_path, monkeypatch, view):
        expected = np.array([[True, False], [False, False]])
        expected = expected[:, ::-1] if "flip" in steps else expected
        expected = expected[::-1] if "vertical_flip" in steps else expected
        turns = sum(count for count in (1, 2, 3) if f"turn {90 * count}°" in steps)
        assert steps[0] == "area 100%"
        assert np.array_equal(pixels[4::20, 4::20, 0] > 100, np.rot90(expected, turns))


@pytest.mark.parametrize("grey_first", [False, True])
def test_captions_tell_grey_from_jitter(tmp_path, monkeypatch, grey_first):
    view = View(
        size=32, count=3, area=(1, 1), aspect=(1, 1), flip=0, grey=0.4, grey_first=grey_first, jitter=Jitter(p=0.5)
    )
    for pixels, steps in drawn_cells(tmp_path, monkeypatch, view):
        colour = pixels[0, 0]
        assert (np.ptp(colour) <= 1) == ("grey" in steps)
        if "grey" not in steps:
            assert (np.abs(colour - ORANGE).max() > 1) == ("jitter" in steps)


def test_the_time_left_does_not_count_start_up(monkeypatch, capsys):
    clock = iter([100, 102])
    with monkeypatch.context() as patched, progress.Progress("step", 31) as line:
        patched.setattr(progress.time, "monotonic", lambda: next(clock))
        line.update(1, log=True)
        line.update(2, log=True)
    assert capsys.readouterr().err.splitlines() == ["step 1/31", "step 2/31  0:00:58 left"]
