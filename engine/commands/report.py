"""Write one self-contained HTML page about a run."""

import argparse
from pathlib import Path


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="default: RUN/report.html")
    parser.add_argument("--data", type=Path, action="append", metavar="PATH", help="if the run's data has moved")
    parser.add_argument("--val", type=Path, metavar="PATH")


def run(options: argparse.Namespace) -> None:
    from ...common.files import refuse_existing
    from ...common.ownership import is_own_page, save_page
    from ..reporting import report_page

    out = options.out or options.folder / "report.html"
    refuse_existing(out, unless=is_own_page)
    save_page(report_page(options.folder, options.data, options.val), out)
    print(out)
