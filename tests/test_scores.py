"""Scores that can be trusted: no shared images, no single class, a fitting k, and honest intervals."""

import contextlib
import io
import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from sklearn import metrics as sklearn_metrics
from sklearn.datasets import load_digits

from support import CPU, encoded, picture, refusal, run_command, train, unscaled, write_classes
from viewmill.api import UserError
from viewmill.engine.tasks.image_scores import ImageScorer
from viewmill.evaluation import knn
from viewmill.evaluation.accuracy import balanced_accuracy
from viewmill.evaluation.clustering import cluster_scores, matched_samples
from viewmill.evaluation.copies import same_picture
from viewmill.evaluation.features import Labelled
from viewmill.evaluation.pairs import LabelledPair
from viewmill.models.encoders.images import ImageEncoder
from viewmill.pipelines.images.pixels import RGB
from viewmill.pipelines.images.sources import open_source


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return train("simclr", folder, tmp_path_factory.mktemp("run"), steps=2)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_unrelated(root, seeds):
    """The labels say nothing of the pictures, so only a leak can score above chance."""
    for seed in seeds:
        save(picture(seed), root / f"class{seed % 4}" / f"{seed}.png")
    return root


def bank_names(train_folder, val_folder=None):
    pair = LabelledPair(open_source(train_folder), open_source(val_folder) if val_folder else None)
    sides = pair.sides(ImageEncoder.untrained("small", unscaled()), CPU)
    return {pair.train.name(image) for image in sides.bank}, sides


@pytest.mark.parametrize("packing", [None, [], ["--short-side", 40], ["--raw", "--short-side", 32]], ids=str)
def test_shared_images_are_left_out_of_the_bank_and_counted(run, tmp_path, capsys, packing):
    data = write_unrelated(tmp_path / "data", range(60))
    clean = write_unrelated(tmp_path / "clean", range(40))
    val = write_unrelated(tmp_path / "val", range(40, 70))
    if packing is not None:
        run_command(capsys, "pack", val, tmp_path / "val.pack", *packing)
        val = tmp_path / "val.pack"
    leaky, honest = (
        run_command(capsys, "eval", "knn", run, "--data", each, "--val", val, "--json") for each in (data, clean)
    )
    assert (leaky["shared_images"], honest["shared_images"]) == (20, 0)
    assert leaky | {"shared_images": 0} == honest
    assert (honest["bank_images"], honest["top1_samples"]) == (40, 30)


def test_a_whole_copy_is_scored_like_a_held_out_fifth(run, tmp_path, capsys):
    data = write_unrelated(tmp_path / "data", range(60))
    copy = shutil.copytree(data, tmp_path / "copy")
    copied = run_command(capsys, "eval", "knn", run, "--data", data, "--val", copy, "--json")
    assert copied == run_command(capsys, "eval", "knn", run, "--data", data, "--json") | {"shared_images": 60}


def test_duplicates_do_not_cross_the_held_out_fifth(tmp_path):
    write_unrelated(tmp_path, range(40))
    for seed in range(40):
        save(picture(seed).resize((60, 45)), tmp_path / f"class{seed % 4}" / f"{seed}.again.jpg", quality=70)
    bank, sides = bank_names(tmp_path)
    scored = {open_source(tmp_path).name(image).split(".")[0] for image in sides.val}
    assert scored.isdisjoint(name.split(".")[0] for name in bank)
    assert len(bank) == 2 * (40 - len(scored))


def test_look_alikes_are_not_copies(tmp_path):
    digits = load_digits()
    ones_and_sixes = np.flatnonzero(np.isin(digits.target, (1, 6)))
    for number in ones_and_sixes:
        image = Image.fromarray((15 * digits.images[number]).astype(np.uint8))
        save(image, tmp_path / str(digits.target[number]) / f"{number}.png")
    assert bank_names(tmp_path)[1].shared_images == 0


def test_a_small_defect_or_another_colour_makes_another_picture():
    whole = picture(0, 300, 400)
    scratched = whole.copy()
    scratched.paste("white", (200, 150, 212, 162))
    assert same_picture(encoded(whole), encoded(whole.resize((120, 90)), quality=60), RGB)
    assert not same_picture(encoded(whole), encoded(scratched), RGB)
    assert not same_picture(encoded(whole), encoded(whole.convert("L")), RGB)


@pytest.mark.parametrize("protocol", ["knn", "linear", "finetune", "cluster"])
def test_one_class_gives_no_score(run, folder, tmp_path, protocol):
    lone = write_classes(tmp_path, 1, 12)
    assert "one class" in refusal("eval", protocol, run, "--data", lone)
    assert "one class" in refusal("eval", protocol, run, "--data", folder, "--val", lone)


def test_k_lets_a_rare_class_win_and_stays_200_for_cifar():
    generator = torch.Generator().manual_seed(0)

    def blobs(*sizes):
        labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        return Labelled(8 + 2 * torch.eye(8)[labels] + torch.randn(len(labels), 8, generator=generator), labels)

    bank, val = blobs(300, 30), blobs(200, 200)
    assert knn.knn_accuracy(bank, val, k=200) < 55 < 70 < knn.knn_accuracy(bank, val)
    assert knn.suitable_k(torch.arange(50_000) % 10) == knn.suitable_k(torch.arange(50_000) % 100) == 200


@pytest.mark.parametrize(("sizes", "recalls"), [((300, 20), (0.98, 0.5)), ((30,) * 5, (0.9, 0.8, 0.7, 0.6, 0.9))])
def test_balanced_accuracy_and_how_often_its_interval_holds_the_truth(sizes, recalls):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    draws = generator.random((500, len(labels))) < np.array(recalls)[labels]
    estimates = [balanced_accuracy(torch.tensor(hits), torch.tensor(labels)) for hits in draws]
    predicted = np.where(draws[0], labels, (labels + 1) % len(sizes))
    assert estimates[0].value == pytest.approx(sklearn_metrics.balanced_accuracy_score(labels, predicted))
    assert 0.92 < np.mean([each.low <= np.mean(recalls) <= each.high for each in estimates]) < 0.99


def test_sparse_matching_agrees_with_the_dense_solver():
    generator = np.random.default_rng(0)
    for _ in range(40):
        labels, clusters = (generator.integers(generator.integers(1, 15), size=40) for _ in range(2))
        table = sklearn_metrics.cluster.contingency_matrix(clusters, labels)
        expected = table[linear_sum_assignment(table, maximize=True)].sum()
        assert matched_samples(torch.tensor(clusters), torch.tensor(labels)) == expected


def test_twenty_thousand_classes_are_matched_without_a_dense_table():
    labels = torch.arange(60_000) % 20_000
    clusters = torch.cat([labels[:40_000], torch.randperm(20_000).roll(1) + 20_000])
    tracemalloc.start()
    matched = matched_samples(clusters, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert matched == 40_000
    assert peak < 50e6


def test_cluster_intervals_narrow_with_more_samples():
    def width(samples):
        labels = torch.arange(samples) % 4
        scores = cluster_scores(torch.where(torch.arange(samples) % 5 == 0, 0, labels), labels)
        return np.array([scores[f"{name}_high"] - scores[f"{name}_low"] for name in ("acc", "nmi", "ari")])

    assert width(100) / width(1600) == pytest.approx(4, rel=0.25)


def test_a_run_with_bad_files_and_odd_class_names_is_scored_and_reported(tmp_path, capsys):
    data = write_classes(tmp_path / "data", 4, 14)
    for number in range(12):
        (data / f"class{number % 4}" / f"empty{number}.jpg").touch()
    with contextlib.suppress(OSError):  # some file systems take only UTF-8
        (data / "class0").rename(data / os.fsdecode(b"caf\xe9"))
    settings = {"loading.max_bad_share": 0.5, "monitor.evaluations": 1}
    run = train("simclr", data, tmp_path / "run", steps=2, **settings)
    during = json.loads((run / "run.json").read_text())["scores"]
    after = run_command(capsys, "eval", "knn", run, "--data", data, "--json")
    assert after["bad_files"] == 12 and after["bank_images"] + after["top1_samples"] == 56
    for name in ("top1", "top1_low", "top1_samples", "balanced_top1", "k", "bad_files"):
        assert during[f"knn_{name}"] == after[name]
    run_command(capsys, "report", run)
    page = (run / "report.html").read_text()
    assert "12 bad file(s)" in page and f"n = {after['top1_samples']}<" in page


def test_eval_takes_several_sets_and_roots_with_splits(run, tmp_path, capsys):
    write_unrelated(tmp_path / "root/train", range(20))
    write_unrelated(tmp_path / "root/test", range(20, 28))
    more = write_unrelated(tmp_path / "more", range(30, 42))
    errors = io.StringIO()
    with contextlib.redirect_stderr(errors):
        result = run_command(capsys, "eval", "knn", run, "--data", tmp_path / "root", "--data", more, "--json")
    assert (result["bank_images"], result["top1_samples"]) == (32, 8)
    assert "32 images in 4 classes" in errors.getvalue()
    both = ["--val", tmp_path / "root/test", "--val", more]
    assert run_command(capsys, "eval", "knn", run, "--data", tmp_path / "root", *both, "--json")["top1_samples"] == 20


def test_step_0_of_a_run_equals_eval_of_its_weights_whatever_their_crop(tmp_path, capsys):
    data = write_unrelated(tmp_path / "data", range(200))
    source = train("simclr", data, tmp_path / "source", steps=1, centre_share=0.5)
    run = train("simclr", data, tmp_path / "run", steps=1, weights=str(source), **{"monitor.evaluations": 1})
    start = json.loads((run / "run.json").read_text())["starting_scores"]
    alone = run_command(capsys, "eval", "knn", source, "--data", data, "--json")
    assert (start["knn_top1"], start["knn_balanced_top1"]) == (alone["top1"], alone["balanced_top1"])


def test_scoring_keeps_to_the_batch_size_that_it_is_given(folder):
    encoder = ImageEncoder.untrained("small", unscaled())
    sizes = []
    next(each for each in encoder.backbone.modules() if isinstance(each, torch.nn.Conv2d)).register_forward_hook(
        lambda layer, inputs, output: sizes.append(len(output))
    )
    scorer = ImageScorer(open_source(folder), None)
    assert scorer.evaluate(encoder, CPU, 100, None, batch_size=5) == scorer.evaluate(encoder, CPU, 100, None, 3)
    assert max(sizes) == 5


def test_unreadable_validation_files_and_diverged_weights_are_refused(folder, tmp_path):
    for path in write_classes(tmp_path, 2, 3).glob("*/*"):
        path.write_text("not a picture")
    with pytest.raises(UserError, match="can be read"):
        ImageScorer(open_source(folder), open_source(tmp_path))
    encoder = ImageEncoder.untrained("small", unscaled())
    next(encoder.backbone.parameters()).data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        ImageScorer(open_source(folder), None).evaluate(encoder, CPU, 100, None)
