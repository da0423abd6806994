import gc
import shutil
import sys
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from support import (
    CPU,
    LOADERS,
    encoded,
    first_crops,
    loader_settings,
    metrics,
    need,
    open_feed,
    picture,
    refusal,
    train,
    write_classes,
)
from viewmill.common.errors import UserError
from viewmill.pipelines.images.decode import Picture
from viewmill.pipelines.images.packing import Conversion, pack
from viewmill.pipelines.images.pixels import PixelFormat
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order

VIEWS = [View(size=24, count=2), View(size=9, area=(0.05, 0.2))]
each_loader = pytest.mark.parametrize("loader", [pytest.param(name, marks=pytest.mark.kernels) for name in LOADERS])


def gaps_from_pillow(feed, crops, opened=lambda image: image.convert("RGB")):
    """Each crop's mean distance from Pillow's, in grey levels."""
    views = [view.cpu().numpy() for stack in crops.pixels for view in stack]
    gaps = []
    for place, image in enumerate(crops.ids):
        original = opened(Image.open(feed.source.path / feed.source.name(image)))
        for view, (left, top, width, height) in zip(views, crops.boxes[place].tolist(), strict=True):
            expected = original.resize(
                view.shape[1:3], Image.Resampling.BILINEAR, (left, top, left + width, top + height)
            )
            gaps.append(np.abs(view[place] - np.asarray(expected, float)).mean())
    return np.array(gaps)


@each_loader
def test_loaders_give_the_plans_ids_and_boxes_and_pillows_crops(folder, tmp_path, loader):
    feed = open_feed(folder, VIEWS, loader, scratch=tmp_path, full_scale=True)
    crops, native = first_crops(feed, 32), first_crops(open_feed(folder, VIEWS, full_scale=True), 32)
    assert np.array_equal(crops.ids, crops.plan.ids) and np.array_equal(crops.boxes, native.boxes)
    assert gaps_from_pillow(feed, crops).mean() < 1


@each_loader
def test_real_photos_match_pillow(real_data, tmp_path, loader):
    feed = open_feed(real_data("photos"), [View(size=224), View(size=96)], loader, scratch=tmp_path, full_scale=True)
    assert gaps_from_pillow(feed, first_crops(feed, 24)).mean() < 1


@pytest.mark.parametrize("seed", range(4))
def test_the_resize_matches_pillow_at_any_size(tmp_path, device, seed):
    generator = np.random.default_rng(seed)
    for number in range(3):
        Image.fromarray(generator.integers(0, 256, (*generator.integers(1, 70, 2), 3), np.uint8)).save(
            tmp_path / f"{number}.png"
        )
    feed = open_feed(tmp_path, [View(size=int(generator.integers(2, 40)))], "resident", device)
    assert gaps_from_pillow(feed, first_crops(feed)).max() < 0.5


@pytest.mark.parametrize("channels", [1, 2, 4, 5, 13])
def test_each_band_is_resized_on_its_own_and_keeps_16_bits(tmp_path, device, channels):
    values = np.random.default_rng(0).integers(0, 65536, (30, 34, channels), np.uint16)
    tifffile.imwrite(
        tmp_path / "bands.tif",
        values.squeeze(),
        photometric="minisblack",
        planarconfig="contig" if channels > 1 else None,
    )
    crops = first_crops(open_feed(tmp_path, [View(size=11)], "resident", device, PixelFormat(channels, 16)))
    left, top, width, height = crops.boxes[0, 0].tolist()
    for band in range(channels):
        expected = Image.fromarray(values[..., band].astype(np.float32)).resize(
            (11, 11), Image.Resampling.BILINEAR, (left, top, left + width, top + height)
        )
        assert np.abs(crops.pixels[0][0, 0, ..., band].cpu().numpy() - np.asarray(expected)).max() < 1


@each_loader
def test_a_checkerboard_shrinks_to_flat_grey(tmp_path, loader):
    Image.fromarray((np.indices((256, 256)).sum(0) % 2 * 255).astype(np.uint8)).convert("RGB").save(
        tmp_path / "board.png"
    )
    crops = first_crops(
        open_feed(tmp_path, [View(size=32, area=(1, 1), aspect=(1, 1))], loader, scratch=tmp_path / ".scratch")
    )
    assert (crops.pixels[0].float() - 127.5)[:, :, 1:-1, 1:-1].abs().max() <= 1


@pytest.mark.parametrize("loader", ["native", "ffcv"])
def test_large_jpegs_decode_at_reduced_scale_to_nearly_the_same_crops(tmp_path, monkeypatch, loader):
    for number in range(4):
        picture(number, 1203, 1605).save(tmp_path / f"{number}.jpg", quality=95)
    feed = open_feed(tmp_path, [View(size=32, count=2)], loader, scratch=tmp_path / ".scratch")
    factors, decode = [], Picture.decode
    monkeypatch.setattr(Picture, "decode", lambda *given: (factors.append((result := decode(*given))[1]), result)[1])
    assert gaps_from_pillow(feed, first_crops(feed)).max() < 1
    assert factors == [8] * 4


@each_loader
def test_odd_files_give_the_same_upright_picture(tmp_path, loader):
    image, turned = picture(0), Image.Exif()
    turned[0x0112] = 6
    files = {
        "cmyk.jpg": encoded(image.convert("CMYK"), quality=95),
        "palette.gif": encoded(image.quantize(), "GIF"),
        "alpha.png": encoded(image.convert("RGBA"), "PNG"),
        "grey.JPG": encoded(image.convert("L")),
        "turned.jpeg": encoded(image, exif=turned),
        "tiny.jpg": encoded(image.resize((8, 8))),
        "really-png.jpg": encoded(image, "PNG"),
        "trailing.jpg": encoded(image) + b"a motion photo's video",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    feed = open_feed(tmp_path, VIEWS[:1], loader, scratch=tmp_path / ".scratch", full_scale=True)
    assert (
        gaps_from_pillow(feed, first_crops(feed), lambda image: ImageOps.exif_transpose(image).convert("RGB")).max()
        < 1.5
    )
    assert not feed.reader.bad


@each_loader
def test_the_shared_odd_files_are_the_same_from_each_loader(real_data, tmp_path, loader):
    feeds = [
        open_feed(real_data("odd-files"), [View(size=32)], name, scratch=tmp_path, full_scale=True)
        for name in (loader, "native")
    ]
    ours, native = (first_crops(feed).pixels[0].float() for feed in feeds)
    assert not feeds[0].reader.bad
    assert (ours - native).abs().mean((0, 2, 3, 4)).max() < 3


@pytest.fixture(scope="session")
def spoiled(tmp_path_factory):
    root = write_classes(tmp_path_factory.mktemp("spoiled"), 10, 20)
    whole = encoded(picture(0, 200, 200))
    for name, data in {"empty.jpg": b"", "half.jpg": whole[: len(whole) // 2], "text.jpg": b"not found"}.items():
        (root / "class0" / name).write_bytes(data)
    return root


@each_loader
def test_a_run_finishes_and_names_its_bad_files(spoiled, tmp_path, capsys, loader):
    run = train("simclr", spoiled, tmp_path, batch_size=29, epochs=1, **loader_settings(loader))
    listed, said = (run / "bad-files.txt").read_text(), capsys.readouterr().err
    assert all(name in listed and name in said for name in ("empty.jpg", "half.jpg", "text.jpg"))
    assert "3 bad file(s)" in said and metrics(run)[-1]["step"] == 7


@each_loader
def test_stand_ins_are_the_same_on_every_loader(spoiled, tmp_path, loader):
    crops, native = (first_crops(open_feed(spoiled, VIEWS, name, scratch=tmp_path)) for name in (loader, "native"))
    assert np.array_equal(crops.ids, native.ids) and (crops.ids != crops.plan.ids).sum() == 3


@each_loader
def test_a_jpeg_that_looks_whole_and_is_not_is_named(folder, tmp_path, loader):
    data = shutil.copytree(folder, tmp_path / "data")
    whole = encoded(picture(0))
    table = whole.index(b"\xff\xc0") + 12  # the first component's, which becomes one that does not exist
    (data / "no-tables.jpg").write_bytes(whole[:table] + b"\x03" + whole[table + 1 :])
    feed = open_feed(data, VIEWS, loader, scratch=tmp_path)
    first_crops(feed)
    assert [feed.source.name(image) for image in feed.reader.bad] == ["no-tables.jpg"]


@each_loader
def test_too_many_bad_files_stop_the_run(folder, tmp_path, loader):
    data = shutil.copytree(folder, tmp_path / "data")
    for number in range(10):
        (data / f"{number}.jpg").write_text("gone")
    with pytest.raises(UserError, match="are bad; the limit is 5%"):
        first_crops(open_feed(data, VIEWS, loader, scratch=tmp_path))


@each_loader
def test_abandoned_iterators_leave_threads_and_memory_flat(folder, tmp_path, loader):
    feed, readings = open_feed(folder, [View(size=96, count=2)], loader, scratch=tmp_path), []
    for tries in (10, 100):
        for _ in range(tries):
            next(feed.batches(Order(64, 4, 0), range(10)))
        gc.collect()
        readings.append((threading.active_count(), psutil.Process().memory_info().rss))
    assert readings[1][0] <= readings[0][0]
    assert readings[1][1] - readings[0][1] < 30e6  # a batch is over 1 MB


@pytest.mark.parametrize("loader", ["native", "ffcv"])
def test_one_huge_picture_inflates_no_buffer(folder, tmp_path, loader):
    data = shutil.copytree(folder, tmp_path / "data")
    Image.new("L", (8200, 6100), 90).save(data / "huge.jpg")
    feed = open_feed(data, VIEWS, loader, CPU, scratch=tmp_path, full_scale=True)
    first_crops(feed, 2)
    tracemalloc.start()
    first_crops(feed)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 20e6 and 150e6 < peak < 200e6


def test_batches_that_are_kept_are_not_overwritten(folder):
    feed = open_feed(folder, VIEWS)
    copies = [batch.stacks[0].clone() for batch in feed.batches(Order(64, 8, 0), range(8))]
    assert all(
        torch.equal(batch.stacks[0], copy)
        for batch, copy in zip(list(feed.batches(Order(64, 8, 0), range(8))), copies, strict=True)
    )


@pytest.mark.parametrize("loader", ["native", "ffcv"])
@pytest.mark.parametrize("mode", ["jpg", "raw"])
def test_files_written_by_ffcv_train(tmp_path, loader, mode):
    need("ffcv")
    from ffcv.fields import FloatField, IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    images = [np.asarray(picture(number, 40 + number, 50)) for number in range(32)]
    fields = {"weight": FloatField(), "photo": RGBImageField(mode, jpeg_quality=98), "label": IntField()}
    DatasetWriter(str(path := tmp_path / "theirs.beton"), fields, num_workers=1).from_indexed_dataset(
        [(0.5, image, 7 * (at % 2)) for at, image in enumerate(images)]
    )
    feed = open_feed(path, [View(size=24)], loader)
    assert feed.source.classes == ["0", "7"] and feed.source.labels.tolist() == [0, 1] * 16
    crops = first_crops(feed)
    for image, (left, top, width, height), crop in zip(
        crops.ids, crops.boxes[:, 0].astype(int), crops.pixels[0][0].cpu().numpy(), strict=True
    ):
        expected = Image.fromarray(images[image]).resize(
            (24, 24), Image.Resampling.BILINEAR, (left, top, left + width, top + height)
        )
        assert np.abs(crop - np.asarray(expected, int)).mean() < 4
    assert metrics(train("simclr", path, tmp_path / "run", steps=2, **loader_settings(loader)))[-1]["step"] == 2


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("os_cache", [False, True])
def test_stock_ffcv_reads_our_beton(tmp_path, raw, os_cache):
    need("ffcv")
    import ffcv

    for number in range(4):
        (tmp_path / f"data/{number // 2}").mkdir(parents=True, exist_ok=True)
        picture(number).save(tmp_path / f"data/{number // 2}/{number}.jpg", quality=95)
    pack(open_source(tmp_path / "data"), path := tmp_path / "ours.beton", Conversion(raw=raw, format="beton"))
    ((images, labels),) = [
        (images.numpy().astype(int), labels.flatten().tolist())
        for images, labels in ffcv.Loader(str(path), 4, 1, os_cache)
    ]
    assert labels == [0, 0, 1, 1]
    assert np.abs(images - [np.asarray(picture(number)) for number in range(4)]).mean() < 3


def test_dalis_gpu_graph_is_valid():
    need("dali")
    from viewmill.pipelines.images.loaders.dali import define_pipeline

    assert b"mixed" in define_pipeline([224, 96], True, 8, 2, on_gpu=True).serialize()
    assert b"mixed" not in define_pipeline([224, 96], False, 8, 2, on_gpu=True).serialize()


@pytest.mark.parametrize(
    ("loader", "library", "command"),
    [("dali", "nvidia.dali", "pip install nvidia-dali"), ("ffcv", "ffcv", "make ffcv")],
)
def test_a_missing_library_gets_its_install_command(folder, tmp_path, monkeypatch, loader, library, command):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"viewmill.pipelines.images.loaders.{loader}", raising=False)
    assert command in refusal(
        "train", "--recipe", "simclr-tiny", "--data", folder, "--out", tmp_path, "--batch-size", 8, "--loader", loader
    )


def test_a_resident_set_is_decoded_once_and_what_overflows_is_still_served(folder, monkeypatch):
    def three_epochs(feed):
        reads, read = [], feed.source.read
        monkeypatch.setattr(feed.source, "read", lambda image: (reads.append(image), read(image))[1])
        views = [
            batch.stacks[0]
            for epoch in range(3)
            for batch in feed.batches(Order(64, 16, 0), range(4 * epoch, 4 * epoch + 4))
        ]
        return torch.cat(views), len(reads)

    roomy, cramped = (open_feed(folder, [View(size=16)], "resident") for _ in range(2))
    cramped.loader._most, cramped.loader._store = 120_000, cramped.loader._store[:10]
    (expected, once), (found, again) = three_epochs(roomy), three_epochs(cramped)
    assert torch.equal(expected, found) and once == 64 < again < 3 * 64 and len(cramped.loader._store) < 260_000
