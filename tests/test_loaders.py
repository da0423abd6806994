import gc
import math
import os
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
from viewmill.pipelines.images import loaders
from viewmill.pipelines.images.loaders import resident
from viewmill.pipelines.images.packing import Conversion, pack
from viewmill.pipelines.images.picture import Picture
from viewmill.pipelines.images.pixels import PixelFormat
from viewmill.pipelines.images.plan import plan_step
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.views import Blur, Jitter, View
from viewmill.pipelines.order import Order

VIEWS = [View(size=24, count=2), View(size=(9, 13), area=(0.05, 0.2))]
each_loader = pytest.mark.parametrize("loader", [pytest.param(name, marks=pytest.mark.kernels) for name in LOADERS])


def gaps_from_pillow(feed, crops, opened=lambda image: image.convert("RGB")):
    """Each crop's mean distance from Pillow's, in grey levels."""
    views = [view.cpu().numpy() for stack in crops.pixels for view in stack]
    gaps = []
    for place, image in enumerate(crops.ids):
        original = opened(Image.open(feed.source.path / feed.source.name(image)))
        for view, (left, top, width, height) in zip(views, crops.boxes[place].tolist(), strict=True):
            expected = original.resize(
                view.shape[2:0:-1], Image.Resampling.BILINEAR, (left, top, left + width, top + height)
            )
            gaps.append(np.abs(view[place] - np.asarray(expected, float)).mean())
    return np.array(gaps)


@each_loader
def test_loaders_give_the_plans_ids_and_boxes_and_pillows_crops(folder, tmp_path, loader):
    feed = open_feed(folder, VIEWS, loader, scratch=tmp_path, full_scale=True)
    crops, native = first_crops(feed, 32), first_crops(open_feed(folder, VIEWS, full_scale=True), 32)
    assert np.array_equal(crops.ids, crops.plan.ids) and np.array_equal(crops.boxes, native.boxes)
    sizes = [Image.open(folder / feed.source.name(image)).size[::-1] for image in crops.ids]
    assert np.array_equal(crops.sizes, sizes)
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
    feed = open_feed(data, [View(size=24, area=(1, 1))], loader, CPU, scratch=tmp_path, full_scale=True)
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


def test_ffcv_names_a_file_that_is_cut_short_mid_run(folder, tmp_path):
    need("ffcv")
    path = tmp_path / "data.beton"
    pack(open_source(folder), path, Conversion(format="beton"))
    feed = open_feed(path, VIEWS, "ffcv")
    first_crops(feed, 4)
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(UserError, match="cut short"):
        first_crops(feed, 4)


def test_dalis_gpu_graph_is_valid():
    need("dali")
    from viewmill.pipelines.images.loaders.dali import define_pipeline

    assert b"mixed" in define_pipeline([[224, 224], [96, 128]], True, 8, 2, on_gpu=True).serialize()
    assert b"mixed" not in define_pipeline([[224, 224], [96, 128]], False, 8, 2, on_gpu=True).serialize()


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


def test_a_resident_set_is_decoded_once_and_one_that_overflows_is_streamed(folder, monkeypatch, capsys):
    def three_epochs(feed):
        reads, read = [], feed.source.read
        monkeypatch.setattr(feed.source, "read", lambda image: (reads.append(image), read(image))[1])
        views = [
            batch.stacks[0]
            for epoch in range(3)
            for batch in feed.batches(Order(64, 16, 0), range(4 * epoch, 4 * epoch + 4))
        ]
        return torch.cat(views), len(reads)

    expected, reads = three_epochs(open_feed(folder, [View(size=8)], "resident", CPU))
    assert reads == 64
    monkeypatch.setattr(resident, "HEADROOM", 0.5)
    found, reads = three_epochs(open_feed(folder, [View(size=8)], "resident", CPU))
    assert torch.equal(expected, found) and reads > 2 * 64
    assert capsys.readouterr().err.count("outgrew") == 1


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """1,500 thumbnails, and 12 pictures that hold most of the pixels. Gives the folder and its decoded bytes."""
    root = tmp_path_factory.mktemp("lopsided")
    small, large = encoded(picture(0, 32, 32)), encoded(picture(1, 900, 1200))
    for number in range(1512):
        (root / f"{number}.jpg").write_bytes(large if number % 126 == 7 else small)
    return root, 3 * (1500 * 32 * 32 + 12 * 900 * 1200)


@pytest.mark.parametrize("budget, choice", [(40e6, "threaded"), (54e6, "resident")])
def test_a_few_large_pictures_count_and_the_budget_holds(lopsided, monkeypatch, budget, choice):
    root, decoded = lopsided
    monkeypatch.setattr(loaders, "RESIDENT_HOST_BYTES", budget)
    feed = open_feed(root, [View(size=8)], device=CPU, resident=None, threads=2, cache_gib=0)
    assert choice in feed.choice and feed.loader.footprint.total == pytest.approx(decoded, rel=0.01)
    first_crops(open_feed(root, [View(size=8)], choice.replace("threaded", "native"), CPU), 2)  # loads the kernels
    tracemalloc.start()  # sees NumPy's arrays, and not torch's store
    for _ in feed.loader.crops(plan_step(Order(1512, 126, 0), feed.views, step) for step in range(12)):
        pass
    peak = tracemalloc.get_traced_memory()[1] + (feed.loader._store.nbytes if choice == "resident" else 0)
    tracemalloc.stop()
    assert peak <= budget and peak <= 1.1 * feed.loader.reserved_bytes(126).host
    assert choice == "threaded" or peak > decoded


class FailingPipeline:
    max_batch_size = 64

    def __init__(self, message):
        self.message = message

    def feed_input(self, name, values):
        pass

    def run(self):
        raise RuntimeError(self.message)


def test_dali_reports_running_out_of_memory_and_says_when_it_falls_back(folder, capsys):
    feed = open_feed(folder, VIEWS, "dali")
    feed.loader._pipeline = FailingPipeline("Can't allocate 1073741824 bytes on device 3.")
    with pytest.raises(torch.OutOfMemoryError, match="device 3"):
        first_crops(feed)
    for _ in range(2):
        feed.loader._pipeline = FailingPipeline("nvJPEG error 6")
        assert gaps_from_pillow(feed, first_crops(feed)).mean() < 1
    assert capsys.readouterr().err.count("nvJPEG error 6") == 1


@pytest.mark.parametrize("loader", ["dali", "nvimagecodec"])
def test_later_batches_are_read_while_one_is_decoded(folder, monkeypatch, loader):
    feed = open_feed(folder, VIEWS, loader)
    read, decode, reads = feed.source.read, feed.loader.decode_and_crop, threading.Semaphore(0)

    def decode_after_both_are_read(plan, *pictures):
        assert plan.step or all(reads.acquire(timeout=5) for _ in range(16))
        return decode(plan, *pictures)

    monkeypatch.setattr(feed.source, "read", lambda image: (reads.release(), read(image))[1])
    monkeypatch.setattr(feed.loader, "decode_and_crop", decode_after_both_are_read)
    assert len(list(feed.batches(Order(64, 8, 0), range(2)))) == 2


@pytest.mark.parametrize("loader", ["dali", "nvimagecodec", "ffcv"])
def test_a_thread_chooses_its_device_before_it_takes_buffers(folder, tmp_path, monkeypatch, loader):
    feed = open_feed(folder, VIEWS, loader, CPU, scratch=tmp_path)
    bound, blank = [], feed.loader.blank

    def checked_blank(plan):
        assert threading.current_thread() in bound
        return blank(plan)

    monkeypatch.setattr(feed.loader, "bind_thread", lambda: bound.append(threading.current_thread()))
    monkeypatch.setattr(feed.loader, "blank", checked_blank)
    first_crops(feed, 4)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_device_without_triton_or_numba_gets_whole_batches(folder, bits):
    views = [View(size=16, count=2, jitter=Jitter(p=1, hue=0.1), grey=0.5, blur=Blur(p=0.5), solarise=0.5)]
    feed = open_feed(folder, views, "resident", torch.device("meta"), PixelFormat(3, bits))
    (stack,) = next(feed.batches(Order(64, 8, 0), [0])).stacks
    assert stack.is_meta and stack.shape == (16, 3, 16, 16)


@pytest.mark.cuda
@pytest.mark.parametrize("bits", [8, 16])
def test_a_gpu_makes_the_same_views_with_triton_off(folder, monkeypatch, bits):
    def views():
        chain = View(size=16, count=2, jitter=Jitter(p=1, hue=0.1), grey=0.5, blur=Blur(p=0.5))
        feed = open_feed(folder, [chain], "resident", pixel_format=PixelFormat(3, bits))
        return next(feed.batches(Order(64, 8, 0), [0])).stacks[0]

    fused = views()
    monkeypatch.setenv("VIEWMILL_TRITON", "0")
    assert (fused - views()).abs().mean() < 1e-3


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("side", "slow", "threads"), [(16, math.inf, 1), (16, 0, 3), (160, math.inf, 3)])
def test_small_pictures_get_one_thread_unless_it_is_slow(tmp_path, monkeypatch, resident, side, slow, threads):
    monkeypatch.setattr("viewmill.pipelines.images.loaders.threads.SLOW_SECONDS", slow)
    for number in range(120):
        picture(number, side, side).save(tmp_path / f"{number}.jpg")
    feeds = [open_feed(tmp_path, [View(size=8)], device=CPU, resident=resident, threads=count) for count in (3, 1)]
    views = [torch.cat([batch.stacks[0] for batch in feed.batches(Order(120, 6, 0), range(20))]) for feed in feeds]
    assert feeds[0].loader.decoding_threads.current.threads == threads
    assert torch.equal(*views)
