"""Write each user's best new items, under your own ids."""

import argparse
from pathlib import Path

from .options import positive


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("encoder", metavar="RUN", help="a run of SGL or LightGCN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=".csv, .tsv or .jsonl")
    parser.add_argument("--k", type=positive, default=20, help="items for each user (20)")
    parser.add_argument("--users", nargs="+", metavar="ID", help="default: all that were trained on")


def run(options: argparse.Namespace) -> None:
    from ...common.devices import default_device
    from ...common.errors import UserError
    from ...common.files import refuse_existing
    from ...models.encoders.recommender import load_recommender
    from ...pipelines.tables import write_table

    refuse_existing(options.out)
    recommender = load_recommender(options.encoder)
    users = list(dict.fromkeys(options.users or recommender.users))
    unknown = sorted(set(users) - set(recommender.users))
    if unknown:
        raise UserError(f"{options.encoder} was not trained on the user(s) {', '.join(map(repr, unknown[:5]))}.")
    rows = recommender.recommendations(users, options.k, default_device())
    write_table(options.out, ("user", "rank", "item", "score"), rows)
    print(f"{options.out}: up to {options.k} items for each of {len(users):,} users")
