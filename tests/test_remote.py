"""Data in a remote store, and the machine's cache of it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_sources import labelled, write_tar

from s3_stand_in import s3_stand_in
from support import assert_identical, final_state, interrupted_after, train
from viewmill.common import urls
from viewmill.common.byte_files import open_bytes
from viewmill.common.errors import UserError
from viewmill.pipelines.images.packing import Conversion, pack
from viewmill.pipelines.images.sources import open_source


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")
    with s3_stand_in() as stand_in:
        yield stand_in


def finish_downloads():
    for thread in threading.enumerate():
        if thread.name == "viewmill-download":
            thread.join()


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(urls, "RETRY_SECONDS", (0, 0))
    server.served.value = 0
    yield server
    server.failures.value = 0
    server.delay.value = 0
    finish_downloads()


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def contents(source):
    return [source.read(image) for image in range(len(source))]


def write_shards(root, count, each, size):
    root.mkdir()
    for shard in range(count):
        files = {}
        for number in range(each):
            files[f"{shard}_{number}.jpg"] = noise(size, [shard, number])
            files[f"{shard}_{number}.cls"] = str(number % 2).encode()
        write_tar(root / f"{shard}.tar", files)
    return root


@pytest.mark.parametrize("kind", ["folder", "shards", "pack"])
def test_it_reads_as_the_local_copy_and_each_byte_comes_once(s3, tmp_path, folder, kind):
    local = folder
    if kind == "shards":
        local = write_shards(tmp_path / "shards", 3, 5, 30_000)
    elif kind == "pack":
        local = tmp_path / "set.pack"
        pack(open_source(folder), local, Conversion())
    url = s3.upload(local, f"once/{local.name}")
    with ThreadPoolExecutor(3) as ranks:
        sources = list(ranks.map(open_source, [url] * 3))
        assert list(ranks.map(contents, sources)) == [contents(open_source(local))] * 3
    assert labelled(sources[0]) == labelled(open_source(local))
    finish_downloads()
    assert s3.served.value == sum(file.stat().st_size for file in [local, *local.rglob("*")] if file.is_file())


def test_shards_are_usable_before_their_download_ends(s3, tmp_path):
    local = write_shards(tmp_path / "shards", 16, 1, 1_000_000)
    url = s3.upload(local, "slow")
    s3.delay.value = 2e-6
    source = open_source(f"{url}/{{0..15}}.tar")
    assert len(source) == 16
    assert s3.served.value < 16_000_000
    s3.delay.value = 0
    assert open_source(f"{url}/1*.tar").names() == [f"{shard}_0.jpg" for shard in (1, *range(10, 16))]


def test_the_cache_keeps_to_its_budget_and_other_data_makes_room(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWMILL_CACHE_GB", "0.0005")
    for name in "first", "second":
        local = tmp_path / name
        local.mkdir()
        for number in range(8):
            (local / f"{number}.jpg").write_bytes(noise(100_000, number))
        source = open_source(s3.upload(local, name))
        finish_downloads()
        s3.served.value = 0
        assert contents(source) == contents(open_source(local))
        assert s3.served.value == 400_000  # four of the eight fit
        assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.viewmill")) <= 500_000
        del source


def test_reads_at_any_offset_and_after_damage_to_the_cache(s3, tmp_path):
    whole = noise(4_300_000)
    (tmp_path / "file").write_bytes(whole)
    file = open_bytes(urls.as_path(s3.upload(tmp_path / "file", "file")))
    generator = np.random.default_rng(0)
    for damaged in False, True:
        for offset, size in generator.integers((4_100_000, 0), (4_350_000, 120_000), (12, 2)).tolist():
            assert file.read_at(offset, size) == whole[offset : offset + size], damaged
        for cached in (tmp_path / "cache").rglob("*.viewmill"):
            with cached.open("r+b") as segment:
                segment.write(bytes(cached.stat().st_size * 99 // 100))


def test_a_failed_read_is_tried_again_and_a_lasting_failure_is_an_error(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWMILL_CACHE_GB", "0")
    (tmp_path / "a.jpg").write_bytes(b"content")
    source = open_source(s3.upload(tmp_path / "a.jpg", "failing/a.jpg"))
    s3.failures.value = 2
    assert source.read(0) == b"content"
    s3.failures.value = 3
    with pytest.raises(UserError, match=r"Cannot read s3://photos/failing/a\.jpg"):
        source.read(0)
    with pytest.raises(UserError, match="s3://photos/nothing does not exist"):
        open_source("s3://photos/nothing")


def test_a_changed_object_is_fetched_again_and_changes_the_fingerprint(s3, tmp_path):
    fingerprints = set()
    for content in b"one", b"two":
        (tmp_path / "a.jpg").write_bytes(content)
        s3.upload(tmp_path / "a.jpg", "changing/a.jpg")
        source = open_source("s3://photos/changing/")
        assert contents(source) == [content]
        fingerprints.add(source.fingerprint())
    assert len(fingerprints) == 2


def test_a_stopped_run_resumes_exactly_on_an_empty_cache(s3, tmp_path, folder, monkeypatch):
    shard = write_tar(
        tmp_path / "0.tar", dict(zip(open_source(folder).names(), contents(open_source(folder)), strict=True))
    )
    url = s3.upload(shard, "resumed/0.tar")
    interrupted_after(monkeypatch, 2, lambda: train("simclr", url, tmp_path / "remote", steps=4))
    monkeypatch.setenv("VIEWMILL_CACHE", str(tmp_path / "another"))
    runs = [train("simclr", data, tmp_path / name, steps=4) for name, data in (("remote", url), ("local", folder))]
    assert_identical(*map(final_state, runs))
