"""`viewmill bench`."""

import shutil
import time

import numpy as np
import pytest
import tifffile
import torch

from support import encoded, picture, run_command
from viewmill.engine import loading_speed
from viewmill.pipelines.images.picture import Picture
from viewmill.pipelines.images.survey import Statistics
from viewmill.pipelines.images.usual_loading import TorchvisionViews
from viewmill.pipelines.images.views import View

DELAY = 0.01


@pytest.fixture(autouse=True)
def without_optional_loaders(monkeypatch):
    """They take seconds to start, and have their own tests."""
    choices = {name: loading_speed.CHOICES[name] for name in ("native", "cached", "resident")}
    monkeypatch.setattr(loading_speed, "CHOICES", choices)
    monkeypatch.setattr(loading_speed, "BATCH_SIZE", 4)


def bench(capsys, data):
    words = "--recipe", "simclr-tiny", "--seconds", 0.1, "--loading.threads", 2, "--json"
    return run_command(capsys, "bench", "--data", data, *words)


def test_it_finds_the_rate_of_a_slow_decoder_and_what_decoding_once_gains(folder, tmp_path, monkeypatch, capsys):
    data = shutil.copytree(folder / "class0", tmp_path / "data")
    (data / "bad.jpg").write_text("not found")
    decode = Picture.decode
    monkeypatch.setattr(Picture, "decode", lambda *given, **named: (time.sleep(DELAY), decode(*given, **named))[1])
    report = bench(capsys, data)
    loaders = report["images a second by loader"]
    assert report["slowest stage"] == "decode"
    assert 0.25 < report["images a second by stage"]["decode"] * DELAY / 2 < 1.5
    assert loaders["native"] < 1.5 * 2 / DELAY
    assert min(loaders["cached"], loaders["resident"]) > loaders["native"] and loaders["torchvision"] > 0
    assert report["packing"]["option"] == "--short-side 256"


def test_deep_bands_are_timed_without_torchvision(tmp_path, capsys):
    values = np.random.default_rng(0).integers(0, 4000, (40, 40, 5), np.uint16)
    tifffile.imwrite(tmp_path / "one.tif", values, photometric="minisblack", planarconfig="contig")
    loaders = bench(capsys, tmp_path)["images a second by loader"]
    assert loaders["native"] > 0 and "5-band" in loaders["torchvision"]


def test_torchvision_makes_the_recipes_views():
    whole = View(size=16, area=(1, 1), aspect=(1, 1), flip=0)
    image = picture(0, 16, 16)
    views = TorchvisionViews([whole, View(size=8, count=2)], Statistics((0.5,) * 3, (0.25,) * 3))(encoded(image, "PNG"))
    assert [view.shape for view in views] == [(3, 16, 16), (3, 8, 8), (3, 8, 8)]
    torch.testing.assert_close(views[0].permute(1, 2, 0), torch.tensor(np.asarray(image)) / 255 * 4 - 2)
