"""A run says whether it beat its start, and never hands over less."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from support import QUICK, assert_identical, interrupted_after, train, write_classes
from viewmill import api
from viewmill.engine.step import Stepper
from viewmill.evaluation.features import Labelled
from viewmill.evaluation.hits import knn_hits
from viewmill.evaluation.knn import suitable_k
from viewmill.evaluation.verdict import compare

SCORED = {"steps": 2, "monitor.evaluations": 1}


def record(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture(scope="module")
def start(folder, tmp_path_factory):
    return train("simclr", folder, tmp_path_factory.mktemp("start"), steps=8)


@pytest.mark.parametrize("samples", [15, 400])
@pytest.mark.parametrize(("gain", "loss"), [(0.1, 0.1), (0.2, 0.05), (0.02, 0)])
def test_the_paired_interval_covers_the_true_difference(samples, gain, loss):
    draws = torch.from_numpy(np.random.default_rng(0).random((400, samples)))
    found = [
        compare("", (row < gain) | (row > 0.5), (row >= gain) & (row < gain + loss) | (row > 0.5)) for row in draws
    ]
    assert np.mean([each.low <= 100 * (gain - loss) <= each.high for each in found]) > 0.92
    assert np.mean([each.difference for each in found]) == pytest.approx(100 * (gain - loss), abs=2)


def test_pairing_finds_a_small_steady_gain():
    reference = torch.arange(500) < 250
    hits = torch.arange(500) < 262
    outcomes = [
        compare("", *pair).outcome for pair in [(hits, reference), (reference, hits), (hits, reference.flip(0))]
    ]
    assert outcomes == ["better", "worse", "level"]


@pytest.mark.parametrize(("held_out", "reported"), [(60, 60), (6, 46)])
def test_choice_and_report_use_different_images(held_out, reported):
    labels = torch.arange(80 + held_out) % 4
    data = Labelled(torch.randn(len(labels), 4) + torch.eye(4)[labels], labels)
    bank = data.rows(torch.arange(80))
    hits = knn_hits(bank, data.rows(torch.arange(80, len(labels))), 0.1)
    assert (len(hits.for_report), len(hits.for_choice)) == (reported, len(labels) - reported)
    voter = KNeighborsClassifier(suitable_k(bank.labels), metric="cosine", weights=lambda far: np.exp(-far / 0.1))
    expected = cross_val_predict(voter, bank.features, bank.labels, cv=LeaveOneOut()) == bank.labels.numpy()
    assert hits.for_choice.sum() + hits.for_report[held_out:].sum() == expected.sum()


@pytest.mark.parametrize("resumed", [False, True])
def test_worse_weights_give_way_to_the_start_with_five_labels_a_class(start, tmp_path, monkeypatch, resumed):
    take_step = Stepper.__call__

    def blinding(self, batch, step):
        output = take_step(self, batch, step)
        next(self.method.backbone.parameters()).data.zero_()
        return output

    def run():
        return train("simclr", data, tmp_path / "run", weights=str(start), **SCORED)

    data = write_classes(tmp_path / "data", 8, 5)
    monkeypatch.setattr(Stepper, "__call__", blinding)
    if resumed:
        interrupted_after(monkeypatch, 1, run)
    result = record(run())
    assert (result["verdict"]["start"]["outcome"], result["verdict"]["kept"]) == ("worse", "start")
    assert result["scores"] == result["starting_scores"]
    assert_identical(load_file(tmp_path / "run/backbone.safetensors"), load_file(start / "backbone.safetensors"))
    assert api.embed(tmp_path / "run/trained.safetensors", data).embeddings.std(0).max() < 1e-4


def test_unchanged_weights_are_level_with_their_start_and_their_teacher(folder, start, tmp_path):
    settings = (
        QUICK | SCORED | {"weights": str(start), "teacher": str(start), "lr": 0, "continuing.keep_statistics": True}
    )
    verdict = record(api.train("adapt-tiny", folder, tmp_path, **settings))["verdict"]
    assert verdict["kept"] == "trained"
    assert [(verdict[side]["outcome"], verdict[side]["difference"]) for side in ("start", "teacher")] == [
        ("level", 0)
    ] * 2


def test_without_labels_it_cannot_know(folder, start, tmp_path, capsys):
    verdict = record(train("simclr", folder / "class0", tmp_path, weights=str(start), **SCORED))["verdict"]
    assert verdict["start"] is None
    assert "cannot know" in verdict["summary"]
    assert verdict["summary"] in capsys.readouterr().err
