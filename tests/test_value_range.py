"""A set has one value range, whatever type its files hold."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from support import CPU, first_crops, interrupted_after, open_feed, picture, run_command, train, unscaled
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.tasks import image_settings
from viewmill.models.encoders.loading import load_encoder
from viewmill.pipelines.images.decode import encode_raw, open_picture
from viewmill.pipelines.images.feed import ImageFeed
from viewmill.pipelines.images.pixels import RGB, PixelFormat
from viewmill.pipelines.images.preprocessing import Preprocessing
from viewmill.pipelines.images.shrink import shrunk
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.survey import survey
from viewmill.pipelines.images.value_range import GivenRange
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order

PICTURES = np.stack([picture(seed, 32, 32) for seed in range(16)])  # with every level from 0 to 255
GDAL_NODATA = 42113
ENCODINGS = {
    "uint16": lambda pixels: pixels * np.uint16(257),
    "12 bits": lambda pixels: pixels * np.uint16(16),
    "int16": lambda pixels: pixels.astype(np.int16) * 8 - 1000,
    "all of int16": lambda pixels: (pixels.astype(int) * 257 - 32768).astype(np.int16),
    "int8": lambda pixels: (pixels.astype(int) - 128).astype(np.int8),
    "int32": lambda pixels: pixels.astype(np.int32) * 5000 + 3_000_000,
    "float16": lambda pixels: pixels.astype(np.float16),
    "float32": lambda pixels: pixels / np.float32(255),
    "tiny float64": lambda pixels: (pixels - 300.0) * 1e-9,
}


def write(folder, pictures, tag=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    tags = [] if tag is None else [(GDAL_NODATA, "s", 0, str(tag))]
    for number, values in enumerate(pictures):
        photometric = "rgb" if values.ndim == 3 else "minisblack"
        tifffile.imwrite(folder / f"{number:03}.tif", values, photometric=photometric, extratags=tags, **options)
    return folder


def preprocessing(data, **settings):
    return image_settings.preprocessing_for(load_config("simclr-tiny", settings)[0], open_source(data))


def bounds(pixel_format):
    return pixel_format.range.black, pixel_format.range.white


def plain_views(data, of_weights):
    """As evaluation sees them, between 0 and 1."""
    source = open_source(data)
    feed = ImageFeed.for_evaluation(source, of_weights, CPU)
    ((_, batch),) = feed.centres(len(source), np.arange(len(source)))
    return batch.stacks[0].movedim(1, -1).numpy()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_training_views_are_those_of_the_8_bit_pictures(tmp_path, encoding):
    def views(data):
        view = View(size=32, area=(1, 1), aspect=(1, 1), jitter={"p": 1}, solarise=0.5, blur={"p": 0.5})
        feed = ImageFeed(open_source(data), [view], preprocessing(data, normalise=None), CPU)
        return next(feed.batches(Order(16, 16, 0), [0])).stacks[0]

    expected = views(write(tmp_path / "plain", PICTURES))
    torch.testing.assert_close(
        views(write(tmp_path / "deep", ENCODINGS[encoding](PICTURES))), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("loader", ["native", "resident", "nvimagecodec", "dali"])  # FFCV decodes as native does
@pytest.mark.parametrize("bits", [8, 16])
def test_every_loader_uses_the_range(tmp_path, loader, bits):
    data = write(tmp_path / "data", ENCODINGS["int16"](PICTURES))
    found = survey(open_source(data)).choose_format(bits=bits)
    view = View(size=32, area=(1, 1), aspect=(1, 1))
    crops = first_crops(open_feed(data, [view], loader, CPU, found))
    assert np.array_equal(crops.pixels[0][0], PICTURES[crops.ids].astype(int) * (found.white // 255))


@pytest.mark.parametrize(
    ("dtype", "fill", "tag", "given"),
    [
        (np.float32, np.nan, None, None),
        (np.float32, -np.inf, None, None),
        (np.float32, -9999, None, None),
        (np.float32, -8888.8, None, None),
        (np.float32, np.finfo(np.float32).max, None, None),
        (np.float32, 1299.9, 1299.9, None),
        (np.int16, -32768, None, None),
        (np.int16, 0, 0, None),
        (np.uint16, 1300, None, 1300),
    ],
)
def test_no_data_is_black_and_left_out_of_the_range_and_the_statistics(tmp_path, dtype, fill, tag, given):
    values = PICTURES.astype(dtype) + 1000
    missing = np.zeros(values.shape, bool)
    missing[::2, :20] = True
    values[missing] = fill
    found = preprocessing(write(tmp_path, values, tag), no_data=given)
    assert bounds(found.format) == (1000, 1255)
    expected = np.ma.array(PICTURES / 255, mask=missing)
    assert found.statistics.mean == pytest.approx(expected.mean((0, 1, 2)).tolist())
    assert found.statistics.std == pytest.approx(expected.std((0, 1, 2)).tolist())
    assert np.allclose(plain_views(tmp_path, unscaled(found.format)), expected.filled(0), atol=1e-6)


def test_hot_pixels_an_odd_file_and_8_bit_strays_leave_the_range_alone(tmp_path):
    values = np.tile(ENCODINGS["12 bits"](PICTURES), (4, 1, 1, 1))
    clean = preprocessing(write(tmp_path / "clean", values))
    values[:, 0, :2, 0] = np.random.default_rng(0).integers(20_000, 60_000, (64, 2))
    found = preprocessing(
        write(tmp_path / "odd", [*values, ENCODINGS["uint16"](PICTURES[0]).clip(9000), *PICTURES[:2]])
    )
    assert bounds(found.format) == (0, 4080)
    assert found.statistics.std == pytest.approx(clean.statistics.std, rel=0.05)


def test_a_given_no_data_value_is_left_out_of_an_8_bit_sets_statistics(tmp_path):
    found = preprocessing(write(tmp_path, PICTURES), no_data=255)
    expected = np.ma.masked_equal(PICTURES, 255) / 255
    assert found.statistics.mean == pytest.approx(expected.mean((0, 1, 2)).tolist())


def test_a_mask_and_an_empty_set_have_ranges(tmp_path):
    masks = (PICTURES[..., 0] > 127) * np.uint16(65535)
    assert bounds(preprocessing(write(tmp_path / "masks", masks)).format) == (0, 65535)
    found = preprocessing(write(tmp_path / "empty", np.full((3, 8, 8), np.nan, np.float32)))
    assert np.isfinite(plain_views(tmp_path / "empty", found)).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_a_given_range_is_a_window(tmp_path, dtype):
    found = preprocessing(write(tmp_path, PICTURES.astype(dtype)), value_range="100,200")
    assert np.allclose(plain_views(tmp_path, unscaled(found.format)), (PICTURES / 100 - 1).clip(0, 1), atol=1e-4)
    with pytest.raises(api.UserError, match="value_range"):
        preprocessing(tmp_path, value_range=[5, 5])


def test_an_8_bit_model_gives_a_deep_set_and_its_validation_set_one_scale(tmp_path, capsys):
    dimmed = PICTURES // np.arange(1, 17, dtype=np.uint8)[:, None, None, None]
    data = write(tmp_path / "train", dimmed * np.float32(7.3) - 50)
    assert np.allclose(plain_views(data, unscaled()), dimmed / 255, atol=1e-6)
    assert "Its own is used: -50 to 1811.5" in capsys.readouterr().err
    val = write(tmp_path / "val", dimmed[8:] * np.float32(7.3) - 50)
    assert np.allclose(plain_views(val, unscaled().for_data(open_source(data))), dimmed[8:] / 255, atol=1e-6)
    given = unscaled().with_given(GivenRange(value_range=(-50, 1811.5)))
    assert np.allclose(plain_views(val, given), dimmed[8:] / 255, atol=1e-6)


def test_16_bit_copies_of_photos_are_not_stretched_for_an_8_bit_model(tmp_path):
    flat = PICTURES.clip(20, 230)
    data = write(tmp_path, ENCODINGS["uint16"](flat))
    assert np.allclose(plain_views(data, unscaled()), flat / 255, atol=1e-6)
    continued = unscaled().continued_on(preprocessing(data), "weights")
    assert (bounds(continued.format), continued.statistics) == ((0, 65535), unscaled().statistics)


def test_deep_weights_keep_their_range_for_dark_files_but_not_for_other_units(tmp_path):
    weights = unscaled(preprocessing(write(tmp_path / "train", ENCODINGS["12 bits"](PICTURES))).format)
    dark = write(tmp_path / "dark", PICTURES.astype(np.uint16))
    assert np.allclose(plain_views(dark, weights), PICTURES / 4080, atol=1e-4)
    floats = write(tmp_path / "floats", ENCODINGS["float32"](PICTURES))
    assert np.allclose(plain_views(floats, weights), PICTURES / 255, atol=1e-4)


def without_range(bits):
    """As version 0.1 described its weights."""
    statistics = {"mean": [0.5] * 3, "std": [0.01] * 3}
    stored = {"format": {"channels": 3, "bits": bits}, "statistics": statistics, "size": 32, "centre_share": 1.0}
    return Preprocessing.from_description(stored)


def test_weights_without_a_range_get_the_input_that_they_got(tmp_path):
    values = ENCODINGS["int16"](PICTURES)
    data = write(tmp_path, values)
    expected = ((values + 32768.0) / 65535 - 0.5) / 0.01
    assert np.allclose(plain_views(data, without_range(16)), expected, atol=1e-3)
    continued = without_range(16).continued_on(preprocessing(data), "weights")
    assert bounds(continued.format) == (-1000, 1040)
    assert np.allclose(plain_views(data, continued), expected, atol=1e-3)


def test_a_stopped_run_resumes_with_its_own_preprocessing(tmp_path, monkeypatch):
    data = write(tmp_path / "data", ENCODINGS["int16"](PICTURES))
    with monkeypatch.context() as patched:
        patched.setattr("viewmill.engine.tasks.images.preprocessing_for", lambda *_: without_range(16))
        interrupted_after(monkeypatch, 1, lambda: train("simclr", data, tmp_path / "run", steps=2))
    resumed = load_encoder(train("simclr", data, tmp_path / "run", steps=2))
    assert resumed.preprocessing.description() == without_range(16).description()


def test_three_types_train_alike_and_the_card_prepares_their_files(tmp_path, capsys):
    features = []
    for encoding in ("12 bits", "int16", "float32"):
        values = ENCODINGS[encoding](PICTURES)
        data = write(tmp_path / encoding, values)
        run = train("simclr", data, tmp_path / f"{encoding} run", steps=3)
        features.append(api.embed(run, data).embeddings)
        backbone = api.load_backbone(run)
        card = json.loads(json.dumps(backbone.preprocessing))
        assert card["value_range"] == [values.min(), values.max()]
        inputs = torch.tensor((values / card["white"] - card["mean"]) / card["std"]).float().movedim(-1, 1)
        assert np.allclose(backbone(inputs).detach(), features[-1], atol=1e-3)
    assert np.allclose(features[1:], features[0], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_measured_band_that_is_tagged_as_opacity_is_kept(tmp_path, capsys, dtype):
    values = np.concatenate([PICTURES, PICTURES[::-1, ..., :1] // 2], axis=-1).astype(dtype)
    write(tmp_path, values, extrasamples=[2])
    assert run_command(capsys, "scan", tmp_path, "--json")["channels"] == 4
    assert np.allclose(plain_views(tmp_path, unscaled(preprocessing(tmp_path).format)), values / 255, atol=1e-4)
    assert np.allclose(plain_views(tmp_path, unscaled(RGB)), PICTURES / 255, atol=1e-4)


def test_clear_pixels_of_a_deep_set_are_its_white_and_not_in_its_range(tmp_path):
    values = np.concatenate([PICTURES + np.uint16(1000), np.full((16, 32, 32, 1), 65535, np.uint16)], axis=-1)
    values[:, :10] = 0
    found = preprocessing(write(tmp_path, values, extrasamples=[2])).format
    assert (found.channels, bounds(found)) == (3, (1000, 1255))
    assert np.allclose(plain_views(tmp_path, unscaled(found)), np.where(values[..., 3:], PICTURES / 255, 1), atol=1e-4)


def test_colour_files_in_a_grey_set_are_named_once(tmp_path, capsys):
    write(tmp_path, PICTURES[..., 0])
    for number in range(5):
        Image.fromarray(PICTURES[number]).save(tmp_path / f"colour{number}.png")
    source = open_source(tmp_path)
    for _ in range(2):
        feed = ImageFeed.for_evaluation(source, unscaled(PixelFormat(1)), CPU, threads=1)
        list(feed.centres(32, np.arange(len(source))))
    said = capsys.readouterr().err
    assert said.count("turned grey") == 3 and "colour0.png is 8-bit RGB" in said and "Further such files" in said


def test_evaluation_leaves_out_any_share_of_bad_files(tmp_path):
    write(tmp_path, PICTURES[:2])
    for number in range(200):
        (tmp_path / f"empty{number}.png").touch()
    feed = ImageFeed.for_evaluation(open_source(tmp_path), unscaled(), CPU)
    ((good, _),) = feed.centres(202, np.arange(202))
    assert np.flatnonzero(good).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("dtype", "fill", "tag"), [(np.int16, -9999, None), (np.float32, np.nan, None), (np.uint16, 1100, 1100)]
)
def test_raw_records_keep_the_type_and_shrinking_blends_no_gap_into_the_data(tmp_path, dtype, fill, tag):
    values = PICTURES[0].astype(dtype) // 4 + 1000
    whole = values.copy()
    values[:, :13] = fill
    original = open_picture((write(tmp_path, [values], tag) / "000.tif").read_bytes())
    same, _ = open_picture(encode_raw(shrunk(original, 32, 32))).stored()
    assert np.array_equal(same.values, values, equal_nan=True)
    assert (same.values.dtype, same.no_data) == (dtype, tag)

    small = shrunk(original, 8, 8).values
    assert np.array_equal(small[:, :3], values[:8, :3], equal_nan=True)
    assert small[:, 3:].min() >= 1000 and small[:, 3:].max() < 1064
    expected = torch.nn.functional.interpolate(
        torch.tensor(whole.astype(np.float32)).movedim(-1, 0)[None], 8, mode="bilinear", antialias=True
    )
    assert np.abs(small[:, 4:] - expected[0].movedim(0, -1)[:, 4:].numpy()).max() <= 0.51
