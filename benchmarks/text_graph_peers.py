"""The same models, settings and precision, trained with torch-geometric and with sentence-transformers."""

import random
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
import peers
import per_sample
from harness import Tick
from viewmill.engine.launch import DTYPES, choose_precision
from viewmill.models.encoders.recommender import Recommender
from viewmill.pipelines.graphs.files import read_graphs
from viewmill.pipelines.interactions.files import read_pairs
from viewmill.pipelines.text.files import TextFile


def _train(model: nn.Module, losses: Iterable[Tensor], step: Callable[[], Any], batch_size: int, tick: Tick) -> None:
    for loss in losses:
        model.zero_grad()
        loss.backward()
        step()
        tick(batch_size)


def graphcl(data: Path, tick: Tick) -> None:
    """The views are made by a DataLoader's workers."""
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GINConv, global_add_pool

    file = read_graphs(data)
    device = harness.device()
    graphs = per_sample.geometric_graphs(file.graphs(file.kinds()))
    convolutions = nn.ModuleList(
        GINConv(nn.Sequential(nn.Linear(before, 32), nn.ReLU(), nn.Linear(32, 32)))
        for before in (graphs[0].num_features, 32, 32)
    )
    norms = nn.ModuleList(nn.BatchNorm1d(32) for _ in range(3))
    head = nn.Sequential(nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 96))
    model = nn.ModuleList([convolutions, norms, head]).to(device)

    def encode(batch: Any) -> Tensor:
        states = batch.x
        sums = []
        for convolution, norm in zip(convolutions, norms, strict=True):
            states = norm(convolution(states, batch.edge_index).relu())
            sums.append(global_add_pool(states, batch.batch, len(batch)))
        return F.normalize(head(torch.cat(sums, 1)))

    def loss(views: list[Any]) -> Tensor:
        plain, edited = (encode(view.to(device)) for view in views)
        logits = plain @ edited.T / 0.2
        return (logits.clone().fill_diagonal_(-torch.inf).logsumexp(1) - logits.diagonal()).mean()

    samples = peers.Samples(graphs * 100, lambda graph: (graph, per_sample.edited_graph(graph)))
    loader = DataLoader(samples, 128, True, drop_last=True, num_workers=harness.CORES - 1, persistent_workers=True)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    _train(model, (loss(views) for _ in count() for views in loader), optimiser.step, 128, tick)


def sgl(data: Path, tick: Tick) -> None:
    """With sparse matrices that are normalised once an epoch, which is faster than the usual lists of edges."""
    from torch_geometric.nn import LightGCN
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import dropout_edge, to_torch_csr_tensor

    ours = Recommender.untrained(read_pairs(data).pairs, 64, 3).backbone
    device = harness.device()
    links = ours.links.to(device)
    users = ours.users
    nodes = len(ours.links)
    edges = torch.stack([links.owners, links.values])
    model = LightGCN(nodes, 64, 3, normalize=False).to(device)

    def matrix(edges: Tensor) -> Tensor:
        return to_torch_csr_tensor(*gcn_norm(edges, num_nodes=nodes, add_self_loops=False), size=nodes)

    def loss(views: list[Tensor]) -> Tensor:
        user, liked = edges[:, torch.randint(edges.shape[1] // 2, (2048,), device=device)]
        triples = torch.stack([user, liked, torch.randint(users, nodes, (2048,), device=device)])
        vectors, first, second = (model.get_embedding(each) for each in (whole, *views))
        own, positive, negative = vectors[triples]
        total = F.softplus((own * (negative - positive)).sum(1)).sum() + 5e-5 * model.embedding(triples).square().sum()
        for rows, start, table in zip(triples[:2], (0, users), F.normalize(second).tensor_split([users]), strict=True):
            logits = F.normalize(first[rows]) / 0.2 @ table.T
            total = total + 0.005 * F.cross_entropy(logits, rows - start, reduction="sum")
        return total

    whole = matrix(edges)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    epochs = ([matrix(dropout_edge(edges, 0.1, force_undirected=True)[0]) for _ in range(2)] for _ in count())
    _train(model, (loss(views) for views in epochs for _ in range(edges.shape[1] // 4096)), optimiser.step, 2048, tick)


def simcse(data: Path, backbone: str, tick: Tick) -> None:
    """Its model and loss in a bare loop, which is faster than its trainer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    device = harness.device()
    dtype = DTYPES[choose_precision("auto")]
    sentences = TextFile(data).sentences()
    model = SentenceTransformer(backbone, device=str(device)).train()
    model.max_seq_length = 32
    criterion = MultipleNegativesRankingLoss(model)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-5, fused=True)

    def loss() -> Tensor:
        tokens = batch_to_device(model.preprocess(random.sample(sentences, 64)), device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return criterion([dict(tokens), dict(tokens)], None)

    def step() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    _train(model, (loss() for _ in count()), step, 64, tick)
