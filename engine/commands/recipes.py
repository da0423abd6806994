"""List the recipes, or show every key of one."""

import argparse


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME|FILE")


def run(options: argparse.Namespace) -> None:
    import yaml

    from ..recipes import recipe_names

    if options.name is None:
        print("\n".join(recipe_names()))
    else:
        from ..config import load_config

        config, _ = load_config(options.name)
        print(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, default_flow_style=None), end="")
