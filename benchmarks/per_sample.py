"""Views made one sample at a time, as a Dataset's `__getitem__` and a collate function would make them.

Each function gives a call that makes one batch. Whatever can be prepared once is, apart from tokenising.
"""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sparse
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import eigsh
from torch.nn.utils.rnn import pad_sequence

from viewmill.pipelines.text.eda import stop_words
from viewmill.pipelines.text.synonyms import open_thesaurus

Call = Callable[[], Any]


def text(sentences: list[str], model: str, kind: str, batch_size: int) -> Call:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    stopped = stop_words(None)
    thesaurus = open_thesaurus(None)
    vocabulary = tokenizer.get_vocab()
    synonyms = cache(lambda word: [] if word in stopped else thesaurus(word))
    names = {token: name for name, token in vocabulary.items()}
    token_synonyms = cache(lambda token: [vocabulary[each] for each in synonyms(names[token]) if each in vocabulary])

    def tokens(sentence: str) -> list[int]:
        return tokenizer(sentence, add_special_tokens=False, truncation=True, max_length=30)["input_ids"]

    def clear_view(row: list[int]) -> list[int]:
        row = list(row)
        size = max(round(0.05 * len(row)), 1)
        eligible = [place for place, token in enumerate(row) if token_synonyms(token)]
        for place in random.sample(eligible, min(round(0.1 * len(row)), len(eligible))):
            row[place] = random.choice(token_synonyms(row[place]))
        spans = min(2, len(row) // 2 // size)
        slots = sorted(random.sample(range(len(row) - spans * (size - 1)), spans))
        gone = {slot + before * (size - 1) + step for before, slot in enumerate(slots) for step in range(size)}
        return [2 if place in gone else token for place, token in enumerate(row) if not {place, place - 1} <= gone]

    def masked_view(row: list[int]) -> list[list[int]]:
        row = list(row)
        targets = [-1] * len(row)
        for place in random.sample(range(len(row)), max(round(0.15 * len(row)), 1)):
            targets[place] = row[place]
            fate = random.random()
            row[place] = (
                tokenizer.mask_token_id if fate < 0.8 else random.randrange(30_000) if fate < 0.9 else row[place]
            )
        return [row, targets]

    def eda_view(words: list[str]) -> list[int]:
        words = list(words)
        edits = max(int(0.1 * len(words)), 1)
        edit = random.randrange(4)
        eligible = [word for word in words if synonyms(word.lower())] if edit < 2 else []
        if edit == 0:
            chosen = random.sample(sorted(set(eligible)), min(edits, len(set(eligible))))
            others = {word: random.choice(synonyms(word.lower())) for word in chosen}
            words = [others.get(word, word) for word in words]
        for _ in range(edits):
            if edit == 1 and eligible:
                words.insert(random.randrange(len(words)), random.choice(synonyms(random.choice(eligible).lower())))
            if edit == 2 and len(words) > 1:
                first, second = random.sample(range(len(words)), 2)
                words[first] = words[second]
                words[second] = words[first]
        return tokens(" ".join([word for word in words if edit != 3 or random.random() > 0.1] or words[:1]))

    def sample(sentence: str) -> list[torch.Tensor]:
        if kind == "eda":
            rows = [eda_view(sentence.split()) for _ in range(2)]
        else:
            row = tokens(sentence)
            rows = [row, row] if kind == "simcse" else [clear_view(row), clear_view(row), *masked_view(row)]
        return [torch.tensor([101, *row, 102]) for row in rows]

    def batch() -> list[Any]:
        views = zip(*map(sample, random.sample(sentences, batch_size)), strict=True)
        padded = [pad_sequence(view, batch_first=True) for view in views]
        return [(tokens, tokens != 0) for tokens in padded]

    return batch


def edited_graph(graph: Any, ratio: float = 0.2) -> Any:
    """One of GraphCL's four edits of a torch-geometric graph."""
    from torch_geometric.data import Data
    from torch_geometric.utils import subgraph, to_undirected

    x = graph.x
    edges = graph.edge_index
    nodes = graph.num_nodes
    edit = random.randrange(4)
    changed = int(ratio * nodes)
    if edit == 2:
        pairs = edges[:, edges[0] < edges[1]]
        count = int(ratio * pairs.shape[1])
        pairs = torch.cat([pairs[:, torch.randperm(pairs.shape[1])[count:]], torch.randint(nodes, (2, count))], 1)
        return Data(x, to_undirected(pairs, num_nodes=nodes))
    if edit == 3:
        return Data(
            x.index_copy(0, torch.randperm(nodes)[:changed], 0.5 + 0.5 * torch.randn(changed, x.shape[1])), edges
        )
    kept = torch.randperm(nodes)[changed:] if edit == 0 else torch.tensor(_grown(edges, nodes, nodes - changed))
    return Data(x[kept], subgraph(kept, edges, relabel_nodes=True, num_nodes=nodes)[0])


def _grown(edges: torch.Tensor, nodes: int, size: int) -> list[int]:
    neighbours: list[list[int]] = [[] for _ in range(nodes)]
    for source, target in zip(*edges.tolist(), strict=True):
        neighbours[source].append(target)
    kept = []
    frontier = [random.randrange(nodes)]
    seen = set(frontier)
    while frontier and len(kept) < size:
        kept.append(frontier.pop(random.randrange(len(frontier))))
        new = [node for node in neighbours[kept[-1]] if node not in seen]
        frontier += new
        seen.update(new)
    return kept


def geometric_graphs(graphs: Any) -> list[Any]:
    from torch_geometric.data import Data

    return [Data(one.features, torch.stack([one.links.owners, one.links.values])) for one in graphs.split(1)]


def graphcl(graphs: Any, batch_size: int) -> Call:
    from torch_geometric.data import Batch

    def batch() -> list[Any]:
        chosen = random.sample(singles, batch_size)
        return [Batch.from_data_list(chosen), Batch.from_data_list([edited_graph(graph) for graph in chosen])]

    singles = geometric_graphs(graphs)
    return batch


def _matrix(links: Any) -> Any:
    return sparse.csr_array((np.ones(len(links.values)), links.values.numpy(), links.offsets.numpy()))


def gcc(links: Any, batch_size: int, dense: bool) -> Call:
    """With the sparse eigensolver that GCC's authors use, or with a `dense` one."""
    matrix = _matrix(links)
    neighbours = [row.tolist() for row in links.values.split(links.counts.tolist())]
    reach = [len(row) ** 0.75 for row in neighbours]

    def view(seed: int) -> list[Any]:
        visited = {seed}
        node = seed
        left = max(256, round(reach[seed] * math.e / (math.e - 1) / 0.8))
        while left > 0 or node != seed:
            node = random.choice(neighbours[node])
            visited.add(node)
            node = seed if random.random() < 0.8 else node
            left = left - 1
        nodes = sorted(visited)
        own = matrix[nodes][:, nodes]
        count = min(len(nodes) - 2, 32)
        scales = sparse.diags_array(own.sum(1) ** -0.5)
        scaled = scales @ own @ scales
        vectors = np.zeros((len(nodes), 0))
        if count > 0:
            vectors = np.linalg.eigh(scaled.toarray())[1][:, -count:] if dense else eigsh(scaled, count, which="LA")[1]
        return [own, F.pad(F.normalize(torch.tensor(vectors).float()), (0, 32 - vectors.shape[1]))]

    def batch() -> list[Any]:
        views = [view(seed) for seed in random.choices(range(len(reach)), reach, k=batch_size) for _ in range(2)]
        return [sparse.block_diag([own for own, _ in views], "csr"), torch.cat([features for _, features in views])]

    return batch


def sgl(links: Any, users: int, batch_size: int) -> Call:
    """A whole epoch: its two views, and its triples."""
    pairs = sparse.triu(_matrix(links)).tocoo()
    items = len(links) - users
    lists = [row.tolist() for row in links.values.split(links.counts.tolist())[:users]]
    sets = [set(row) for row in lists]

    def view() -> torch.Tensor:
        kept = np.random.permutation(pairs.nnz)[: int(0.9 * pairs.nnz)]
        half = sparse.csr_array((pairs.data[kept], (pairs.row[kept], pairs.col[kept])), pairs.shape)
        whole = half + half.T
        scales = sparse.diags_array(np.maximum(whole.sum(1), 1) ** -0.5)
        scaled = (scales @ whole @ scales).tocoo()
        return torch.sparse_coo_tensor(
            np.stack([scaled.row, scaled.col]), scaled.data, scaled.shape, check_invariants=False
        )

    def triple() -> tuple[int, int, int]:
        user = random.randrange(users)
        lacked = users + random.randrange(items)
        while lacked in sets[user]:
            lacked = users + random.randrange(items)
        return user, random.choice(lists[user]), lacked

    batches = range(pairs.nnz // batch_size)
    return lambda: [view(), view(), *(torch.tensor([triple() for _ in range(batch_size)]) for _ in batches)]
