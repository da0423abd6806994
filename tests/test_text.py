import csv
import json
import math
import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from held_support import SYNONYMS, TOKENS, open_run, train_held, write_model
from support import CPU, DEVICE, refusal, run_command
from viewmill import api
from viewmill.common.ragged import Ragged
from viewmill.evaluation.text_scores import ScoredPairs
from viewmill.models.encoders.text import load_text_encoder
from viewmill.pipelines.resident import Draw
from viewmill.pipelines.text import eda, edits
from viewmill.pipelines.text.files import TextFile
from viewmill.pipelines.text.synonyms import WORDNET, open_thesaurus

MARKER = 999
LENGTHS = [0, 1, 2, 3, 7, 10, 19, 30, 41, 64] * 30
# A word whose id is a multiple of 3 has two synonyms.
THESAURUS = Ragged.from_lists([[word + 100, word + 200] if word % 3 == 0 else [] for word in range(100)]).to(DEVICE)
SENTENCES = ["The cat sees a dog.", "A big bird, near a goats", "quick", "\x07", "the cat " * 40]


def before_and_after(edit, *arguments, rows=None):
    """Rows count up from 0, so that each token says where it came from."""
    rows = rows or [list(range(length)) for length in LENGTHS]
    padded = Ragged.from_lists(rows).padded(torch.arange(len(rows))).to(DEVICE)
    results = edit(padded, *arguments, Draw(0, DEVICE)).tolist()
    kept = [[token for token in row if token >= 0] for row in results]
    assert all(row[: len(own)] == own for row, own in zip(results, kept, strict=True))
    return list(zip(rows, kept, strict=True))


def with_markers(row, kept):
    return [token if token in kept else MARKER for token in row if token in kept or token == 0 or token - 1 in kept]


@pytest.mark.kernels
def test_word_deletion():
    for row, view in before_and_after(edits.delete_words, 0.7, MARKER):
        kept = set(view) - {MARKER}
        assert view == with_markers(row, kept)
        assert abs(len(kept) - 0.3 * len(row)) <= 0.5 + 1e-6 or len(kept) == 1


@pytest.mark.kernels
def test_span_deletion():
    seen = set()
    for row, view in before_and_after(edits.delete_spans, 5, 0.05, MARKER):
        kept, size = set(view) - {MARKER}, max(round(0.05 * len(row)), 1)
        assert view == with_markers(row, kept) and view.count(MARKER) <= 5
        assert len(row) - len(kept) == size * min(5, len(row) // 2 // size)
        seen |= set(row) - kept if len(row) == 30 else set()
    assert len(seen) == 30


@pytest.mark.kernels
def test_reordering_trades_whole_spans():
    for row, view in before_and_after(edits.reorder, 5, 0.05):
        size = max(round(0.05 * len(row)), 1)
        moved = [place for place in row if view[place] != place]
        assert [view[token] for token in view] == row
        assert len(moved) == 2 * size * min(5, len(row) // size // 2)
        assert all(
            view[start : start + size] == list(range(view[start], view[start] + size)) for start in moved[::size]
        )


@pytest.mark.kernels
def test_substitution():
    for row, view in before_and_after(edits.substitute, 0.2, THESAURUS):
        changed = [token for token in view if token >= 100]
        assert [token % 100 for token in view] == row and all(token % 100 % 3 == 0 for token in changed)
        assert len(changed) == round(0.2 * len(row))


@pytest.mark.kernels
def test_masking_has_berts_shares():
    rows = torch.arange(10, 50, device=DEVICE).repeat(1000, 1)
    masked, targets = edits.mask_tokens(rows, 0.15, 5, 10**6, Draw(0, DEVICE))
    asked = targets >= 0
    assert (asked.sum(1) == 6).all() and torch.equal(targets[asked], rows[asked])
    assert torch.equal(masked[~asked], rows[~asked])
    shares = [(masked[asked] == value).float().mean().item() for value in (5, rows[asked])]
    assert shares == pytest.approx([0.8, 0.1], abs=0.02)


@pytest.mark.kernels
def test_eda_replaces_every_occurrence_of_distinct_words():
    generator = random.Random(0)
    rows = [generator.choices(range(12), k=length) for length in LENGTHS]
    for row, view in before_and_after(eda.replace, 0.1, THESAURUS, rows=rows):
        changes = dict(zip(row, view, strict=True))
        assert view == [changes[word] for word in row] and [word % 100 for word in view] == row
        wanted = min(max(len(row) // 10, 1), len({word for word in row if word % 3 == 0}))
        assert sum(word >= 100 for word in changes.values()) == wanted


@pytest.mark.kernels
def test_eda_inserts_swaps_and_deletes():
    for row, view in before_and_after(eda.insert, 0.1, THESAURUS):
        new = [word for word in view if word >= 100]
        assert [word for word in view if word < 100] == row and all(word % 100 in row[::3] for word in new)
        assert len(new) == max(len(row) // 10, 1) * bool(row) and view[-1:] == row[-1:]
    for row, view in before_and_after(eda.swap, 0.1, THESAURUS):
        moved = sum(place != word for place, word in enumerate(view))
        assert sorted(view) == row and (moved == 2 if 1 < len(row) < 20 else moved <= 2 * (len(row) // 10))
    pairs = before_and_after(eda.delete, 0.3, THESAURUS)
    assert all(view == sorted(set(view)) and bool(view) == bool(row) for row, view in pairs)
    assert sum(len(view) for _, view in pairs) / sum(LENGTHS) == pytest.approx(0.7, abs=0.02)


def test_wordnet_gives_synonyms_of_base_forms():
    if not WORDNET.exists() and not os.environ.get("VIEWMILL_ALL_LOADERS"):
        pytest.skip("wordnet-base is not installed")
    synonyms = open_thesaurus(None)
    assert {"auto", "automobile", "cable car", "car"} <= set(synonyms("cars")) and "car" not in synonyms("car")
    assert "goose" in synonyms("geese") and "galore" in synonyms("abounding") and synonyms("qwxz") == []


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_augment_command_keeps_labels_other_columns_and_other_scripts(held, tmp_path, capsys, suffix):
    rows = [["7", "=big small dog, 42 猫", "a"], ["8", "one", "b"], ["9", "the quick quick fox", "b"]]
    with (source := tmp_path / "in.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([["id", "Text", "label"], *rows])
    words = "--synonyms", held / "synonyms.csv", "--stop-words", held / "stop.txt"
    run_command(capsys, "augment", source, "--out", out := tmp_path / f"out.{suffix}", "--copies", 11, *words)
    sentences, labels = TextFile(out).labelled()
    assert labels == ["a"] * 12 + ["b"] * 24 and sentences[::12] == [row[1] for row in rows]
    assert set(sentences[12:24]) == {"one"} and "fast" not in " ".join(sentences)
    assert {"little", "tiny", "large", "huge"} & set(" ".join(sentences).split()) and len(set(sentences[:12])) > 6
    assert ";=" not in out.read_text().replace(",", ";") and "exists" in refusal("augment", source, "--out", out)


def test_each_eda_copy_has_one_edit_and_the_kinds_are_even():
    words = eda.Words(["a b c big d e f g"] * 200, lambda word: SYNONYMS.get(word, [])[:1], (), CPU)
    kinds = Counter(
        "insert"
        if {"big", "large"} <= set(own)
        else "replace"
        if "large" in own
        else "swap"
        if len(own) == 8
        else "delete"
        for copies in eda.augmented(words, 0.24, 9, 0)
        for own in map(str.split, copies)
    )
    assert all(abs(count / 1800 - 0.25) < 0.05 for count in kinds.values()) and len(kinds) == 4
    assert eda.cleaned("It's 2 GOOD-ish!") == "its good ish"


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "electra"])
@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_features_and_gradients_equal_the_librarys_padded_pass(tmp_path, kind, pooling):
    encoder = load_text_encoder(write_model(tmp_path, kind), pooling)
    tokenizer, vocabulary, backbone = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        encoder.vocabulary,
        encoder.backbone,
    )
    inputs = tokenizer(SENTENCES, padding=True, truncation=True, max_length=46, return_tensors="pt")
    mask = inputs.attention_mask[..., None]
    states = backbone.eval().net.model(inputs.input_ids, attention_mask=inputs.attention_mask).last_hidden_state
    expected = states[:, 0] if pooling == "first" else (states * mask).sum(1) / mask.sum(1)
    assert_close(encoder.encode(SENTENCES * 2, CPU), expected.repeat(2, 1), atol=1e-4, rtol=1e-4)
    ours = backbone(vocabulary.sentences(vocabulary.encode(SENTENCES, 44).padded(torch.arange(5))))
    gradients = (torch.autograd.grad(each.sin().sum(), list(backbone.parameters())) for each in (ours, expected))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def method_and_batch(name, held, tmp_path, **own):
    run = open_run(name, held, tmp_path, dropout=False, **own)
    return run.method.to(DEVICE), next(run.task.batches(run.order, [0]))


def test_supervised_simcse_puts_every_negative_in_the_denominator(held, tmp_path):
    method, batch = method_and_batch("simcse-supervised", held, tmp_path)
    columns = TextFile(held / "triples.csv").texts()
    anchors, *others = (method.setup.encoder.encode([each[row] for row in batch.ids], DEVICE) for each in columns)
    logits = F.cosine_similarity(anchors[:, None], torch.cat(others), dim=2) / 0.05
    assert_close(method(batch).loss, -logits.log_softmax(1).diagonal().mean(), atol=1e-3, rtol=0)


def test_simcses_views_differ_by_dropout_alone(held, tmp_path):
    method, batch = method_and_batch("simcse", held, tmp_path, backbone=str(held / "bert"))
    assert torch.equal(batch.views[0].tokens, batch.views[1].tokens)
    first, second = method.train().backbone(batch.stacks[0]).chunk(2)
    assert (first - second).abs().amax(1).min() > 1e-3


def test_clears_masked_loss_is_the_public_models_own(held, tmp_path):
    method, batch = method_and_batch("clear", held, tmp_path)
    edited, masked = batch.stacks
    whole = transformers.AutoModelForMaskedLM.from_pretrained(held / "steady").to(DEVICE)
    labels = masked.targets.masked_fill(masked.targets < 0, -100)
    expected = whole(masked.tokens, attention_mask=masked.mask.long(), labels=labels).loss
    assert_close(method(batch).metrics["masked_loss"], expected, atol=1e-4, rtol=1e-4)
    ends = edited.tokens.gather(1, edited.mask.sum(1, keepdim=True) - 1)
    assert (edited.tokens[:, 0] == TOKENS.index("[CLS]")).all() and (ends == TOKENS.index("[SEP]")).all()
    assert (edited.tokens == TOKENS.index("[unused1]")).any(1).all()


def test_eda_views_edit_words_and_not_their_pieces(held, tmp_path):
    _, batch = method_and_batch("eda", held, tmp_path, batch_size=64, **{"views.eda": 0.3})
    rows = [[TOKENS[token] for token in row] for row in batch.stacks[0].tokens.tolist()]
    assert all(row[place - 1] in TOKENS[14:22] for row in rows for place, name in enumerate(row) if name == "##s")
    assert any("huge" in row and row[row.index("huge") - 1] == "very" for row in rows) and rows[:64] != rows[64:]


@pytest.mark.parametrize(("method", "pooling"), [("simcse-supervised", "first"), ("clear", "mean")])
def test_the_export_gives_the_same_features_in_sentence_transformers(held, tmp_path, capsys, method, pooling):
    from sentence_transformers import SentenceTransformer

    run = train_held(method, held, tmp_path / "run", steps=3, pooling=pooling, **{"optimiser.lr": 0.01})
    run_command(capsys, "export", run, "--to", "sentence-transformers", "--out", tmp_path / "export")
    (tmp_path / "some.txt").write_text("\n".join(SENTENCES))
    ours, names = api.embed(run, tmp_path / "some.txt")
    theirs = SentenceTransformer(str(tmp_path / "export"), device="cpu").encode(SENTENCES)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert names[:4] == SENTENCES[:4]


def test_sts_and_the_probe(held, tmp_path, capsys):
    first, second, scores = TextFile(held / "scored.tsv").scored_pairs()
    encoder = load_text_encoder(held / "bert", "mean")
    cosines = F.cosine_similarity(encoder.encode(first, CPU), encoder.encode(second, CPU)).numpy()
    expected = 100 * np.corrcoef(cosines.argsort().argsort(), np.argsort(scores).argsort())[0, 1]
    words = held / "bert", "--pooling", "mean", "--json", "--data"
    assert run_command(capsys, "eval", "sts", *words, held / "scored.tsv")["spearman"] == pytest.approx(
        expected, abs=0.2
    )
    assert run_command(capsys, "eval", "probe", *words, held / "labelled.csv")["top1"] > 65


def test_repeats_and_validation_sentences_are_not_trained_on(held, tmp_path, capsys):
    own, scored = TextFile(held / "sentences.txt").sentences(), TextFile(held / "scored.tsv").sentences()
    (tmp_path / "more.txt").write_text("\n".join(own * 2 + scored))
    run = train_held("simcse", held, tmp_path / "run", data=tmp_path / "more.txt", val=held / "scored.tsv", steps=2)
    record = json.loads((run / "run.json").read_text())
    assert record["data"]["samples"] == len(set(own) - set(scored)) and math.isfinite(record["scores"]["spearman"])
    probed = train_held("simcse", held, tmp_path / "probed", val=held / "labelled.csv", steps=2)
    assert "probe_top1" in json.loads((probed / "run.json").read_text())["scores"]
    with pytest.raises(api.UserError, match="matching pair"):
        train_held("simcse-supervised", held, tmp_path / "other", data=held / "scored.tsv")


@pytest.mark.parametrize(("part", "expected"), [("dev", 65.4), ("test", 56.5)])
def test_word_overlap_on_sts_b(real_files, part, expected):
    pairs = ScoredPairs.read([real_files / f"text/stsb/{part}.csv.gz"])
    assert pairs.word_overlap().value == pytest.approx(expected, abs=0.05)
