"""The `viewmill` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from ..common.errors import UserError
from .process import tune_process

# Each is a module in `commands`, whose docstring is its help.
COMMANDS = (
    "train",
    "recipes",
    "scan",
    "pack",
    "views",
    "eval",
    "embed",
    "finetune",
    "predict",
    "similar",
    "duplicates",
    "curate",
    "export",
    "augment",
    "recommend",
    "report",
    "compare",
    "doctor",
    "bench",
    "demo",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("viewmill", description="Self-supervised training, from files to a backbone.")
    parser.add_argument("--version", action="version", version=version("viewmill"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f".commands.{name}", __package__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run, settings=None)
        module.arguments(command)
    return parser


def _refuse_dropped_data(words: Sequence[str], options: argparse.Namespace) -> None:
    """Of a flag that is repeated, argparse keeps the last value in silence."""
    for name in ("data", "val"):
        times = sum(word.partition("=")[0] == f"--{name}" for word in words)
        if times > 1 and isinstance(getattr(options, name, None), str | os.PathLike):
            raise UserError(f"This command takes --{name} once, but it was given {times} times.")


def main(words: Sequence[str] | None = None) -> None:
    tune_process()
    words = sys.argv[1:] if words is None else words
    options, rest = build_parser().parse_known_args(words or ["--help"])
    try:
        _refuse_dropped_data(words, options)
        if options.settings is not None:
            options.settings = rest
        elif rest:
            raise UserError(f"Unknown arguments: {' '.join(rest)}")
        options.run(options)
        sys.stdout.flush()
    except UserError as error:
        sys.exit(f"viewmill: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        sys.exit(f"viewmill: {error}")
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + getattr(interrupt, "signal", signal.SIGINT))
