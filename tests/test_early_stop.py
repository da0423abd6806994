"""Stopping the JPEG decoder below the lowest box must change neither a crop nor which files are bad."""

import imagecodecs
import numpy as np
import pytest
import torch

from support import CPU, encoded, first_crops, open_feed, picture
from viewmill.pipelines.images.decode import Jpeg, open_picture
from viewmill.pipelines.images.pixels import RGB, BadImage
from viewmill.pipelines.images.views import View


def grainy(seed, height=200, width=160):
    grain = np.random.default_rng(seed).integers(-60, 60, (height, width, 3))
    return (np.asarray(picture(seed, height, width)) + grain).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("size", [6, 20, 90])
def test_the_crops_are_those_of_the_whole_picture(tmp_path, monkeypatch, size):
    for number in range(48):
        sampling = ("444", "422", "420", "440")[number % 4]
        data = imagecodecs.jpeg8_encode(grainy(number, 280 + number, 300), 90, subsampling=sampling)
        (tmp_path / f"{number}.jpg").write_bytes(data)
    feed = open_feed(tmp_path, [View(size=size, area=(0.05, 0.4))], device=CPU, cache_gib=0)
    stopped = first_crops(feed)
    rules = stopped.plan.rules
    assert sum(not feed.loader.decoded(image, rules[image], None)[1].is_whole for image in range(48)) > 10
    monkeypatch.setattr(Jpeg, "upper_part", lambda whole, rows: whole)
    assert torch.equal(stopped.pixels[0], first_crops(feed).pixels[0])


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str)
@pytest.mark.parametrize("reduction", [1, 2])
def test_damage_anywhere_has_the_same_outcome(options, reduction):
    def upper_rows(data, rows):
        try:
            return open_picture(data).upper_part(rows).decode(RGB, reduction)[0][: 60 // reduction]
        except BadImage:
            return None

    generator = np.random.default_rng(0)
    sound = encoded(picture(0, 200, 160), quality=90, **options)
    outcomes = set()
    for _ in range(150):
        at = generator.integers(2, len(sound))
        damage = (b"", generator.bytes(3), b"\xff" + generator.bytes(1), b"\xff\xc4")[generator.integers(4)]
        data = sound[:at] + damage + (sound[at + 2 :] if generator.random() < 0.8 else b"")
        whole = upper_rows(data, 2**16)
        assert np.array_equal(upper_rows(data, 80), whole)
        outcomes.add(whole is None)
    assert outcomes == {True, False}


def test_a_warning_in_the_scans_header_does_not_hide_a_missing_table():
    sound = encoded(picture(0, 200, 160))
    data = sound.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x33\x01\x3f\x00")
    assert data != sound
    with pytest.raises(BadImage):
        open_picture(data).upper_part(80).decode()
