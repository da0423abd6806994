import gzip
import random
import shutil
from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.svm import SVC
from torch.testing import assert_close

from held_support import open_run, train_held, write_tu
from support import CPU, DEVICE, refusal, run_command
from viewmill import api
from viewmill.common.ragged import offsets_of
from viewmill.evaluation.folds import SEARCHED_PENALTIES, cross_validate
from viewmill.methods import ops
from viewmill.models.gin import build_gin
from viewmill.pipelines.graphs import walks
from viewmill.pipelines.graphs.edits import GraphEdits, edited
from viewmill.pipelines.graphs.files import read_graphs
from viewmill.pipelines.graphs.graphs import Graphs, linked
from viewmill.pipelines.order import Order
from viewmill.pipelines.resident import Draw

RANDOM = [nx.gnp_random_graph(size, 0.25, seed) for seed, size in enumerate([1, 2, 5, 10, 17, 30] * 8)]


def as_graphs(graphs):
    """A node's feature is 10 more than its number."""
    whole = nx.disjoint_union_all(graphs)
    features = torch.tensor([[10.0 + node] for graph in graphs for node in graph])
    links = linked(*torch.tensor(list(whole.edges)).T, len(whole))
    return Graphs(features, links, offsets_of(torch.tensor([len(graph) for graph in graphs]))).to(DEVICE)


def entries(graph):
    return set(zip(graph.links.owners.tolist(), graph.links.values.tolist(), strict=True))


def views_of(graphs, edit, **settings):
    """Each graph, its view's nodes by their first numbers, and its view's directed entries."""
    views = edited(as_graphs(graphs), GraphEdits(edits=[edit], **settings), Draw(0, DEVICE)).split(1)
    for graph, view in zip(graphs, views, strict=True):
        nodes = (view.features[:, 0] - 10).long().tolist()
        yield graph, nodes, {(nodes[a], nodes[b]) for a, b in entries(view)}


@pytest.mark.kernels
def test_dropping_nodes_and_growing_subgraphs():
    for graph, nodes, found in views_of(RANDOM, "nodes"):
        assert len(nodes) == len(graph) - len(graph) // 5 and found == set(graph.subgraph(nodes).to_directed().edges)
    for graph, nodes, found in views_of(RANDOM, "subgraph"):
        assert nx.is_connected(graph.subgraph(nodes)) and found == set(graph.subgraph(nodes).to_directed().edges)
        assert len(nodes) == min(len(graph) - len(graph) // 5, len(nx.node_connected_component(graph, nodes[0])))
    for graph, nodes, _ in views_of(RANDOM, "subgraph", released=True):
        assert len(nodes) <= 1 + len(graph) // 5 and any({*nodes} <= {centre, *graph[centre]} for centre in nodes)


def test_subgraphs_grow_as_uniform_draws_from_the_frontier_would():
    graph, generator, expected = nx.lollipop_graph(4, 3), random.Random(0), Counter()
    for _ in range(6000):
        kept = {generator.randrange(7)}
        while len(kept) < 4:
            kept.add(generator.choice(sorted(nx.node_boundary(graph, kept))))
        expected[frozenset(kept)] += 1
    found = Counter(frozenset(nodes) for _, nodes, _ in views_of([graph] * 3000, "subgraph", ratio=0.5))
    assert max(abs(found[each] / 3000 - expected[each] / 6000) for each in found | expected) < 0.03


@pytest.mark.kernels
def test_changing_edges_and_masking_attributes():
    new = 0
    for graph, _, found in views_of(RANDOM, "edges"):
        before, changed = set(graph.to_directed().edges), 2 * (len(graph.edges) // 5)
        assert found == {(b, a) for a, b in found if a != b}
        assert len(found - before) <= len(before - found) <= changed
        new += len(found - before)
    assert new > 0.5 * sum(2 * (len(graph.edges) // 5) for graph in RANDOM)
    for graph, _, found in views_of(RANDOM, "edges", released=True):
        before = set(graph.to_directed().edges)
        assert found <= before and len(before - found) == len(before) // 10
    views = edited(graphs := as_graphs(RANDOM), GraphEdits(edits=["attributes"]), Draw(0, DEVICE))
    assert [int((view.features < 5).sum()) for view in views.split(1)] == [len(graph) // 5 for graph in RANDOM]
    assert entries(views) == entries(graphs)


@pytest.mark.kernels
@pytest.mark.parametrize("released", [False, True])
def test_gin_and_its_gradients_equal_torch_geometrics(monkeypatch, released):
    monkeypatch.setattr(torch.jit, "script", lambda code: code, raising=False)  # which that library still calls
    from torch_geometric.nn import GINConv, global_add_pool

    graphs = edited(as_graphs(RANDOM), GraphEdits(released=released), Draw(0, DEVICE))
    backbone = build_gin(False, 1, 8, 3).to(DEVICE, torch.float64)
    convolutions = [GINConv(layer).to(DEVICE) for layer in backbone.net.layers]
    states, sums = graphs.features.double(), []
    for convolution in convolutions:
        states = convolution(states, torch.stack([graphs.links.values, graphs.links.owners]))
        sums.append(global_add_pool(states, graphs.members.owners))
    results = backbone(graphs), torch.cat(sums, 1)
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), list(backbone.parameters()))) for each in results))


def test_graphcls_denominator_leaves_out_the_positive(held, tmp_path):
    run = open_run("graphcl", held, tmp_path)
    method, (batch,) = run.method.to(DEVICE), run.task.batches(run.order, [0])
    plain, other = (method.head(method.backbone(view)) for view in batch.views)
    powers = (F.cosine_similarity(plain[:, None], other, dim=2) / 0.2).exp()
    expected = -(powers.diagonal() / (powers.sum(1) - powers.diagonal())).log().mean()
    assert_close(method(batch).loss, expected, atol=1e-4, rtol=0)


@pytest.mark.kernels
@pytest.mark.parametrize("table", [True, False])
def test_a_walked_view_is_the_induced_subgraph_with_its_leading_eigenvectors(monkeypatch, table):
    graph = nx.disjoint_union_all([nx.barabasi_albert_graph(120, 3, 0), nx.path_graph(2), nx.empty_graph(1)])
    monkeypatch.setattr(walks, "LARGEST_GRAPH", 200 if table else 110)
    structure = walks.Structure(as_graphs([graph]).links, walks.Walks(steps=64, positions=8))
    seeds = torch.tensor([0, 5, 50, 119, 120, 122], device=DEVICE)
    members = walks.visited(structure.links, seeds, torch.ones_like(seeds), structure.settings, Draw(0, DEVICE))
    assert members.counts[-2:].tolist() == [2, 1]
    compared = 0
    for seed, nodes, view in zip(
        seeds, members.values.split(members.counts.tolist()), structure.subgraphs(members, seeds).split(1), strict=True
    ):
        matrix = nx.to_numpy_array(graph, nodes.tolist())
        assert entries(view) == set(zip(*matrix.nonzero(), strict=True)) and nx.is_connected(nx.Graph(matrix))
        assert torch.equal(view.features[:, -1].bool(), nodes == seed)
        scales, count = np.maximum(matrix.sum(1), 1) ** -0.5, min(max(len(nodes) - 2, 0), 8)
        values, vectors = np.linalg.eigh(matrix * scales * scales[:, None])
        assert not view.features[:, count:-1].any()
        if (
            count and values[-count] - values[-count - 1] > 1e-3
        ):  # products of rows are then free of any choice of basis
            compared += 1
            ours, theirs = view.features[:, :count].cpu().double(), F.normalize(torch.tensor(vectors[:, -count:]))
            assert_close(ours @ ours.T, theirs @ theirs.T, atol=5e-3, rtol=0)
    assert compared >= 2


@pytest.mark.kernels
def test_walks_go_as_far_as_plain_ones_and_start_by_degree():
    graph, generator, sizes = nx.barabasi_albert_graph(300, 2, 0), random.Random(0), []
    for _ in range(300):
        seen, node, steps, home = {7}, 7, 0, True
        while steps < 256 or not home:
            seen.add(node := generator.choice(list(graph[7 if home else node])))
            steps, home = steps + 1, generator.random() < 0.8
        sizes.append(len(seen))
    links, seeds = as_graphs([graph]).links, torch.full((300,), 7, device=DEVICE)
    found = walks.visited(links, seeds, torch.ones_like(seeds), walks.Walks(), Draw(0, DEVICE))
    assert found.counts.float().mean().item() == pytest.approx(np.mean(sizes), rel=0.03)

    feed = walks.WalkFeed(as_graphs([nx.star_graph(16)]).links, walks.Walks(steps=1, most_steps=1), DEVICE)
    starts = torch.cat([batch.ids for batch in feed.batches(Order(17, 16, 0), range(160))])
    assert (starts == 0).float().mean().item() == pytest.approx(8 / 24, abs=0.03)


def test_a_query_leaves_its_own_node_out_of_the_queue(device):
    queue, (queries, keys) = ops.Queue(50, 8, with_ids=True).to(device), torch.randn(2, 20, 8, device=device)
    for _ in range(3):
        queue.push(ops.unit(torch.randn(20, 8, device=device)), ids := torch.randint(4, (20,), device=device))
    assert torch.equal(queue.ids[:10], ids[10:])
    others = (F.normalize(queries.requires_grad_()) @ queue.keys.T).masked_fill(ids[:, None] == queue.ids, -torch.inf)
    plain = -(torch.cat([F.cosine_similarity(queries, keys)[:, None], others], 1) / 0.1).log_softmax(1)[:, 0].mean()
    ours = ops.queue_infonce(queries, keys, queue.keys, 0.1, (ids, queue.ids))
    assert_close(*((each, torch.autograd.grad(each, queries)) for each in (ours, plain)), atol=1e-4, rtol=1e-4)


def test_the_svm_search_equals_scikit_learns():
    generator = np.random.default_rng(0)
    labels = np.arange(100) % 2
    features = 30 * (generator.normal(size=(100, 6)) + 0.6 * labels[:, None])
    search, folds = GridSearchCV(SVC(), {"C": SEARCHED_PENALTIES}), StratifiedKFold(10, shuffle=True, random_state=3)
    expected = 100 * cross_val_score(search, features, labels, cv=folds).mean()
    assert cross_validate(features, labels, SEARCHED_PENALTIES, 3)["accuracy"] == pytest.approx(expected, abs=1)


@pytest.mark.kernels
@pytest.mark.parametrize(("method", "data"), [("graphcl", "shapes"), ("gcc", "shapes"), ("gcc", "edges.csv")])
def test_folds_tell_the_shapes_and_the_roles_apart(held, tmp_path, capsys, method, data):
    run = train_held(method, held, tmp_path, steps=20, data=held / data)
    labels = ("--labels", held / "roles.csv") if data == "edges.csv" else ()
    scores = run_command(capsys, "eval", "folds", run, "--data", held / data, *labels, "--json")
    assert scores["accuracy"] > 90 and scores["untrained"]["scored"] == (72 if labels else 64)


def test_embeddings_are_keyed_by_the_users_ids_which_never_reach_the_encoder(held, tmp_path):
    rows = ["Graph,From,To", "ring,a,b", "ring,b,c", "ring,c,a", "path,a,b", "path,c,b", "path,b,b"]
    (tmp_path / "many.csv").write_text("\n".join([*rows, "=O,7,x", "=O,x,y", "=O,y,7", "=O,7,y"]))
    run = api.train("graphcl-base", tmp_path / "many.csv", tmp_path / "run", steps=2, batch_size=3)
    features, names = api.embed(run, tmp_path / "many.csv")
    assert names == ["=O", "path", "ring"] and np.allclose(features[0], features[2], atol=1e-5)
    assert not np.allclose(features[0], features[1], atol=1e-3)
    assert "holds one graph" in refusal("embed", run, "--data", held / "edges.csv", "--out", tmp_path / "out.npz")
    assert "hub11" in api.embed(train_held("gcc", held, tmp_path / "gcc", steps=1), held / "edges.csv").names


@pytest.mark.parametrize(
    ("part", "text", "cause"),
    [
        ("A", "1, 2\n\n2, x\n", r"SET_A.txt, line 3: the node, 'x'"),
        ("A", "1, 2\n2, 9\n", "line 2: a node's id must be"),
        ("A", "1, 2\n0, 1\n", "line 2: a node's id must be"),
        ("A", "1, 2\n2, 3\n", "line 2: this edge joins two"),
        ("A", "1, 2\n2, 1\n2\n", "line 3: the node is missing"),
        ("graph_indicator", "1\n2\n1\n2\n", "line 3: .* must not fall"),
        ("graph_labels", "1\n", "1 rows, but there are 2 graphs"),
    ],
)
def test_a_malformed_tu_folder_is_named_with_its_line(tmp_path, part, text, cause):
    folder = write_tu(tmp_path / "set", [(2, [(0, 1)])] * 2, [0, 1])
    (folder / f"SET_{part}.txt").write_text(text)
    with pytest.raises(api.UserError, match=cause):
        read_graphs(folder)


def test_a_tu_folder_may_be_zipped_and_repeat_its_edges(held, tmp_path):
    folder = shutil.copytree(held / "shapes", tmp_path / "shapes")
    (folder / "SET_A.txt.gz").write_bytes(gzip.compress(2 * (folder / "SET_A.txt").read_bytes()))
    (folder / "SET_A.txt").unlink()
    assert read_graphs(folder).fingerprint() == read_graphs(held / "shapes").fingerprint()


@pytest.mark.parametrize(
    ("name", "counts"),
    [("PROTEINS", (1113, 43471, 81044)), ("IMDB-BINARY", (1000, 19773, 96531)), ("usa-airports", (1190, 1190, 13599))],
)
def test_the_public_sets_have_their_published_sizes(real_files, name, counts):
    file = read_graphs(real_files / "graphs" / name)
    assert (len(file.labels), len(file.graphs(file.kinds()).to(CPU).features), len(file.links.values) // 2) == counts
