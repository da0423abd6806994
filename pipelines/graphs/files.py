"""Graphs from a folder or zip file in the TU format, or from an edge list."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.errors import UserError, cannot_read
from ...common.ragged import Ragged, offsets_of
from ..tables.account import Account, Numbers
from ..tables.files import READ_ERRORS, File
from ..tables.links import Roles, find_pair, read_links
from ..tables.names import Names, numbered, repeats
from ..tables.reading import read_table
from ..tables.table import Table
from ..tables.words import LABEL_HEADINGS, sorted_names
from .graphs import Graphs, linked

GRAPH_HEADINGS = ("graph", "graphid")
SOURCE_HEADINGS = ("source", "src", "from", "origin", "head", "node1", "id1", "sourceid", "fromid", "fromnodeid")
TARGET_HEADINGS = ("target", "dst", "to", "dest", "destination", "tail", "node2", "id2", "targetid", "toid", "tonodeid")
ID_HEADINGS = ("node", "nodeid", "id", "name", *GRAPH_HEADINGS)
EDGE_ROLES = Roles("source", "target", SOURCE_HEADINGS, TARGET_HEADINGS, other_headings=GRAPH_HEADINGS)
LABEL_ROLES = Roles("id", "label", ID_HEADINGS, LABEL_HEADINGS)
MOST_NODE_LABELS = 4096  # each becomes a column of the input


@dataclass(frozen=True)
class GraphFile:
    """What is named, and labelled, is each graph; or, if there is only one, each node."""

    path: File | str
    links: Ragged
    starts: Tensor
    names: list[str]
    labels: dict[str, str]
    account: str  # of the rows that were read
    node_labels: list[str] | None = None
    columns: tuple[str, ...] = ()  # those that the user named

    @property
    def is_one_graph(self) -> bool:
        return len(self.starts) == 2

    def kinds(self) -> list[str]:
        return sorted_names(self.node_labels or ())

    def require_kinds(self, kinds: list[str]) -> None:
        """Refuse node labels that an encoder of these `kinds` cannot take."""
        unknown = sorted_names({*(self.node_labels or ["none"])} - {*kinds})
        if kinds and unknown:
            raise UserError(f"{self.path} has node labels that the encoder has not seen: {', '.join(unknown[:5])}.")
        if len(kinds) > MOST_NODE_LABELS:
            raise UserError(f"{self.path} has {len(kinds):,} distinct node labels; the limit is {MOST_NODE_LABELS:,}.")

    def graphs(self, kinds: list[str]) -> Graphs:
        """With one-hot features of the node labels in `kinds`; without any, the constant 1."""
        if not kinds:
            return Graphs(torch.ones(len(self.links), 1), self.links, self.starts)
        self.require_kinds(kinds)
        features = F.embedding(torch.from_numpy(numbered(self.node_labels or (), kinds)), torch.eye(len(kinds)))
        return Graphs(features, self.links, self.starts)

    def fingerprint(self) -> str:
        parts = [each.numpy().tobytes() for each in (self.links.values, self.links.offsets, self.starts)]
        return hashlib.sha256(b"".join([*parts, "\n".join(self.node_labels or ()).encode()])).hexdigest()


def read_graphs(
    paths: Path | Sequence[Path],
    labels: Path | None = None,
    columns: Sequence[str] = (),
    remembered: Sequence[str] = (),
) -> GraphFile:
    """A folder is in the TU format, or holds an edge list named `edges` and perhaps a table named `labels`.

    `columns` and `remembered` are those of `read_links`.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    if len(paths) > 1:
        if labels:
            raise UserError("The ids in --labels belong to one file, but --data names several.")
        return _joined([read_graphs(path, None, columns, remembered) for path in paths])
    path = _opened(paths[0].expanduser())
    label_file: File | None = labels.expanduser() if labels else None
    if not path.is_dir():
        file = _edge_list(path, columns, remembered)
    elif _find(path, "_graph_indicator"):
        file = _tu_folder(path)
    else:
        edges = _find(path, "edges")
        if edges is None:
            raise UserError(f"{path} holds neither a TU set (NAME_A.txt and NAME_graph_indicator.txt) nor edges.txt.")
        file = _edge_list(edges, columns, remembered)
        label_file = label_file or _find(path, "labels")
    return _with_labels(file, label_file) if label_file else file


def _opened(path: Path) -> File:
    """A zip file counts as a folder, and so does the only folder or file in it."""
    if path.suffix.lower() != ".zip" or path.is_dir():
        return path
    try:
        inside = zipfile.Path(path)
    except (*READ_ERRORS, ValueError) as error:
        raise cannot_read(path, error) from error
    while inside.is_dir():
        entries = [entry for entry in inside.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
        if len(entries) != 1:
            break
        inside = entries[0]
    return inside


def _find(folder: File, ending: str) -> File | None:
    found = []
    for path in folder.iterdir():
        stem = path.name.lower().removesuffix(".gz").rpartition(".")[0]
        if stem.endswith(ending) and not stem.startswith("."):
            found.append(path)
    if len(found) > 1:
        raise UserError(f"{folder} holds both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def _joined(files: list[GraphFile]) -> GraphFile:
    """Each file keeps its own nodes, whatever their ids."""
    if len({file.node_labels is None for file in files}) > 1:
        raise UserError("Only some of the sets in --data have node labels, so they cannot be trained on together.")
    firsts = offsets_of(torch.tensor([len(file.links) for file in files]))
    neighbours = torch.cat([file.links.values + first for file, first in zip(files, firsts, strict=False)])
    links = Ragged(neighbours, offsets_of(torch.cat([file.links.counts for file in files])))
    starts = offsets_of(torch.cat([file.starts.diff() for file in files]))
    names = []
    labels: dict[str, str] = {}
    for file in files:
        if file.is_one_graph:
            names.append(str(file.path))
        else:
            names += [f"{file.path}:{name}" for name in file.names]
            labels |= {f"{file.path}:{name}": label for name, label in file.labels.items()}
    node_labels = [label for file in files for label in file.node_labels or ()] or None
    accounts = [file.account for file in files]
    accounts.append("No node is shared between these files, whatever its id.")
    if any(file.is_one_graph and file.labels for file in files):
        accounts.append("The labels of their nodes are not scored. To score one graph's, give it as --val.")
    account = "\n".join(accounts)
    path = ", ".join(str(file.path) for file in files)
    return GraphFile(path, links, starts, names, labels, account, node_labels, files[0].columns)


def _with_labels(file: GraphFile, path: File) -> GraphFile:
    table = read_table(path, (*ID_HEADINGS, *LABEL_HEADINGS), comments="#%")
    ids, column = find_pair(table, LABEL_ROLES, advice="Head them")
    table = table.with_values(column, "label")
    unknown = table.ids(ids, "id", as_written=False).among(file.names) < 0
    if unknown.all():
        raise UserError(f"None of the ids in {path} are in {file.path}, whose first is {file.names[0]!r}.")
    table = table.without(unknown, f"the id is not in {file.path}")
    labels: dict[str, str] = {}
    for row, (name, label) in enumerate(zip(table.texts(ids, "id"), table.labels(column), strict=True)):
        if labels.setdefault(name, label) != label:
            raise table.fault(row, f"{name!r} already has the label {labels[name]!r}")
    return replace(file, labels=labels, account=f"{file.account}\n{table.account.describe('labels')}")


def _edges(account: Account, sources: Numbers, targets: Numbers, nodes: int) -> tuple[Ragged, str]:
    """The links, and the account of the rows that gave them."""
    loops = sources == targets
    keys = np.minimum(sources, targets) * nodes + np.maximum(sources, targets)
    account = account.without(loops, "it joins a node to itself")
    account = account.without(repeats(keys[~loops]), "the edge has come before, in either direction")
    return linked(torch.from_numpy(sources), torch.from_numpy(targets), nodes), account.describe("edges")


def _edge_list(path: File, columns: Sequence[str], remembered: Sequence[str]) -> GraphFile:
    file = read_links(path, EDGE_ROLES, columns, remembered=remembered)
    table = file.table
    owners = Names([""], np.zeros(len(table), np.int64))
    for column in table.named(GRAPH_HEADINGS)[:1]:
        table = table.with_values(column, "graph")
        owners = table.ids(column, "graph", as_written=False)
    ends = Names.joined([table.ids(column, "node", as_written=False) for column in (file.first, file.second)])
    table.refuse_rewritten(ends, "node")
    keys = np.tile(owners.codes, 2) * len(ends.distinct) + ends.codes
    nodes, numbers = np.unique(keys, return_inverse=True)
    sources, targets = numbers.reshape(2, -1)
    links, account = _edges(table.account.noting(ends.lookalikes()), sources, targets, len(nodes))
    starts = offsets_of(torch.from_numpy(np.bincount(nodes // len(ends.distinct))))
    names = ends.distinct if len(owners.distinct) == 1 else owners.distinct
    return GraphFile(path, links, starts, names, {}, account, columns=file.columns)


def _tu_folder(folder: File) -> GraphFile:
    def part(name: str, count: int | None = None) -> Table | None:
        path = _find(folder, f"_{name}")
        if path is None:
            return None
        table = read_table(path, ())
        if count not in (None, len(table)):
            raise UserError(f"{path} has {len(table):,} rows, but there are {count:,} {name.split('_')[0]}s.")
        return table

    indicator = part("graph_indicator")
    edges = part("a")
    if indicator is None or edges is None:
        raise UserError(f"{folder} lacks the file of edges, NAME_A.txt.")
    owners = _ids(indicator, 0, "graph", len(indicator))
    sources = _ids(edges, 0, "node", len(owners))
    targets = _ids(edges, 1, "node", len(owners))
    steps = np.diff(owners, prepend=-1)
    indicator.refuse(steps < 0, "the graphs' ids must not fall")
    indicator.refuse(steps > 1, "a graph's id is skipped")
    edges.refuse(owners[sources] != owners[targets], "this edge joins two different graphs")
    starts = offsets_of(torch.from_numpy(np.bincount(owners)))
    graphs = len(starts) - 1
    names = [str(number + 1) for number in range(graphs if graphs > 1 else len(owners))]
    kinds = part("node_labels", len(owners))
    node_labels = kinds.texts(0, "label") if kinds else None
    links, account = _edges(edges.account, sources, targets, len(owners))
    labels = {}
    classes = part("graph_labels", graphs)
    if classes and graphs > 1:
        labelled = classes.with_values(0, "label")
        rows = classes.rows.lines.searchsorted(labelled.rows.lines)
        labels = {names[row]: label for row, label in zip(rows, labelled.labels(0), strict=True)}
        account += "\n" + labelled.account.describe("labels")
    return GraphFile(folder, links, starts, names, labels, account, node_labels)


def _ids(table: Table, column: int, what: str, most: int) -> Numbers:
    """Counted from 0."""
    ids = table.numbers(column, what)
    table.refuse((ids < 1) | (ids > most) | (ids % 1 != 0), f"a {what}'s id must be a whole number from 1 to {most:,}")
    return ids.astype(np.int64) - 1
