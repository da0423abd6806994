"""How far two labellings of the same samples agree."""

import torch
from torch import Tensor


def contingency(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The cells of their table that are not empty: (row, column, count). Rows and columns are numbered from 0."""
    rows = first.unique(return_inverse=True)[1]
    columns = second.unique(return_inverse=True)[1]
    width = columns.max() + 1
    cells, counts = (rows * width + columns).unique(return_counts=True)
    return cells // width, cells % width, counts.double()


def normalised_mutual_information(first: Tensor, second: Tensor) -> float:
    """I / √(H₁·H₂), as DeepCluster has it."""
    rows, columns, counts = contingency(first, second)
    first_entropy, second_entropy, joint = (
        torch.special.entr(sizes / len(first)).sum().item()
        for sizes in (rows.bincount(counts), columns.bincount(counts), counts)
    )
    if not first_entropy or not second_entropy:
        return float(first_entropy == second_entropy)
    return (first_entropy + second_entropy - joint) / (first_entropy * second_entropy) ** 0.5
