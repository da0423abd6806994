"""`viewmill curate`: copies go, rare kinds stay, and the list reads back as the images that were kept."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support import picture, refusal, run_command, unscaled, write_classes
from viewmill import api
from viewmill.engine import curating
from viewmill.evaluation import balancing
from viewmill.evaluation.balancing import balanced_rows, capped
from viewmill.evaluation.curation import _find_originals
from viewmill.evaluation.duplicates import Pair
from viewmill.models.encoders.images import ImageEncoder
from viewmill.pipelines.images.sources import open_dataset, open_source


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "random.safetensors"
    torch.manual_seed(0)
    ImageEncoder.untrained("small", unscaled(size=16)).save(path)
    return path


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("graph_images", [2000, 900])
def test_a_skew_of_fifty_to_one_is_evened_out(monkeypatch, graph_images):
    monkeypatch.setattr(balancing, "GRAPH_IMAGES", graph_images)
    labels = torch.arange(4).repeat_interleave(torch.tensor([1500, 300, 80, 30]))
    features = 2 * torch.eye(16)[labels] + 0.3 * torch.randn(len(labels), 16)
    rows = balanced_rows(features, 240)
    counts = labels[rows].bincount()
    assert len(set(rows.tolist())) == 240 and counts.max() < 8 * counts.min()
    assert rows.tolist() == balanced_rows(features, 240).tolist()


@pytest.mark.parametrize("images", [2, 3, 7, 40])
def test_few_or_equal_features_still_give_the_count(images):
    for features in (torch.randn(images, 3), torch.ones(images, 3), torch.zeros(images, 3)):
        assert all(len(set(balanced_rows(features, count).tolist())) == count for count in {1, images - 1})


def test_capped_shares_equal_those_of_a_search():
    generator = np.random.default_rng(0)
    for _ in range(20):
        weights, limits = generator.uniform(0.1, 5, (2, 9))
        scaled = np.minimum(generator.uniform(0.1, 3) * weights, limits)
        assert capped(weights, limits, scaled.sum()) == pytest.approx(scaled)


def test_a_slow_pan_does_not_shrink_to_one_frame(folder):
    class Pan:
        def pairs(self, rows):
            return [Pair(frame, frame + 1, 0.9) for frame in rows.tolist() if frame + 1 in rows]

    originals = _find_originals(Pan(), open_source(folder), np.arange(30))
    assert 14 < len(originals) <= 20
    assert all(abs(copy - kept) == 1 and kept not in originals for copy, kept in originals.items())


def test_copies_go_and_every_image_is_accounted_for(model, tmp_path, monkeypatch, capsys):
    data = write_classes(tmp_path / "my photos, 2/train", 2, 8).parent
    write_classes(data / "test", 2, 2, seed=1)
    picture(7, 120, 160).save(data / "train/class0/z-best.png")
    for number in range(12):
        picture(7, 120, 160).resize((80 + number % 2 * 20, 60 + number % 2 * 15)).save(
            data / f"train/class1/copy{number}.jpg", quality=90
        )
    (data / "train/class0/bad.jpg").write_bytes(b"no picture")
    (data / "notes.md").write_text("mine")
    before = sorted(data.rglob("*"))
    monkeypatch.chdir(tmp_path)
    words = "curate", model, "--data", data.name, "--json"
    result = run_command(capsys, *words, "--out", "lists/kept.csv", "--keep", 10, "--dropped", "dropped.csv")
    counts = {"images": 30, "kept": 10, "copies": 12, "thinned": 7, "bad_files": 1, "held_out": 4}
    assert result == {"out": "lists/kept.csv", **counts, "left_out": {"not named as images": 1}}
    dropped = rows_of(tmp_path / "dropped.csv")
    assert [row["copy_of"] for row in dropped if "copy" in row["name"]] == ["train/class0/z-best.png"] * 12
    assert sorted(data.rglob("*")) == before
    assert "exists already" in refusal(*words, "--out", "dropped.csv")

    monkeypatch.chdir("/")
    listed = open_dataset(tmp_path / "lists/kept.csv").train
    paths = [Path(name) for name in listed.names()]
    assert [listed.classes[label] for label in listed.labels] == [path.parent.name for path in paths]
    assert sorted([*paths, *(data / row["name"] for row in dropped)]) == sorted(data.glob("train/*/*"))


def test_labels_play_no_part_and_a_pack_keeps_them(model, tmp_path):
    data = write_classes(tmp_path / "classes", 2, 6)
    (tmp_path / "flat").mkdir()
    for path in data.glob("*/*"):
        shutil.copy(path, tmp_path / "flat" / f"{path.parent.name}-{path.name}")
    api.curate(tmp_path / "flat", tmp_path / "flat.txt", model, keep=0.5)
    api.curate(data, tmp_path / "half.pack", model, keep=0.5)
    flat = open_source(tmp_path / "flat.txt")
    packed = open_source(tmp_path / "half.pack")
    assert [Path(name).name for name in flat.names()] == [name.replace("/", "-") for name in packed.names()]
    assert (len(flat), flat.classes) == (6, [])
    assert [packed.classes[label] for label in packed.labels] == [name[:6] for name in packed.names()]
    with pytest.raises(api.UserError, match=r"--out again\.pack"):
        api.curate(tmp_path / "half.pack", tmp_path / "again.csv", model)
    assert api.curate(tmp_path / "half.pack", tmp_path / "again.pack", model, keep=1).kept == 6


@pytest.mark.parametrize("name", ["a/back\\slash.png", "a/two\nlines.png", "-1/fine.png"])
def test_what_a_list_would_garble_is_refused(model, tmp_path, name):
    for path in (tmp_path / "data" / name, tmp_path / "data/b/plain.png"):
        path.parent.mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(path)
    assert "Write a pack instead" in refusal("curate", model, "--data", tmp_path / "data", "--out", tmp_path / "a.csv")
    assert not (tmp_path / "a.csv").exists()


def test_without_a_model_the_first_default_at_hand_is_used(model, folder, tmp_path, monkeypatch):
    networks = [curating.Network(name, 0, (16,)) for name in ("absent", str(model))]
    monkeypatch.setattr(curating, "DEFAULT_NETWORKS", networks)
    monkeypatch.setattr(curating, "is_at_hand", lambda network: Path(network.name).exists())
    assert api.curate(folder / "class0", tmp_path / "kept.jsonl", keep=3).kept == 3
    assert len(open_source(tmp_path / "kept.jsonl")) == 3
    networks.pop()
    assert "Name a run" in refusal("curate", "--data", folder, "--out", tmp_path / "more.csv")
    assert ".csv" in refusal("curate", "--data", folder, "--out", tmp_path / "more")


def test_by_default_only_copies_are_dropped(model, tmp_path, capsys):
    data = write_classes(tmp_path / "data", 3, 6)
    shutil.copy(min(data.glob("class0/*")), data / "class0/again.png")
    curated = api.curate(data, tmp_path / "kept.csv", model)
    assert (curated.kept, curated.copies, curated.thinned) == (18, 1, 0)
    assert "--keep" in capsys.readouterr().err


def test_a_class_that_is_lost_is_named(model, tmp_path, capsys):
    api.curate(write_classes(tmp_path / "data", 3, 2), tmp_path / "kept.csv", model, keep=0.1)
    assert "No image is left of 2 class(es)" in capsys.readouterr().err
