"""RankMe and LiDAR, against their definitions, and in the log, `eval` and `compare`."""

import json
import shutil

import numpy as np
import pytest
import scipy.linalg
import torch

from support import CPU, metrics, refusal, run_command, train, unscaled
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.tasks.image_scores import affordable_passes
from viewmill.evaluation.label_free import embed_sample
from viewmill.models.encoders.images import ImageEncoder, load_image_encoder
from viewmill.pipelines.images.sources import open_source


def exponential_entropy(weights, epsilon):
    shares = weights / weights.sum() + epsilon
    return np.exp(-sum(share * np.log(share) for share in shares))


def slow_rankme(features):
    return exponential_entropy(np.linalg.svd(features.astype(np.float64), compute_uv=False), 1e-7)


def slow_lidar(features):
    features = features.astype(np.float64)
    images, views, width = features.shape
    between = np.zeros((width, width))
    within = 1e-4 * np.eye(width)
    for image in features:
        offset = image.mean(0) - features.mean((0, 1))
        between += np.outer(offset, offset) / (images - 1)
        for view in image:
            within += np.outer(view - image.mean(0), view - image.mean(0)) / (images * (views - 1))
    root = scipy.linalg.fractional_matrix_power(within, -0.5).real
    return exponential_entropy(np.linalg.eigvalsh(root @ between @ root).clip(min=0), 1e-8)


@pytest.mark.parametrize("seed", range(12))
def test_both_equal_their_definitions(seed):
    generator = np.random.default_rng(seed)
    images, views, width = generator.integers((2, 2, 1), (60, 6, 40))
    mixing = generator.normal(size=(width, width)) * generator.uniform(size=width) ** 3
    signal = generator.normal(size=(images, 1, width)) @ mixing
    features = 10.0 ** (seed % 4 - 2) * (1 + signal + 0.3 * generator.normal(size=(images, views, width)))
    features = features.astype(np.float32)
    assert api.rankme(features[:, 0]) == pytest.approx(slow_rankme(features[:, 0]), rel=1e-5)
    assert api.lidar(torch.from_numpy(features)) == pytest.approx(slow_lidar(features), rel=1e-4)


def test_noise_raises_rankme_and_not_lidar():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(2000, 4, 20))
    features[..., :3] = generator.normal(size=(2000, 1, 3)) + 0.01 * features[..., :3]
    assert api.rankme(features[:, 0]) == pytest.approx(20, abs=0.1)
    assert api.lidar(features) == pytest.approx(3, abs=0.1)


def test_collapse_scores_one_and_bad_features_are_refused():
    rounded = 1 + 1e-7 * np.random.default_rng(0).normal(size=(50, 4, 30))
    for features in (rounded, np.zeros((50, 4, 30))):
        assert [api.rankme(features[:, 0]), api.lidar(features)] == pytest.approx([1, 1], abs=1e-3)
    for score, features in ((api.rankme, rounded), (api.lidar, rounded[:, :1]), (api.rankme, [[np.nan]])):
        with pytest.raises(api.UserError, match="The features"):
            score(features)


@pytest.fixture(scope="module")
def unlabelled(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("label-free")
    (root / "images").mkdir()
    for number, path in enumerate(sorted(folder.glob("*/*"))[::2]):
        shutil.copy(path, root / "images" / f"{number}.jpg")
    (root / "images/bad.jpg").write_bytes(b"no picture")
    train("simclr", root / "images", root / "run", steps=5, **{"monitor.evaluations": 2})
    return root


def test_the_log_eval_compare_and_the_api_agree_without_labels(unlabelled, tmp_path, capsys):
    run = unlabelled / "run"
    data = unlabelled / "images"
    logged = [row for row in metrics(run) if "lidar" in row]
    assert [row["step"] for row in logged] == [2, 5]
    expected = pytest.approx([logged[-1]["rankme"], logged[-1]["lidar"]], rel=1e-3)
    assert logged[-1]["rankme"] == pytest.approx(slow_rankme(api.embed(run, data).embeddings), rel=1e-3)
    assert json.loads((run / "run.json").read_text())["scores"]["lidar_samples"] == 32
    assert list(api.label_free_scores(run, data)[:2]) == expected
    result = run_command(capsys, "eval", "label-free", run, "--data", data, "--json")
    assert [result["rankme"], result["lidar"]] == expected
    assert (result["images"], result["bad_files"]) == (32, 1)

    blind = ImageEncoder.untrained("small", unscaled(size=16))
    torch.nn.init.zeros_(next(blind.backbone.parameters()))
    blind.save(tmp_path / "blind.safetensors")
    page = tmp_path / "compare.html"
    result = run_command(capsys, "compare", tmp_path / "blind.safetensors", run, "--out", page, "--json")
    best, worst = result["models"]
    assert [best["rankme"], best["lidar"]] == expected
    assert worst["lidar"] == 1 and f"cannot know which model is best. {run} has the highest" in result["verdict"]
    assert f"<td>{best['lidar']:.1f}</td>" in page.read_text()
    assert "label-free" in refusal("eval", "knn", run, "--data", data)
    assert "two readable images" in refusal("eval", "label-free", run, "--data", data / "0.jpg")


def test_views_are_grouped_by_image_whatever_the_batch(unlabelled):
    encoder = load_image_encoder(unlabelled / "run")
    source = open_source(unlabelled / "images")
    views = embed_sample(encoder, source, CPU, batch_size=12).augmented
    torch.testing.assert_close(views, embed_sample(encoder, source, CPU, batch_size=200).augmented, atol=1e-3, rtol=0)
    assert 0 < views.var(1).mean() < views.var(0).mean()


def test_a_short_run_spends_little_on_them():
    config, _ = load_config("simclr-imagenet", {"epochs": 10, "batch_size": 100})
    trained_views = 2 * 10 * 50_000
    assert 0 < config.monitor.evaluations * affordable_passes(config, 50_000, CPU) < trained_views / 20
