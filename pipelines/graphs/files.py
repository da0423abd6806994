"""Graphs from a folder in the TU format, or from an edge list."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.errors import UserError
from ...common.ragged import Ragged, offsets_of
from ..tables import LABEL_HEADINGS, Table, numbered, one_spelling, read_table, sorted_names
from .graphs import Graphs, linked

SOURCE_HEADINGS = ("source", "src", "from", "origin", "head", "node1", "id1", "sourceid", "fromid", "fromnodeid")
TARGET_HEADINGS = ("target", "dst", "to", "dest", "destination", "tail", "node2", "id2", "targetid", "toid", "tonodeid")
GRAPH_HEADINGS = ("graph", "graphid")
ID_HEADINGS = ("node", "nodeid", "id", "name", *GRAPH_HEADINGS)
MOST_NODE_LABELS = 4096  # each becomes a column of the input


@dataclass(frozen=True)
class GraphFile:
    """What is named, and labelled, is each graph; or, if there is only one, each node."""

    path: Path
    links: Ragged
    starts: Tensor
    names: list[str]
    labels: dict[str, str]
    node_labels: list[str] | None = None

    @property
    def is_one_graph(self) -> bool:
        return len(self.starts) == 2

    def kinds(self) -> list[str]:
        return sorted_names(self.node_labels or ())

    def graphs(self, kinds: list[str]) -> Graphs:
        """With one-hot features of the node labels in `kinds`; without any, the constant 1."""
        if not kinds:
            return Graphs(torch.ones(len(self.links), 1), self.links, self.starts)
        if unknown := sorted_names({*(self.node_labels or ["none"])} - {*kinds}):
            raise UserError(f"{self.path} has node labels that the encoder has not seen: {', '.join(unknown[:5])}.")
        if len(kinds) > MOST_NODE_LABELS:
            raise UserError(f"{self.path} has {len(kinds):,} distinct node labels; the limit is {MOST_NODE_LABELS:,}.")
        features = F.embedding(torch.from_numpy(numbered(self.node_labels or (), kinds)), torch.eye(len(kinds)))
        return Graphs(features, self.links, self.starts)

    def fingerprint(self) -> str:
        parts = [each.numpy().tobytes() for each in (self.links.values, self.links.offsets, self.starts)]
        return hashlib.sha256(b"".join([*parts, "\n".join(self.node_labels or ()).encode()])).hexdigest()


def read_graphs(path: Path, labels: Path | None = None) -> GraphFile:
    """A folder is in the TU format, or holds an edge list named `edges` and perhaps a table named `labels`."""
    path = path.expanduser()
    if not path.is_dir():
        return _edge_list(path, labels)
    if _find(path, "_graph_indicator"):
        return _tu_folder(path, labels)
    if edges := _find(path, "edges"):
        return _edge_list(edges, labels or _find(path, "labels"))
    raise UserError(f"{path} holds neither a TU set (NAME_A.txt and NAME_graph_indicator.txt) nor edges.txt.")


def _find(folder: Path, ending: str) -> Path | None:
    found = [
        path for path in folder.iterdir() if path.name.lower().removesuffix(".gz").rpartition(".")[0].endswith(ending)
    ]
    found = [path for path in found if not path.name.startswith(".")]
    if len(found) > 1:
        raise UserError(f"{folder} holds both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def _read_labels(path: Path | None) -> dict[str, str]:
    if path is None:
        return {}
    table = read_table(path.expanduser(), (*ID_HEADINGS, *LABEL_HEADINGS), comments="#%")
    ids, labels = table.pair(ID_HEADINGS, LABEL_HEADINGS, "'id' and 'label'")
    result: dict[str, str] = {}
    rows = zip(table.rows, table.column(ids, "id"), one_spelling(table.column(labels, "label")), strict=True)
    for (line, _), name, label in rows:
        if result.setdefault(name, label) != label:
            raise table.fault(line, f"{name!r} already has the label {result[name]!r}")
    return result


def _edge_list(path: Path, labels: Path | None) -> GraphFile:
    table = read_table(path, (*SOURCE_HEADINGS, *TARGET_HEADINGS, *GRAPH_HEADINGS), comments="#%")
    ends = table.ids("node", *table.pair(SOURCE_HEADINGS, TARGET_HEADINGS, "'source' and 'target'"))
    owners = next((table.column(each, "graph") for each in table.named(GRAPH_HEADINGS)), [""] * len(table.rows))
    graph_names, node_names = sorted_names(owners), sorted_names(ends[0] + ends[1])
    keys = numbered(owners, graph_names) * len(node_names) + numbered(ends[0] + ends[1], node_names).reshape(2, -1)
    nodes, numbers = torch.from_numpy(keys).unique(return_inverse=True)
    starts = offsets_of((nodes // len(node_names)).bincount())
    names = node_names if len(graph_names) == 1 else graph_names
    return GraphFile(path, linked(numbers[0], numbers[1], len(nodes)), starts, names, _read_labels(labels))


def _tu_folder(folder: Path, labels: Path | None) -> GraphFile:
    def part(name: str, count: int | None = None) -> Table | None:
        table = read_table(path, ()) if (path := _find(folder, f"_{name}")) else None
        if table and count not in (None, len(table.rows)):
            raise UserError(f"{path} has {len(table.rows):,} rows, but there are {count:,} {name.split('_')[0]}s.")
        return table

    indicator, edges = part("graph_indicator"), part("a")
    if indicator is None or edges is None:
        raise UserError(f"{folder} lacks the file of edges, NAME_A.txt.")
    owners = _ids(indicator, 0, "graph", len(indicator.rows))
    sources, targets = (_ids(edges, column, "node", len(owners)) for column in range(2))
    _refuse(indicator, F.pad(owners.diff() < 0, (1, 0)), "the graphs' ids must not fall")
    _refuse(indicator, owners.diff(prepend=torch.tensor([-1])) > 1, "a graph's id is skipped")
    _refuse(edges, owners[sources] != owners[targets], "this edge joins two different graphs")
    starts = offsets_of(owners.bincount())
    names = [str(number + 1) for number in range(len(starts) - 1 if len(starts) > 2 else len(owners))]
    kinds, classes = part("node_labels", len(owners)), part("graph_labels", len(starts) - 1)
    known = dict(zip(names, classes.column(0, "label"), strict=True)) if classes and len(starts) > 2 else {}
    node_labels = kinds.column(0, "label") if kinds else None
    links = linked(sources, targets, len(owners))
    return GraphFile(folder, links, starts, names, _read_labels(labels) or known, node_labels)


def _ids(table: Table, column: int, what: str, most: int) -> Tensor:
    """Counted from 0."""
    ids = torch.tensor(table.numbers(column, what), dtype=torch.float64)
    _refuse(
        table, (ids < 1) | (ids > most) | (ids % 1 != 0), f"a {what}'s id must be a whole number from 1 to {most:,}"
    )
    return ids.long() - 1


def _refuse(table: Table, faulty: Tensor, message: str) -> None:
    if faulty.any():
        raise table.fault(table.rows[int(faulty.nonzero()[0])][0], message)
