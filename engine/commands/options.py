"""Arguments and output that several commands share."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from ...common.errors import UserError

if TYPE_CHECKING:  # torch is imported only once a command runs
    from ...models.encoders.base import Encoder

# Taken as typed: YAML would read a folder named 007 or `no` as something else.
TEXT_SETTINGS = ("data", "val", "out", "weights", "teacher", "backbone", "columns", "labels", "synonyms", "stop_words")


def add_recipe(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    meaning = "`viewmill recipes` lists the names" + (f" (default: {default})" if default else "")
    parser.add_argument("--recipe", required=default is None, default=default, metavar="NAME|FILE", help=meaning)
    parser.set_defaults(settings=[])
    parser.epilog = (
        "Any key of the recipe can be set too, such as --optimiser.lr 0.1. `viewmill recipes NAME` shows them."
    )


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SRC", help="a folder, a list or CSV, a pack, or tar or Parquet shards"
    )
    parser.add_argument("--label-column", metavar="NAME", help="of a CSV or Parquet file that has several")


def add_encoder(parser: argparse.ArgumentParser, images: bool = True, default: str = "") -> None:
    """`default` says what stands in for an encoder that may be left out."""
    meaning = "a run, a weights file, or a public model's name" + (f" (default: {default})" if default else "")
    parser.add_argument("encoder", nargs="?" if default else None, metavar="RUN", help=meaning)
    if images:
        parser.add_argument("--backbone", default="", metavar="NAME", help="for weights that viewmill did not write")
        parser.add_argument("--size", type=positive, metavar="PIXELS", help="of the images (default: as in training)")
        parser.add_argument(
            "--value-range",
            metavar="BLACK,WHITE",
            help="of deep images, such as --value-range=-1000,400 (default: the weights', or measured)",
        )
        parser.add_argument("--no-data", type=float, metavar="VALUE", help="marks missing pixels")


def open_encoder(options: argparse.Namespace) -> "Encoder":
    from ..inference import open_for_inference

    return open_for_inference(
        options.encoder, options.backbone, options.size, value_range=options.value_range, no_data=options.no_data
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def parse_settings(words: list[str]) -> dict[str, Any]:
    """`--a.b-c VALUE` and `--a.b-c=VALUE` as {"a.b_c": value}, with values read as YAML. --data may repeat."""
    from ..recipes import parse_yaml

    settings: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("--"):
            raise UserError(f"Expected a --key, but found {word!r}.")
        key, equals, text = word[2:].partition("=")
        text = text if equals else next(remaining, "--")
        if text.startswith("--"):
            raise UserError(f"--{key} needs a value.")
        key = key.replace("-", "_")
        if key == "data":
            settings.setdefault(key, []).append(text)
        elif key in TEXT_SETTINGS:
            settings[key] = text
        else:
            settings[key] = parse_yaml(text, f"The value of --{key}, {text!r},")
    return settings


def show(result: dict[str, Any], as_json: bool) -> None:
    """A result on standard output."""
    print(json.dumps(result) if as_json else "\n".join(_lines(result, "")))


def _lines(result: dict[str, Any], indent: str) -> list[str]:
    from ...evaluation.intervals import readable

    result = {str(key): value for key, value in result.items()}
    lines = []
    for key, usual in readable(result).items():
        value = result[key]
        name = indent + _text(key)
        if isinstance(value, dict):
            lines.append(f"{name}:" if value else f"{name}: none")
            lines += _lines(value, indent + "  ")
        else:
            lines.append(f"{name}: {_text(value if isinstance(value, list | tuple) else usual)}")
    return lines


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value) if str(value).isprintable() else repr(value)
