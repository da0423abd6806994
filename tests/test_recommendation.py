import csv
import json
import math
from collections import Counter, defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from held_support import open_run, train_held
from support import DEVICE, refusal, run_command
from viewmill import api
from viewmill.evaluation.ranking import HeldOutPairs
from viewmill.models.encoders.recommender import Recommender
from viewmill.pipelines.interactions.feed import GraphDrops, TripleFeed
from viewmill.pipelines.interactions.files import Pairs, read_pairs
from viewmill.pipelines.order import Order


def dense(matrix):
    rows = matrix.rows
    return matrix.weights.new_zeros(len(rows), len(rows)).index_put_((rows.owners, rows.values), matrix.weights)


def plainly_normalised(adjacency):
    scales = adjacency.sum(1).pow(-0.5).nan_to_num(0, 0)
    return scales[:, None] * adjacency * scales


def open_feed(pairs, **drops):
    backbone = Recommender.untrained(pairs, 4, 3).backbone
    return TripleFeed(backbone.links.to(DEVICE), backbone.users, 3, GraphDrops(**drops))


@pytest.mark.kernels
@pytest.mark.parametrize("drop", ["edges", "nodes", "layers"])
def test_views_last_an_epoch_and_have_their_own_degrees(held, drop):
    feed = open_feed(read_pairs(held / "pairs.csv").pairs, drop=drop, ratio=0.25)
    first, last, later = (
        [[dense(each) for each in view] for view in batch.stacks]
        for batch in feed.batches(Order(360, 100, 0), [0, 2, 3])
    )
    assert_close(first, last)
    assert not torch.equal(first[0][0], later[0][0]) and not torch.equal(first[0][0], first[1][0])
    assert torch.equal(first[0][0], first[0][2]) == (drop != "layers")
    for matrix in first[0]:
        kept = (matrix > 0).float()
        assert torch.equal(kept, kept.T)
        assert_close(matrix, plainly_normalised(kept))
        assert kept[:40].any(1).sum() == 30 if drop == "nodes" else kept.sum() == 2 * 270


@pytest.mark.kernels
def test_triples_are_uniform_over_users_then_over_the_items_that_they_have_and_lack():
    owned = {"a": "03", "b": "1", "c": "0124", "greedy": "01234"}
    pairs = [user for user, items in owned.items() for _ in items], [item for items in owned.values() for item in items]
    (batch,) = open_feed(Pairs.of(*pairs)).batches(Order(30_000, 30_000, 0), [0])
    for row, has in ((1, True), (2, False)):
        found = Counter(("abc"[user], str(item - 4)) for user, item in batch.nodes[[0, row]].T.tolist())
        options = {user: [item for item in "01234" if (item in owned[user]) == has] for user in "abc"}
        expected = {(user, item): 10_000 / len(items) for user, items in options.items() for item in items}
        assert found == pytest.approx(expected, rel=0.08)


@pytest.mark.kernels
@pytest.mark.parametrize("method", ["sgl", "sgl layers", "lightgcn"])
def test_the_loss_and_its_gradient_follow_the_formula(held, tmp_path, method):
    run = open_run(method, held, tmp_path, batch_size=128)
    model, (batch,) = run.method.to(DEVICE), run.task.batches(run.order, [0])
    table, (users, liked, lacked), links = model.backbone.table, batch.nodes, model.backbone.links

    def smoothed(matrices):
        layers = [table]
        for matrix in matrices:
            layers.append(matrix @ layers[-1])
        return torch.stack(layers).mean(0)

    adjacency = table.new_zeros(len(table), len(table)).index_put_((links.owners, links.values), table.new_ones(()))
    whole = smoothed([plainly_normalised(adjacency)] * 3)
    first, second = (F.normalize(smoothed(map(dense, view))) for view in batch.stacks)
    plain = -F.logsigmoid((whole[users] * (whole[liked] - whole[lacked])).sum(1)).sum()
    plain += 1e-4 / 2 * table[batch.nodes].square().sum()
    for nodes, others, start in ((users, second[:40], 0), (liked, second[40:], 40)) * (method != "lightgcn"):
        plain += 0.005 * F.cross_entropy(first[nodes] @ others.T / 0.2, nodes - start, reduction="sum")
    assert_close(
        *((each, torch.autograd.grad(each, table)) for each in (model(batch).loss, plain)), atol=1e-3, rtol=1e-4
    )


@pytest.mark.kernels
def test_lists_use_the_users_ids_and_agree_with_the_scores(held, tmp_path, capsys):
    run = train_held("sgl", held, tmp_path / "run", epochs=12, batch_size=120, **{"optimiser.lr": 0.02})
    (test := tmp_path / "test.csv").write_text((held / "held-out.csv").read_text() + "user 0,never seen\n")
    run_command(capsys, "recommend", run, "--out", tmp_path / "top.jsonl", "--k", 15)
    lists, had, wanted = defaultdict(list), set(read_pairs(held / "pairs.csv").pairs.tolist()), defaultdict(set)
    for row in map(json.loads, (tmp_path / "top.jsonl").read_text().splitlines()):
        lists[row["user"]].append(row["item"])
        assert (row["user"], row["item"]) not in had and row["rank"] == len(lists[row["user"]])
    for user, item in read_pairs(test).pairs.tolist():
        wanted[user].add(item)
    gains = [1 / math.log2(rank + 1) for rank in range(1, 16)]
    recall = sum(len(items.intersection(lists[user])) / len(items) for user, items in wanted.items()) / 40
    ndcg = sum(
        sum(gain for gain, item in zip(gains, lists[user], strict=True) if item in items) / sum(gains[: len(items)])
        for user, items in wanted.items()
    )
    scores = run_command(capsys, "eval", "rank", run, "--data", test, "--k", 15, "--json")
    assert (scores["recall"], scores["ndcg"]) == pytest.approx((recall, ndcg / 40))
    assert scores["recall"] > 0.5 > scores["popularity"]["recall"]
    assert "nobody" in refusal("recommend", run, "--out", tmp_path / "other.csv", "--users", "nobody")


def test_ids_stay_text_in_a_spreadsheet_and_short_lists_stay_short(tmp_path, capsys):
    (tmp_path / "pairs.csv").write_text('item;user\n=1+1;007\n"a;b";7\n-5;7\n-5;Åsa\n')
    run = api.train("sgl-base", tmp_path / "pairs.csv", tmp_path / "run", steps=2, batch_size=2)
    run_command(capsys, "recommend", run, "--out", tmp_path / "top.csv")
    rows = {(row["user"], row["item"]) for row in csv.DictReader((tmp_path / "top.csv").read_text().splitlines())}
    assert rows == {("007", "a;b"), ("007", "-5"), ("7", "'=1+1"), ("Åsa", "'=1+1"), ("Åsa", "a;b")}


def test_popularity_on_last_fm(real_files):
    folder = real_files / "interactions/lastfm"
    recommender = Recommender.untrained(read_pairs(folder / "train.txt.gz").pairs, 4, 1)
    pairs = HeldOutPairs(recommender, read_pairs(folder / "test.txt.gz").pairs)
    scores = pairs.score(DEVICE, scorer=recommender.by_popularity)
    assert (scores["recall"], scores["ndcg"]) == pytest.approx((0.0957, 0.0677), abs=5e-5)
