"""Synonyms, from WordNet's database files or from the user's own table."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ...common.errors import UserError
from ..tables import read_text
from ..tables.reading import read_table

Thesaurus = Callable[[str], list[str]]  # from a word in lower case to its synonyms, sorted
WORDNET = Path("/usr/share/wordnet")
# The endings that WordNet takes off a word to find its base forms, and what it puts in their place.
ENDINGS = {
    "noun": "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y",
    "verb": "s: ies:y es:e es: ed:e ed: ing:e ing:",
    "adj": "er: er:e est: est:e",
    "adv": "",
}


def open_thesaurus(path: Path | None) -> Thesaurus:
    """`path` is a folder of WordNet's files, or a table with a word and then its synonyms in each row."""
    if path is None and not WORDNET.is_dir():
        raise UserError("Synonyms need WordNet (apt install wordnet-base), or your own table, given as --synonyms.")
    path = (path or WORDNET).expanduser()
    return _WordNet(path) if path.is_dir() else _own_table(path)


def _own_table(path: Path) -> Thesaurus:
    table = read_table(path, ("word", "synonym", "synonyms"))
    found = defaultdict[str, set[str]](set)
    for row, (word, *cells) in enumerate(table.rows.lists()):
        if not word or not cells:
            raise table.fault(row, "it needs a word and then at least one synonym")
        found[word.lower()].update(name.strip() for cell in cells for name in re.split("[,;|]", cell))
    return lambda word: sorted(name for name in found.get(word, ()) if name.lower() not in ("", word))


class _WordNet:
    def __init__(self, folder: Path) -> None:
        self._parts = []
        for part, endings in ENDINGS.items():
            synsets = defaultdict[str, list[list[str]]](list)
            for line in read_text(folder / f"data.{part}").lower().splitlines():
                if line[:1].isdigit():  # the licence's lines start with spaces
                    _, _, _, count, rest = line.split(" ", 4)
                    lemmas = [lemma.partition("(")[0] for lemma in rest.split(" ", 2 * int(count, 16))[:-1:2]]
                    for lemma in lemmas:
                        synsets[lemma].append(lemmas)
            exceptions = map(str.split, read_text(folder / f"{part}.exc").splitlines())
            irregular = {word: bases for word, *bases in exceptions}
            self._parts.append((synsets, irregular, [rule.split(":") for rule in endings.split()]))

    def __call__(self, word: str) -> list[str]:
        lemmas: set[str] = set()
        for synsets, irregular, rules in self._parts:
            bases = irregular.get(word) or [word.removesuffix(old) + new for old, new in rules if word.endswith(old)]
            lemmas.update(lemma for base in (word, *bases) for synset in synsets.get(base, ()) for lemma in synset)
        cleaned = {" ".join(re.sub("[^a-z ]", "", re.sub("[_-]", " ", lemma)).split()) for lemma in lemmas}
        return sorted(cleaned - {"", word})
