"""Scores of text, graphs and recommenders are of unseen samples, with an interval and a simple baseline beside them."""

import json
import random

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import Ridge

from held_support import train_held, write_tu
from support import CPU, refusal, run_command
from viewmill import api
from viewmill.evaluation import item_baselines
from viewmill.evaluation.folds import Folds
from viewmill.evaluation.text_scores import LabelledSentences, ScoredPairs
from viewmill.models.encoders.recommender import load_recommender
from viewmill.pipelines.graphs.files import read_graphs
from viewmill.pipelines.interactions.files import Pairs, read_pairs
from viewmill.pipelines.interactions.splits import split_pairs


def write_rows(path, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def test_ranking_leaves_out_trained_pairs_and_masks_validation_items(held, tmp_path, capsys):
    held_out = read_pairs(held / "held-out.csv").pairs.tolist()
    test = held_out[::3]
    val = [pair for pair in held_out if pair not in test]
    run = train_held("sgl", held, tmp_path / "run", steps=4, val=write_rows(tmp_path / "val.csv", val))
    assert "pairs.csv: 360 pairs in use" in capsys.readouterr().err
    assert "was trained on" in refusal("eval", "rank", run, "--data", held / "pairs.csv")

    # With 60 items, 9 trained on and 2 masked, a list of 49 holds all the others.
    everything = ("--data", held / "pairs.csv", "--data", held / "held-out.csv")
    scores = run_command(capsys, "eval", "rank", run, *everything, "--k", 49, "--json")
    assert list(scores["left_out"].values()) == [360, 80]
    assert (scores["pairs"], scores["recall_samples"]) == (40, 40)
    assert scores["recall"] == scores["popularity"]["recall"] == scores["ease"]["recall"] == 1

    scores = run_command(capsys, "eval", "rank", run, "--data", tmp_path / "val.csv", "--json")
    recorded = json.loads((run / "run.json").read_text())["scores"]
    assert (scores["recall"], scores["ease"]["recall"]) == pytest.approx((recorded["recall"], recorded["ease_recall"]))
    assert scores["recall_low"] < scores["recall"] < scores["recall_high"]
    offered = {(user, item) for user, _, item, _ in load_recommender(run).recommendations(["user 0"], 60, CPU)}
    assert len(offered) == 49 and offered.isdisjoint(val)


@pytest.mark.parametrize("split", ["random", "time"])
def test_one_file_is_split_and_read_again_as_the_run_read_it(tmp_path, capsys, split):
    generator = random.Random(0)
    days = [(user, day, item) for user in range(12) for day, item in enumerate(generator.sample(range(30), 10), 1)]
    liked = [(f"2024-03-{day:02}", item, f"u{user}", 5) for user, day, item in days]
    rows = generator.sample([*liked, ("2024-01-01", 99, "u0", 2)], 121)
    data = write_rows(tmp_path / "all.csv", rows)
    settings = {"columns": "3,2,4", "min_rating": 3, "split": split, "steps": 2, "batch_size": 8}
    run = api.train("lightgcn-base", data, tmp_path / "run", **settings)
    recommender = load_recommender(run)
    trained = set(recommender.training_pairs.tolist())
    validated = set(recommender.validation.tolist())
    assert (len(trained), len(validated), len(trained | validated)) == (96, 12, 108)
    assert (trained == {(f"u{user}", str(item)) for user, day, item in days if day <= 8}) == (split == "time")
    assert (validated == {(f"u{user}", str(item)) for user, day, item in days if day == 9}) == (split == "time")
    assert "best_step" in json.loads((run / "run.json").read_text())
    for flags in ((), ("--columns", "3,2,4"), ("--columns", "3", "2", "4")):
        assert run_command(capsys, "eval", "rank", run, "--data", data, *flags, "--json")["pairs"] == 12


def test_a_split_keeps_its_shares_and_a_pair_of_every_user_whatever_the_order_of_rows(tmp_path):
    rows = [(user, item) for user in range(3000) for item in range(user % 6 + 1)]
    train, val = split_pairs(read_pairs(write_rows(tmp_path / "a.csv", rows)), 0.1, 0.2, seed=1)
    again, _ = split_pairs(read_pairs(write_rows(tmp_path / "b.csv", rows[::-1])), 0.1, 0.2, seed=1)
    assert set(train.pairs.tolist()) == set(again.pairs.tolist())
    assert len(train.pairs.users.distinct) == 3000
    assert [len(train.pairs) / len(rows), len(val) / len(rows)] == pytest.approx([0.7, 0.1], abs=0.02)


def test_ease_is_a_ridge_regression_for_each_item_and_knn_a_shrunk_cosine(monkeypatch):
    likes = (np.random.default_rng(0).random((50, 12)) < 0.6).astype(np.float32)
    weights = item_baselines.ease_weights(sparse.csr_array(likes))
    ridge = Ridge(alpha=4 * likes.sum() / 12, fit_intercept=False).fit(likes[:, 1:], likes[:, 0])
    np.testing.assert_allclose(weights[:, 0], [0, *ridge.coef_], atol=1e-5)

    monkeypatch.setattr(item_baselines, "MOST_EASE_ITEMS", 11)
    monkeypatch.setattr(item_baselines, "SIMILARITIES_AT_ONCE", 40)
    monkeypatch.setattr(item_baselines, "NEIGHBOURS", 11)
    users, items = likes.nonzero()
    name, scorer = item_baselines.item_baseline(Pairs.of(users.astype(str).tolist(), items.astype(str).tolist()))
    cosines = likes.T @ likes / (np.outer(likes.sum(0), likes.sum(0)) ** 0.5 + 10) * (1 - np.eye(12))
    assert name == "item_knn"
    np.testing.assert_allclose(scorer(torch.arange(50)), likes @ cosines, atol=1e-5)


def test_copies_of_a_graph_cannot_give_away_its_label(tmp_path):
    generator = random.Random(0)
    graphs = [(12, [tuple(generator.sample(range(12), 2)) for _ in range(20)]) for _ in range(60)]
    file = read_graphs(write_tu(tmp_path / "set", graphs * 3, generator.choices("01", k=60) * 3))
    folds = Folds(file)
    assert (folds.repeats, folds.degree_baseline["accuracy_samples"]) == (120, 60)
    assert folds.degree_baseline["accuracy_low"] < 50
    assert Folds(file, keep_repeats=True).degree_baseline["accuracy_low"] > 65


def test_degree_tells_hubs_from_leaves_and_one_class_gives_no_score(held, tmp_path):
    assert Folds(read_graphs(held / "edges.csv", held / "roles.csv")).degree_baseline["accuracy"] == 100
    leaves = write_rows(tmp_path / "leaves.csv", [(f"leaf{leaf}", "leaf") for leaf in range(60)])
    assert "two classes" in Folds(read_graphs(held / "edges.csv", leaves)).shortage


def test_a_probe_never_fits_a_sentence_that_it_scores(tmp_path):
    rows = [(f"sentence number {row}", row % 2) for row in range(40)]
    train = write_rows(tmp_path / "train.csv", rows)
    val = write_rows(tmp_path / "val.csv", [(text.upper(), label) for text, label in rows[:6]] + [("a new one", 1)])
    sentences = LabelledSentences([train], val)
    assert sentences.shared == 6 and "train.csv: 34 sentences in use" in sentences.account
    assert LabelledSentences([train, train]).shared > 8
    with pytest.raises(api.UserError, match="one class gives no score"):
        LabelledSentences([train], write_rows(tmp_path / "one.csv", [("text", "label"), ("a", 1), ("b", 1)]))


def test_spearmans_interval_covers_the_truth_95_times_in_100():
    generator = np.random.default_rng(0)
    truth = 600 / np.pi * np.arcsin(0.7 / 2)  # of a normal pair whose correlation is 0.7
    covered = 0
    for _ in range(500):
        ours, theirs = generator.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 60).T
        estimate = ScoredPairs([], [], theirs.tolist(), "").spearman(ours)
        covered += estimate.low < truth < estimate.high
    assert covered / 500 == pytest.approx(0.95, abs=0.025)


def test_text_trains_on_every_file(held, tmp_path, capsys):
    more = write_rows(tmp_path / "more.txt", [["a new cat"], ["a new dog"], ["a new cat"]])
    run = train_held("simcse", held, tmp_path / "run", data=[held / "sentences.txt", more], steps=1)
    assert json.loads((run / "run.json").read_text())["data"]["samples"] == 98
    assert "more.txt: 2 sentences in use\n  1 left out: it has come before (line 3)" in capsys.readouterr().err
