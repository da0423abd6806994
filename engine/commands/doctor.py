"""Report what is installed and usable, and check the fused kernels against Kornia on this device."""

import argparse
import sys

from .options import add_json, show


def arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ..diagnosis import diagnose

    report = diagnose()
    show(report, options.json)
    if not report["kernels"]["agree"]:
        sys.exit("viewmill: the fused kernels disagree with their references. Train with --augment kornia.")
