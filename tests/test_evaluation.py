import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as scores
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from support import final_state, picture, refusal, run_command, train, write_classes
from viewmill import api
from viewmill.evaluation import knn
from viewmill.evaluation.clustering import agreement, best_clusters, write_clusters
from viewmill.evaluation.features import Labelled
from viewmill.evaluation.finetune import balanced_subset
from viewmill.evaluation.linear import linear_probe
from viewmill.pipelines.images.sources import open_source


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return train("simclr", folder, tmp_path_factory.mktemp("run"), steps=12)


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    """It lacks the first class, so numbering classes by position would get every label wrong."""
    root = write_classes(tmp_path_factory.mktemp("val"), 4, 4, seed=1)
    shutil.rmtree(root / "class0")
    return root


@pytest.fixture(scope="module")
def digits():
    features, labels = map(torch.tensor, load_digits(return_X_y=True))
    return Labelled(features[:1200].float(), labels[:1200]), Labelled(features[1200:].float(), labels[1200:])


@pytest.mark.parametrize("k", [1, 7, 200])
def test_knn_agrees_with_scikit_learn(digits, monkeypatch, k):
    monkeypatch.setattr(knn, "BANK_ROWS", 700)
    bank, queries = digits
    peer = KNeighborsClassifier(k, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07)).fit(
        bank.features, bank.labels
    )
    assert knn.knn_predict(bank, queries.features, k).tolist() == peer.predict(queries.features).tolist()


def test_the_linear_probe_agrees_with_scikit_learn(digits):
    bank, queries = digits
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(bank.features, bank.labels)
    assert linear_probe(bank, queries)["top1"] == pytest.approx(
        100 * peer.score(queries.features, queries.labels), abs=1
    )


@pytest.mark.parametrize(("clusters", "classes"), [(1, 1), (1, 4), (3, 7), (9, 4)])
def test_cluster_scores_agree_with_scikit_learn(clusters, classes):
    labels = torch.randint(classes, (300,))
    found = 5 * torch.where(torch.rand(300) < 0.6, labels % clusters, torch.randint(clusters, (300,)))
    ours = agreement(found, labels)
    assert ours["nmi"] == pytest.approx(
        100 * scores.normalized_mutual_info_score(labels, found, average_method="geometric"), abs=1e-6
    )
    assert ours["ari"] == pytest.approx(100 * scores.adjusted_rand_score(labels, found), abs=1e-6)


def test_cluster_accuracy_is_one_to_one_and_not_purity():
    assert agreement(torch.tensor([0, 0, 1, 1, 2]), torch.tensor([5, 5, 5, 5, 6]))["acc"] == 60


def test_clustering_digits_agrees_with_scikit_learn(digits):
    bank, _ = digits
    peer = torch.tensor(KMeans(10, n_init=10, random_state=0).fit_predict(normalize(bank.features)))
    assert agreement(best_clusters(bank.features, 10), bank.labels) == pytest.approx(
        agreement(peer, bank.labels), abs=3
    )


def test_file_names_stay_text_in_a_spreadsheet(tmp_path):
    picture(0).save(tmp_path / "=1+1.jpg")
    write_clusters(tmp_path / "clusters.csv", open_source(tmp_path), torch.tensor([3]))
    assert (tmp_path / "clusters.csv").read_text().splitlines() == ["name,cluster", "./=1+1.jpg,3"]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("words", "key"),
    [
        (["knn", "--k", 5], "top1"),
        (["knn", "--block", 2], "top1"),
        (["linear"], "top1"),
        (["linear", "--augmented", "--epochs", 80], "top1"),
        (["cluster"], "acc"),
    ],
    ids=str,
)
def test_protocols_tell_colours_apart_when_a_class_is_missing(run, folder, val, capsys, words, key):
    result = run_command(
        capsys, "eval", words[0], run, *words[1:], "--data", folder, "--val", val, "--untrained", "--json"
    )
    assert result[key] > 70 and result["untrained"][key] > 50


def test_finetuning_takes_balanced_shares_and_leaves_the_run_alone(run, folder, val, capsys):
    before = (run / "backbone.safetensors").read_bytes()
    result = run_command(capsys, "eval", "finetune", run, "--data", folder, "--val", val, "--json")
    assert [result[share]["labelled_images"] for share in ("1%", "10%")] == [4, 8] and result["10%"]["top1"] > 70
    assert (run / "backbone.safetensors").read_bytes() == before
    labels = np.repeat([0, 1, 2], [500, 100, 3])
    assert np.bincount(labels[balanced_subset(np.arange(603), labels, 0.1)]).tolist() == [50, 10, 1]


def test_evaluation_mistakes(run, folder, val, tmp_path):
    assert "lacks: class0" in refusal("eval", "knn", run, "--data", val, "--val", folder)
    assert "no labels" in refusal("eval", "knn", run, "--data", folder / "class0")
    assert "against itself" in refusal("eval", "knn", run, "--data", folder, "--val", folder)
    assert "no block 9" in refusal("eval", "knn", run, "--data", folder, "--block", 9)
    assert "does not exist" in refusal("eval", "knn", tmp_path / "gone", "--data", folder)
    assert "no checkpoint" in refusal("eval", "knn", tmp_path, "--data", folder)


def test_embed_matches_a_plain_loop_and_leaves_out_bad_files(run, folder, tmp_path, capsys):
    from torchvision.transforms.functional import normalize, to_tensor

    for number in range(3):
        picture(number, 64, 64).save(tmp_path / f"é{number}.png")
    (tmp_path / "bad.jpg").write_text("no")
    run_command(capsys, "embed", run, "--data", tmp_path, "--out", tmp_path / "out.npz")
    stored, backbone = np.load(tmp_path / "out.npz"), api.load_backbone(run)
    assert stored["names"].tolist() == ["é0.png", "é1.png", "é2.png"]
    images = torch.stack(
        [to_tensor(picture(number, 64, 64).resize((32, 32), Image.Resampling.BILINEAR)) for number in range(3)]
    )
    expected = backbone(normalize(images, backbone.preprocessing["mean"], backbone.preprocessing["std"]))
    np.testing.assert_allclose(stored["embeddings"], expected.detach(), atol=0.02)
    assert "exists already" in refusal("embed", run, "--data", folder, "--out", tmp_path / "out.npz")


def test_a_running_run_is_read_from_its_checkpoint(run, tmp_path):
    running = shutil.copytree(run, tmp_path / "run")
    (running / "backbone.safetensors").unlink()
    assert torch.equal(api.load_backbone(running).net[0][0].weight, final_state(run)["method/backbone.net.0.0.weight"])


def test_the_report_is_whole_and_keeps_names_as_text(run, folder, tmp_path, capsys):
    data = shutil.copytree(folder, tmp_path / "<script>data")
    (data / "class0").rename(data / r"$\bad$")
    continued = train("simclr", data, tmp_path / "<i>run", steps=2, weights=str(run))
    run_command(capsys, "eval", "knn", continued, "--data", data)
    run_command(capsys, "report", continued)
    page = (continued / "report.html").read_text()
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;data" in page
    assert page.count("<img") == page.count('src="data:image/png') >= 8
    for words in (
        "random weights",
        "source weights",
        "trained",
        "eval knn",
        "Where the time went",
        "Nearest neighbours",
        "Map of the features",
        "Views",
    ):
        assert words in page
    shutil.rmtree(data)
    run_command(capsys, "report", continued)
    assert "are left out" in (continued / "report.html").read_text()
