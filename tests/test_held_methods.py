"""What every method for text, graphs and interactions must do."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from held_support import HELD_METHODS, held_settings, open_run, train_held
from support import (
    CPU,
    DEVICE,
    ROOT,
    assert_identical,
    final_state,
    interrupted_after,
    metrics,
    refusal,
    run_command,
    step_without_waiting,
)
from viewmill.common.tensor_files import read_tensors
from viewmill.engine.step import Stepper
from viewmill.engine.tasks.interactions import InteractionTask
from viewmill.models.encoders.loading import load_encoder

every_method = pytest.mark.parametrize("method", HELD_METHODS)
PINNED_ON = {"simcse-supervised": "sentences.txt", "graphcl": "shapes", "gcc": "dyads.csv", "sgl": "pairs.csv"}


@every_method
def test_resume_is_exact_and_the_commands_take_the_run(held, tmp_path, monkeypatch, capsys, method):
    straight = train_held(method, held, tmp_path / "straight", steps=26)
    interrupted_after(monkeypatch, 7, lambda: train_held(method, held, tmp_path / "broken", steps=26))
    broken = train_held(method, held, tmp_path / "broken", steps=26)
    assert "Resuming from step 7." in capsys.readouterr().err
    assert_identical(final_state(straight), final_state(broken))
    assert metrics(straight)[-1]["skipped"] == 0

    run_command(capsys, "embed", broken, "--data", held_settings(method, held)[1], "--out", tmp_path / "features.npz")
    features = np.load(tmp_path / "features.npz")
    assert len(features["names"]) == len(features["embeddings"]) > 60 and features["embeddings"].std(0).max() > 0
    assert "torchvision" in refusal("export", broken, "--to", "torchvision", "--out", tmp_path / "export")
    assert "Its protocols are" in refusal("eval", "knn", broken, "--data", held)


@pytest.mark.kernels
@every_method
def test_the_loss_falls(held, tmp_path, method):
    rate = 0.003 if "backbone" in held_settings(method, held)[2] else 0.01
    losses = [row["loss"] for row in metrics(train_held(method, held, tmp_path, steps=80, **{"optimiser.lr": rate}))]
    assert np.mean(losses[-20:]) < np.mean(losses[2:12])


@pytest.mark.cuda
@every_method
def test_a_step_on_the_gpu_never_waits_for_it(held, tmp_path, method):
    run = open_run(method, held, tmp_path)
    stepper, (first, second) = Stepper(run.method, run.config, DEVICE), run.task.batches(run.order, [0, 1])
    assert step_without_waiting(stepper, first, second).loss.isfinite()


@pytest.mark.parametrize("method", ["simcse", "simcse-supervised", "clear"])
def test_gradient_caching_equals_the_whole_batch(held, tmp_path, method):
    settings = {"steps": 3, "precision": "fp64", "optimiser.name": "sgd", "optimiser.lr": 0.1, "dropout": False}
    runs = [train_held(method, held, tmp_path / str(chunks), chunks=chunks, **settings) for chunks in (1, 4)]
    assert_close(*map(final_state, runs), atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("interrupt", [False, True])
def test_the_best_weights_are_kept_and_a_stalled_run_stops(held, tmp_path, monkeypatch, capsys, interrupt):
    recalls, tables = iter([0.1, 0.5, 0.4, 0.5, 0.3, 0.9]), []

    def evaluate(task, *_):
        tables.append(task.backbone.table.detach().cpu().clone())
        return {"recall": next(recalls)}

    def train():
        return train_held(
            "sgl",
            held,
            tmp_path,
            val=held / "held-out.csv",
            steps=50,
            best={"every": 2, "patience": 2, "earliest": 0.2},
        )

    with mock.patch.object(InteractionTask, "evaluate", evaluate):
        if interrupt:
            interrupted_after(monkeypatch, 7, train)
        train()
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["best_step"], record["scores"], metrics(tmp_path)[-1]["step"]) == (4, {"recall": 0.5}, 10)
    assert torch.equal(read_tensors(tmp_path / "backbone.safetensors")[0]["table"], tables[1])
    run_command(capsys, "report", tmp_path)
    assert "recall" in (tmp_path / "report.html").read_text()


def test_images_import_nothing_of_the_other_kinds(folder, tmp_path):
    script = f"""
import sys
from viewmill import api
run = api.train("simclr-tiny", {str(folder)!r}, {str(tmp_path)!r}, steps=1, batch_size=8, compile=False)
api.embed(run, {str(folder)!r})
others = {{"transformers", "tokenizers", "torch_geometric", "pyarrow", "viewmill.common.ragged"}}
print(sorted(others & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("method", ["simcse-supervised", "graphcl", "gcc", "sgl"])
def test_weights_of_format_1_give_the_features_that_they_gave(held, method):
    stored = ROOT / "tests/formats/v1" / method
    features, names = load_encoder(stored.with_suffix(".safetensors")).embed(held / PINNED_ON[method], CPU)
    expected = json.loads(stored.with_suffix(".json").read_text())
    assert names[:2] == expected["names"]
    assert_close(features[:2], torch.tensor(expected["features"]), atol=1e-3, rtol=1e-3)
