"""State dicts that other tools wrote, with their classifiers, heads and prefixes."""

from collections import Counter
from collections.abc import Collection, Mapping

from torch import Tensor

from ...common.errors import UserError
from ...common.progress import say

CLASSIFIERS = ("fc.", "head.", "head_dist.", "classifier.")


def backbone_tensors(tensors: Mapping[str, Tensor], wanted: Collection[str], origin: object) -> dict[str, Tensor]:
    """The backbone's part of a state dict, under the names that are `wanted`."""
    prefix = _find_prefix(tensors, wanted, origin)
    inside = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    if len(inside) < len(tensors):
        others = len(tensors) - len(inside)
        say(f"Using the {len(inside)} tensors of {origin} under {prefix!r}, and not its {others} others.")
    return {name: value for name, value in inside.items() if name in wanted or not name.startswith(CLASSIFIERS)}


def _find_prefix(names: Collection[str], wanted: Collection[str], origin: object) -> str:
    """The prefix, such as `module.` or none, under which most of the wanted names are."""
    matches: Counter[str] = Counter()
    for name in names:
        starts = [0, *(place + 1 for place, letter in enumerate(name) if letter == ".")]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    most = max(matches.values(), default=0)
    best = [prefix for prefix, count in matches.items() if count == most]
    if not best or "" in best or 2 * most < len(wanted):
        return ""
    if len(best) > 1:
        raise UserError(
            f"{origin} holds {len(best)} such backbones, under {' and '.join(map(repr, best))}. "
            "Save the one that you want in a file of its own."
        )
    return best[0]
