"""The files below a folder, local or remote, or those of them that a pattern matches."""

import glob
import os
import re
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from ....common.errors import UserError
from ....common.urls import ObjectInfo, Url
from .base import Source, is_hidden
from .folder import Files, RemoteFiles, walk

BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")
WILDCARD = re.compile(r"[*?]|\[.+\]")
MOST_EXPANDED = 10**6


@dataclass(frozen=True)
class Tree:
    root: Path
    names: list[str]  # in one order, wherever the files are kept
    hidden: list[str]
    objects: dict[str, ObjectInfo] = field(default_factory=dict)  # of a remote folder

    def files(self, names: list[str]) -> Source:
        if isinstance(self.root, Url):
            return RemoteFiles(self.root, self.root, {name: self.objects[name] for name in names})
        return Files(self.root, self.root, names, [None] * len(names))


def list_folder(folder: Path) -> Tree:
    if isinstance(folder, Url):
        return _remote_tree(folder, folder.objects())
    hidden: list[str] = []
    return Tree(folder, list(walk(str(folder), bool, hidden)), hidden)


def in_folder_order(name: str) -> list[str]:
    """The key that sorts paths as walking their folders does."""
    return name.split("/")


def _remote_tree(root: Url, objects: dict[str, ObjectInfo]) -> Tree:
    names, hidden = _visible_and_hidden(list(objects))
    return Tree(root, names, hidden, objects)


def _visible_and_hidden(names: list[str]) -> tuple[list[str], list[str]]:
    ordered = sorted(set(names), key=in_folder_order)
    hidden = {name for name in ordered if any(map(is_hidden, name.split("/")))}
    return [name for name in ordered if name not in hidden], sorted(hidden)


def expand_braces(path: Path) -> list[Path]:
    """`{000..002}` and `{a,b}`, as WebDataset and the shell read them."""
    text = str(path)
    braces = BRACES.search(text)
    if braces is None or os.path.lexists(text):
        return [path]
    first, last, listed = braces.groups()
    if listed is not None:
        words = listed.split(",")
    elif 0 <= int(last) - int(first) < MOST_EXPANDED:
        words = [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    else:
        raise UserError(f"{path}: a range goes upwards, over at most {MOST_EXPANDED:,} numbers.")
    paths = [type(path)(text[: braces.start()] + word + text[braces.end() :]) for word in words]
    return [each for expanded in paths for each in expand_braces(expanded)]


def is_pattern(path: Path) -> bool:
    """In an address, `?` starts a query."""
    text = str(path).partition("?")[0] if isinstance(path, Url) else str(path)
    return WILDCARD.search(text) is not None


def matching(pattern: Path) -> Tree:
    """Names start at the last folder before any wildcard. A folder that matches gives all its files."""
    fixed = takewhile(lambda folder: not is_pattern(folder) or os.path.lexists(folder), reversed(pattern.parents))
    root = list(fixed)[-1]
    rest = "/".join(pattern.parts[len(root.parts) :])
    tree = _remote_matches(root, rest) if isinstance(root, Url) else _local_matches(root, rest)
    if not tree.names:
        raise UserError(f"No file matches {pattern}.")
    return tree


def _local_matches(root: Path, pattern: str) -> Tree:
    found = []
    for name in glob.glob(pattern, root_dir=root, recursive=True):  # noqa: PTH207 (Path.glob skips linked folders)
        location = f"{root}/{name}"
        if os.path.isdir(location):  # noqa: PTH112 (pathlib is slow)
            found += [f"{name}/{below}" for below in walk(location, bool)]
        else:
            found.append(name)
    return Tree(root, *_visible_and_hidden(found))


def _remote_matches(root: Url, pattern: str) -> Tree:
    from fsspec.utils import glob_translate

    matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern.removesuffix('/**') + '/**')}").match
    return _remote_tree(root, {name: info for name, info in root.objects().items() if matches(name)})
