"""Decode a whole data set, and report its counts, sizes, channels, statistics and bad files."""

import argparse

from .options import add_json, add_sources, show


def arguments(parser: argparse.ArgumentParser) -> None:
    add_sources(parser)
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.workers import Workers
    from ...pipelines.images.sources import open_source
    from ...pipelines.images.survey import scan

    show(scan(open_source(options.sources, options.label_column), Workers()), options.json)
