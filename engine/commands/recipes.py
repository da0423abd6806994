"""List the recipes, or show every key of one, with its meaning."""

import argparse

from ...common.errors import UserError


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME|FILE")


def run(options: argparse.Namespace) -> None:
    from ..recipes import recipe_names

    if options.name is None:
        print("\n".join(recipe_names()))
    elif options.name == "auto":
        raise UserError("`auto` is chosen for the data. `viewmill train --data PATH --dry-run` says what it picks.")
    else:
        from ..configure import load_config
        from ..explain import annotated_yaml

        config, _ = load_config(options.name)
        print(annotated_yaml(config))
