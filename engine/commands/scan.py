"""Decode a whole data set, and report its counts, sizes, channels, statistics and bad files."""

import argparse

from .options import add_json, add_sources, show


def arguments(parser: argparse.ArgumentParser) -> None:
    add_sources(parser)
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...pipelines.sources import open_source
    from ...pipelines.survey import scan
    from ...pipelines.workers import Workers

    show(scan(open_source(options.sources, options.label_column), Workers()), options.json)
