"""Using an encoder: a classifier, its labels, searches, and the transform."""

import csv
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from support import picture, refusal, run_command, unscaled, write_classes
from viewmill import api
from viewmill.evaluation import search
from viewmill.evaluation.alignment import Alignment, refine
from viewmill.evaluation.features import Labelled
from viewmill.evaluation.heads import best_penalty, fit_head
from viewmill.models.encoders.images import IMAGENET, ImageEncoder
from viewmill.pipelines.images.preprocessing import Preprocessing


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "random.safetensors"
    torch.manual_seed(0)
    ImageEncoder.untrained("small", Preprocessing(IMAGENET.format, IMAGENET.statistics, 16, 0.875)).save(path)
    return path


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def textured(seed, side=96):
    generator = np.random.default_rng(seed)
    layers = [Image.fromarray(generator.integers(0, 256, (cells, cells, 3), np.uint8)) for cells in (4, 16)]
    return Image.blend(*(layer.resize((side, side), Image.Resampling.BICUBIC) for layer in layers), 0.4)


def test_a_kept_classifier_labels_new_images_as_it_was_scored(weights, folder, tmp_path, capsys):
    data = shutil.copytree(folder, tmp_path / "data")
    test = write_classes(tmp_path / "test", 4, 8, seed=1)
    for root in (data, test):
        (root / "class1").rename(root / "=1+1")
    model = tmp_path / "model"
    scores = run_command(capsys, "finetune", weights, "--data", data, "--val", test, "--out", model, "--json")
    assert scores["backbone"] == "frozen" and scores["top1_samples"] == 32 and scores["top1"] > 90

    (test / "class0/empty.jpg").touch()
    result = run_command(capsys, "predict", model, "--data", test, "--out", tmp_path / "labels.csv", "--json")
    rows = read_rows(tmp_path / "labels.csv")
    assert list(rows[0]) == ["name", "label", "confidence"] and (result["images"], result["bad_files"]) == (32, 1)
    assert 100 * np.mean([row["name"].startswith(row["label"] + "/") for row in rows]) == scores["top1"]
    assert "'=1+1" in {row["label"] for row in rows} and all(0.25 < float(row["confidence"]) <= 1 for row in rows)
    assert np.array_equal(api.embed(model, folder).embeddings, api.embed(weights, folder).embeddings)
    assert "exists already" in refusal("finetune", weights, "--data", data, "--out", model)
    assert "is not a classifier" in refusal("predict", weights, "--data", test, "--out", tmp_path / "other.csv")


def test_one_image_of_each_class_gives_a_classifier_and_no_score(weights, tmp_path, capsys):
    data = write_classes(tmp_path / "data", 4, 1)
    assert "top1" not in run_command(capsys, "finetune", weights, "--data", data, "--out", tmp_path / "m", "--json")
    run_command(capsys, "predict", tmp_path / "m", "--data", data, "--out", tmp_path / "labels.csv")
    assert [row["label"] for row in read_rows(tmp_path / "labels.csv")] == [f"class{label}" for label in range(4)]


def test_fine_tuning_is_kept_only_if_it_wins(tmp_path, capsys):
    """The features start out blank, so the frozen backbone can only guess."""
    for number in range(220):
        (tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        tint = Image.new("RGB", (8, 8), ("red", "blue")[number % 2])
        Image.blend(picture(number, 8, 8), tint, 0.5).save(tmp_path / f"data/{number % 2}/{number}.png")
    test = write_classes(tmp_path / "test", 2, 2)
    for label in range(2):
        (test / f"class{label}").rename(test / str(label))
    encoder = ImageEncoder.untrained("small", unscaled(size=8))
    torch.nn.init.zeros_(next(encoder.backbone.parameters()))
    norms = [layer for layer in encoder.backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        torch.nn.init.constant_(norm.bias, 0.1)
    encoder.save(tmp_path / "blank.safetensors")
    words = "finetune", tmp_path / "blank.safetensors", "--data", tmp_path / "data", "--val", test, "--json"
    assert run_command(capsys, *words, "--epochs", 1, "--out", tmp_path / "tuned")["backbone"] == "fine-tuned"
    ruined = run_command(capsys, *words, "--epochs", 1, "--lr", 1e30, "--out", tmp_path / "ruined")
    assert ruined["backbone"] == "frozen"


@pytest.mark.parametrize("classes", [(3, 8), range(10)])
def test_with_five_labels_a_class_the_head_is_as_good_as_a_linear_probe(classes):
    features, labels = load_digits(return_X_y=True)
    chosen = np.concatenate([np.flatnonzero(labels == label)[:5] for label in classes])
    others = np.setdiff1d(np.flatnonzero(np.isin(labels, classes)), chosen)
    everything = Labelled(torch.tensor(features, dtype=torch.float32), torch.tensor(labels))
    train = everything.rows(torch.from_numpy(chosen))
    head = fit_head(train, 10, best_penalty(train, 10))
    predicted = head(F.normalize(everything.features[others])).argmax(1).numpy()
    probe = LogisticRegression(max_iter=1000).fit(features[chosen], labels[chosen])
    assert np.mean(predicted == labels[others]) >= probe.score(features[others], labels[others]) - 0.01
    assert set(predicted) == set(classes)


def test_similar_ranks_by_the_cosines_of_embed(weights, folder, capsys):
    embeddings, names = api.embed(weights, folder)
    cosines = F.cosine_similarity(torch.tensor(embeddings), torch.tensor(embeddings[20:21]))
    words = "similar", weights, "--data", folder, "--to"
    found = run_command(capsys, *words, folder / names[20], "--k", 5, "--json")["similar"]
    assert [match["name"] for match in found] == [names[row] for row in cosines.topk(5).indices]
    assert [match["similarity"] for match in found] == pytest.approx(cosines.topk(5).values.tolist(), abs=1e-4)
    assert "one image" in refusal(*words, folder)


def test_the_search_in_cells_finds_close_pairs(monkeypatch):
    monkeypatch.setattr(search, "CELL_ROWS", 20)
    points = torch.randn(500, 32)
    pairs = search.neighbour_pairs(torch.cat([points, points + 0.1 * torch.randn(500, 32)]), 1)
    assert {tuple(pair) for pair in pairs.tolist()} == {(row, row + 500) for row in range(500)}


@pytest.mark.parametrize("seed", range(5))
def test_alignment_recovers_a_crop(seed):
    whole = textured(seed, 200).convert("L")
    left, top, right, bottom = np.random.default_rng(seed).integers(0, 20, 4).tolist()
    crop = whole.crop((left, top, 200 - right, 200 - bottom))
    first, second = (torch.tensor(np.array(each.resize((32, 32))))[None].float() for each in (crop, whole))
    alignment = Alignment.identity(1)
    for side in (8, 16, 32):
        alignment, agreement = refine(first, second, alignment, side, steps=4)
    assert alignment.scale[0].tolist() == pytest.approx([crop.width / 200, crop.height / 200], abs=0.01)
    assert alignment.shift[0].tolist() == pytest.approx([(left - right) / 200, (top - bottom) / 200], abs=0.01)
    assert agreement > 0.98


def test_duplicates_are_copies_and_not_look_alikes(weights, tmp_path, capsys):
    data = tmp_path / "data"
    data.mkdir()
    for number in range(30):
        textured(number).save(data / f"{number}.png")
    textured(0).resize((50, 50)).save(data / "0-small.png")
    textured(1).save(data / "1-jpeg.jpg", quality=40)
    textured(2).crop((8, 2, 90, 88)).save(data / "2-crop.jpg")
    shutil.copy(data / "2.png", data / "2-same.png")
    edited = textured(3)
    edited.paste(textured(99, 24), (30, 30))
    edited.save(data / "3-edited.png")
    for name, colour in {"white": "white", "white-too": "white", "grey": "silver"}.items():
        Image.new("RGB", (40 + len(name), 40), colour).save(data / f"{name}.png")
    (data / "bad.jpg").touch()

    result = run_command(capsys, "duplicates", weights, "--data", data, "--out", tmp_path / "pairs.csv", "--json")
    groups = {}
    for row in read_rows(tmp_path / "pairs.csv"):
        groups.setdefault(row["group"], set()).update([row["first"], row["second"]])
    assert sorted(map(sorted, groups.values())) == [
        ["0-small.png", "0.png"],
        ["1-jpeg.jpg", "1.png"],
        ["2-crop.jpg", "2-same.png", "2.png"],
        ["white-too.png", "white.png"],
    ]
    assert (result["pairs"], result["groups"], result["bad_files"]) == (6, 4, 1)
    one = run_command(capsys, "duplicates", weights, "--data", data / "0.png", "--out", tmp_path / "no.csv", "--json")
    assert one["pairs"] == 0


def test_the_transform_gives_what_embed_sees(weights, tmp_path):
    image = picture(0, 41, 57)
    clear = image.convert("RGBA")
    clear.putalpha(picture(1, 41, 57).convert("L"))
    turned = Image.Exif()
    turned[0x0112] = 6
    image.save(tmp_path / "turned.jpg", exif=turned)
    clear.save(tmp_path / "clear.png")
    for mode in ("RGB", "L", "P", "1"):
        image.convert(mode).save(tmp_path / f"{mode}.png")
    Image.fromarray(np.array(image.convert("L"), np.uint16) * 16).save(tmp_path / "deep.png")

    embeddings, names = api.embed(weights, tmp_path)
    transform = pickle.loads(pickle.dumps(api.transform(weights, data=tmp_path)))
    views = torch.stack([transform(Image.open(tmp_path / name)) for name in names])
    features = api.load_backbone(weights)(views).detach().numpy()
    assert len(names) == 7 and np.abs(features - embeddings).max() < 0.01 * embeddings.std(0).max()
