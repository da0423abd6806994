"""Score runs and public models on the same images, with or without labels, and write one table and one report."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from .image_options import add_paths
from .options import add_json, positive

if TYPE_CHECKING:
    from ...evaluation.standings import Standing
    from ..comparing import Compared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="RUN|MODEL", help="runs, weights files or public models' names")
    add_paths(
        parser, "--data", "images; with labels, kNN learns from them (default: the first run's data)", required=False
    )
    add_paths(parser, "--val", "to score on (default: the data's val or test split, or a fifth of it)", required=False)
    parser.add_argument("--size", type=positive, metavar="PIXELS", help="for all models (default: each one's own)")
    parser.add_argument("--samples", type=positive, metavar="N", help="images for RankMe and LiDAR")
    parser.add_argument("--out", type=Path, default=Path("compare.html"), metavar="FILE.html", help="(compare.html)")
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.devices import default_device
    from ...common.files import refuse_existing
    from ...common.ownership import is_own_page, save_page
    from ..comparing import compare_models

    refuse_existing(options.out, unless=is_own_page)
    compared = compare_models(
        options.models, options.data, options.val, options.size, default_device(), options.samples
    )
    save_page(compared.page(), options.out)
    if options.json:
        print(json.dumps({**compared.as_json(), "report": str(options.out)}))
    else:
        print(compared.verdict(), _table(compared), f"The report is in {options.out}.", sep="\n\n")


def _table(compared: "Compared") -> str:
    rows = [["model", "size"]]
    rows += [[name, f"{entry.size} px"] for name, entry in compared.entries.items()]
    notes = []
    if compared.sides:
        rows[0] += ["kNN accuracy", "the best's lead"]
        for row, standing in zip(rows[1:], compared.standings, strict=True):
            row += _knn_cells(standing)
        notes.append(f"kNN is in percent, with 95% intervals, on {len(compared.sides.val):,} images.")
    rows[0] += ["RankMe", "LiDAR", "width", "sample"]
    for row, entry in zip(rows[1:], compared.entries.values(), strict=True):
        scores = entry.label_free
        row += [f"{scores.rankme:.1f}", f"{scores.lidar:.1f}", str(scores.width), f"{scores.images:,}"]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, *notes, compared.caveat()])


def _knn_cells(standing: "Standing") -> list[str]:
    top1 = standing.top1
    lead = standing.lead
    difference = f"{lead.difference:+.1f} ({lead.low:+.1f} to {lead.high:+.1f})" if lead else ""
    return [f"{top1.value:.1f} ({top1.low:.1f} to {top1.high:.1f})", difference]
