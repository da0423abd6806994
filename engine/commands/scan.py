"""Decode a whole data set, and report its counts, sizes, channels, statistics and bad files."""

import argparse

from .options import add_json, show
from .reading import add_reading, open_sources


def arguments(parser: argparse.ArgumentParser) -> None:
    add_reading(parser)
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.workers import Workers
    from ...pipelines.images.survey import scan

    source, dataset = open_sources(options)
    if options.json:
        show({**scan(source, Workers()), **dataset.as_json(most_names=None)}, as_json=True)
    else:
        print(dataset.account(), flush=True)
        show(scan(source, Workers()), as_json=False)
