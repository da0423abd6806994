"""Write a labelled text file again, with EDA's edited copies of each sentence."""

import argparse
from pathlib import Path

from .options import positive, share


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="FILE", help="CSV, TSV or JSON Lines, or one sentence a line")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="its suffix chooses the format")
    parser.add_argument("--alpha", type=share, default=0.1, help="the share of words to edit (0.1)")
    parser.add_argument("--copies", type=positive, default=9, metavar="N", help="of each sentence, beside itself (9)")
    parser.add_argument(
        "--columns",
        "--column",
        metavar="NAME",
        help="that holds the text, by heading or number; in plain lines, `rest` if a label comes first, or else `line`",
    )
    parser.add_argument("--clean", action="store_true", help="first keep only the letters a to z, as the paper does")
    parser.add_argument("--synonyms", type=Path, metavar="FILE", help="rows of a word and its synonyms (WordNet)")
    parser.add_argument("--stop-words", type=Path, metavar="FILE", help="words that get no synonyms")
    parser.add_argument("--seed", type=int, default=0)


def run(options: argparse.Namespace) -> None:
    from ...common.devices import default_device
    from ...common.errors import UserError
    from ...common.files import refuse_existing
    from ...common.progress import say
    from ...pipelines.tables.files import TABLE_SUFFIXES, kind_of
    from ...pipelines.text import eda
    from ...pipelines.text.files import TextFile
    from ...pipelines.text.lines import refuse_hidden_labels
    from ...pipelines.text.synonyms import open_thesaurus

    refuse_existing(options.out)
    file = TextFile(options.source, [options.columns] if options.columns else [])
    if len(file.text_columns) > 1:
        raise UserError(f"{options.source} has {len(file.text_columns)} columns of text. Name one with --columns.")
    sentences = file.sentences()
    stop_words = eda.stop_words(options.stop_words)
    is_plain = file.table.width == 1 and kind_of(file.path) not in TABLE_SUFFIXES
    if is_plain and not options.columns:
        refuse_hidden_labels(file.path, sentences)
    say(file.table.account.describe("sentences"))
    if options.clean:
        sentences = [eda.cleaned(sentence) or sentence for sentence in sentences]
    words = eda.Words(sentences, open_thesaurus(options.synonyms), stop_words, default_device())
    copies = eda.augmented(words, options.alpha, options.copies, options.seed % 2**63)
    file.write_copies(options.out, [[sentence, *own] for sentence, own in zip(sentences, copies, strict=True)])
    print(f"{options.out}: {len(sentences):,} sentences, each followed by {options.copies} edited copies")
