"""List the recipes, or show every key of one, with its meaning."""

import argparse


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME|FILE")


def run(options: argparse.Namespace) -> None:
    from ..recipes import recipe_names

    if options.name is None:
        print("\n".join(recipe_names()))
    else:
        from ..configure import load_config
        from ..explain import annotated_yaml

        config, _ = load_config(options.name)
        print(annotated_yaml(config))
