"""The cache of decoded pictures."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch

from support import CPU, encoded, open_feed, picture
from viewmill.common.errors import UserError
from viewmill.common.shared_file import open_shared
from viewmill.engine.configure import load_config
from viewmill.engine.loop import Training
from viewmill.pipelines.images.loaders import cache_budget
from viewmill.pipelines.images.pixels import PixelFormat
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order

VIEWS = [View(size=12, count=2, area=(0.02, 1))]
IMAGES = 16


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """JPEGs that are decoded at several scales, PNGs that have one, and a bad file."""
    root = tmp_path_factory.mktemp("mixed")
    for number in range(IMAGES - 1):
        image = picture(number, 61 + 17 * number, 250 - 9 * number)
        image.save(root / f"{number}.{'png' if number % 4 == 0 else 'jpg'}")
    (root / "bad.jpg").write_bytes(encoded(picture(0))[:200])
    return root


def epochs(feed, first, stop):
    """The views and ids of these epochs, and the images that were read for them."""
    reads = []
    read = feed.source.read
    feed.source.read = lambda image: (reads.append(image), read(image))[1]
    batches = list(feed.batches(Order(len(feed.source), len(feed.source), 0), range(first, stop)))
    feed.source.read = read
    return torch.cat([batch.stacks[0] for batch in batches]), torch.cat([batch.ids for batch in batches]), reads


def cached(data, **loading):
    return open_feed(data, VIEWS, device=CPU, **{"cache_gib": 1} | loading)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_views_are_those_without_it_and_no_file_is_read_again(mixed, tmp_path, on_disk):
    feed = cached(mixed, cache_folder=tmp_path if on_disk else None)
    expected = epochs(open_feed(mixed, VIEWS, device=CPU), 0, 12)
    for _ in range(2):
        views, ids, reads = epochs(feed, 0, 12)
        assert torch.equal(views, expected[0]) and torch.equal(ids, expected[1])
    assert len(set(reads)) == 2  # the bad file and its stand-in
    assert not list(tmp_path.iterdir())


def test_deep_bands_are_kept_whole(tmp_path):
    for number in range(4):
        values = np.random.default_rng(number).integers(0, 65536, (21 + number, 33, 5), np.uint16)
        tifffile.imwrite(tmp_path / f"{number}.tif", values, photometric="minisblack", planarconfig="contig")
    feed = cached(tmp_path, pixel_format=PixelFormat(5, 16))
    first = epochs(feed, 0, 1)
    again = epochs(feed, 0, 1)
    assert torch.equal(first[0], again[0]) and not again[2]


def test_it_stops_at_its_budget_and_counts_it(mixed):
    budget = 150_000
    feed = cached(mixed, cache_gib=budget / 2**30)
    plain = open_feed(mixed, VIEWS, device=CPU)
    assert feed.loader.reserved_bytes(4).host - plain.loader.reserved_bytes(4).host == budget
    epochs(feed, 0, 4)
    views, _, reads = epochs(feed, 0, 4)
    assert torch.equal(views, epochs(plain, 0, 4)[0]) and 8 < len(reads) < 4 * IMAGES
    assert 512 * os.fstat(feed.loader._cache._file.fileno()).st_blocks <= budget + 4096


@pytest.mark.parametrize("spare, is_cached", [(2**30, True), (10**5, False)])
def test_by_default_it_takes_a_share_of_the_spare_memory(mixed, monkeypatch, spare, is_cached):
    monkeypatch.setattr("viewmill.pipelines.images.loaders.RESIDENT_HOST_BYTES", 1)
    monkeypatch.setattr(cache_budget, "spare_memory", lambda device: spare)
    assert ("cached" in open_feed(mixed, VIEWS, device=CPU, resident=None).choice) == is_cached
    assert "cached" not in open_feed(mixed, VIEWS, device=CPU, resident=False).choice
    assert cached(mixed, cache_gib=100).loader._budget.capacity <= spare


def test_by_default_it_stays_within_a_quarter_of_a_runs_memory(mixed, tmp_path, monkeypatch):
    monkeypatch.setattr("viewmill.pipelines.images.loaders.RESIDENT_HOST_BYTES", 1)
    config, method = load_config("simclr-tiny", {"data": mixed, "out": tmp_path, "batch_size": 4, "memory": 2**-9})
    task = Training(config, method).task
    task.open_loader(tmp_path)
    assert task.feed.loader._budget.capacity == 2**19 < task.feed.loader.footprint.total


@pytest.mark.parametrize("writes", [0, 25])
def test_a_full_disk_is_said_once_and_changes_no_view(mixed, tmp_path, monkeypatch, capsys, writes):
    allowed = iter(range(writes))
    write = os.pwrite

    def filling(descriptor, data, offset):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:5000], offset)

    monkeypatch.setattr(os, "pwrite", filling)
    views, _, _ = epochs(cached(mixed, cache_folder=tmp_path), 0, 4)
    assert torch.equal(views, epochs(open_feed(mixed, VIEWS, device=CPU), 0, 4)[0])
    assert capsys.readouterr().err.count("No space left") == 1


def test_a_missing_folder_is_refused(mixed, tmp_path):
    with pytest.raises(UserError, match="cache_folder"):
        cached(mixed, cache_folder=tmp_path / "none")


def test_one_launch_shares_it_and_changed_data_or_another_launch_does_not(folder, tmp_path, monkeypatch):
    data = shutil.copytree(folder, tmp_path / "data")
    monkeypatch.setenv("MASTER_PORT", "1")
    first = cached(data)
    expected, _, _ = epochs(first, 0, 1)

    def reads_of_a_new_feed():
        feed = cached(data)
        feed.loader.crops([])  # opens the cache, which reads files for the set's fingerprint
        views, _, reads = epochs(feed, 0, 1)
        return torch.equal(views, expected), len(reads)

    assert reads_of_a_new_feed() == (True, 0)
    monkeypatch.setenv("MASTER_PORT", "2")
    assert reads_of_a_new_feed() == (True, 64)
    monkeypatch.setenv("MASTER_PORT", "1")
    picture(99).save(data / "class0/0.jpg")
    assert reads_of_a_new_feed() == (False, 64)


def test_another_process_shares_the_file_and_a_kill_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "1")
    script = f"""
import sys, pathlib
from viewmill.common.shared_file import open_shared
file = open_shared(pathlib.Path({str(tmp_path)!r}), lambda: "set", lambda new: new.write(b"theirs"))
print(flush=True)
sys.stdin.read()
"""

    def content():
        with open_shared(tmp_path, lambda: "set", lambda new: new.write(b"ours")) as file:
            return os.pread(file.fileno(), 9, 0)

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        assert content() == b"theirs"
        rank.kill()
    assert content() == b"ours" and not list(tmp_path.iterdir())
