"""A time limit, training further, and trackers."""

import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file

from support import QUICK, assert_identical, final_state, interrupted_after, metrics, picture, refusal, train
from viewmill import api
from viewmill.engine.step import Stepper
from viewmill.engine.tasks.images import ImageTask


def record(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture
def clock(monkeypatch):
    """On it, step n takes `clock.step(n)` seconds and a scoring takes ten, whatever the machine's load."""

    class Clock:
        now = 0.0
        step = staticmethod(lambda number: 1.0)

    def spending(seconds, work):
        def slow(*arguments):
            Clock.now += seconds(arguments[-1])
            return work(*arguments)

        return slow

    class Time:
        monotonic = perf_counter = staticmethod(lambda: Clock.now + time.process_time() * 1e-9)

    for module in ("configure", "hooks.deadline", "throughput"):
        monkeypatch.setattr(f"viewmill.engine.{module}.time", Time)
    monkeypatch.setattr(Stepper, "__call__", spending(lambda number: Clock.step(number), Stepper.__call__))
    monkeypatch.setattr(ImageTask, "evaluate", spending(lambda _: 10, ImageTask.evaluate))
    return Clock


@pytest.mark.parametrize(("early", "late"), [(2, 2), (1, 4), (5, 1)], ids=["steady", "slowing", "quickening"])
def test_a_timed_run_ends_on_time_with_a_whole_schedule(folder, tmp_path, clock, early, late):
    settings = {"monitor.evaluations": 2, "optimiser.schedule": "cosine"}
    clock.step = lambda number: early if clock.now < 50 else late
    rows = metrics(train("simclr", folder, tmp_path, minutes=2, batch_size=4, **settings))
    assert 100 < clock.now <= 120
    assert rows[-1]["step"] == record(tmp_path)["steps"]
    assert "knn_top1" in rows[-1]
    assert rows[-1]["lr"] < 0.02 * max(row["lr"] for row in rows)


def test_steps_bound_a_timed_run(folder, tmp_path, clock):
    assert metrics(train("simclr", folder, tmp_path, minutes=60, steps=5))[-1]["step"] == 5


def test_a_timed_run_resumes_exactly_and_takes_more_minutes(folder, tmp_path, clock, monkeypatch):
    clock.step = lambda number: 3
    whole = final_state(train("byol", folder, tmp_path / "whole", minutes=1))
    run = tmp_path / "stopped"
    interrupted_after(monkeypatch, 8, lambda: train("byol", folder, run, minutes=1))
    clock.now += 10_000
    assert_identical(final_state(train("byol", folder, run, minutes=1)), whole)

    steps = record(run)["steps"]
    clock.now = 0
    train("byol", folder, run, minutes=1.5)
    assert 20 < clock.now <= 30
    assert (record(run)["first_step"], metrics(run)[-1]["step"]) == (steps, steps + round(clock.now / 3))


def test_more_epochs_continue_at_full_strength_and_keep_the_result(folder, tmp_path, monkeypatch):
    run = train("simclr", folder, tmp_path / "run", epochs=2)
    first_result = (run / "backbone.safetensors").read_bytes()
    first_rows = metrics(run)
    stopped = shutil.copytree(run, tmp_path / "stopped")
    with pytest.raises(api.UserError, match="seed was 0"):
        train("simclr", folder, run, epochs=4, seed=1)

    rows = metrics(train("simclr", folder, run, epochs=4))
    assert rows[:8] == first_rows
    assert [(row["step"] - 8, row["lr"]) for row in rows[8:]] == [(row["step"], row["lr"]) for row in first_rows]
    assert (run / "backbone-step-8.safetensors").read_bytes() == first_result
    assert next(value for name, value in final_state(run).items() if name.endswith("/step")) == 16

    interrupted_after(monkeypatch, 11, lambda: train("simclr", folder, stopped, epochs=4))
    assert_identical(final_state(train("simclr", folder, stopped, epochs=4)), final_state(run))
    assert metrics(train("simclr", folder, run, epochs=4)) == rows


@pytest.mark.parametrize("method", ["simclr", "moco-v2", "memory-bank", "deepcluster", "deepcluster-v2", "sela"])
def test_images_added_since_are_taken_up(folder, tmp_path, monkeypatch, method):
    data = shutil.copytree(folder, tmp_path / "data")
    run = train(method, data, tmp_path / "run", epochs=1)
    (data / "class4").mkdir()
    for number in range(16):
        picture(number).save(data / f"class4/{number}.jpg")
    seen = []
    take_step = Stepper.__call__
    monkeypatch.setattr(
        Stepper, "__call__", lambda self, batch, step: seen.append(batch.ids) or take_step(self, batch, step)
    )
    rows = metrics(train(method, data, run, epochs=3))
    assert (rows[-1]["step"], rows[-1]["skipped"]) == (4 + 2 * 5, 0)
    assert len(torch.cat(seen).unique()) == 80
    earlier, now = (load_file(run / name) for name in ("backbone-step-4.safetensors", "backbone.safetensors"))
    assert not torch.equal(earlier[min(earlier)], now[min(now)])


def test_metrics_and_settings_reach_mlflow(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    settings = QUICK | {"steps": 3, "monitor.evaluations": 1, "log_with": "mlflow"}
    rows = metrics(api.train("simclr-tiny", folder, tmp_path / "first", **settings))
    client = mlflow.MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("viewmill").experiment_id])
    assert (logged.info.run_name, logged.info.status, logged.data.params["batch_size"]) == ("first", "FINISHED", "16")
    history = client.get_metric_history(logged.info.run_id, "loss")
    assert [(each.step, each.value) for each in history] == [(row["step"], row["loss"]) for row in rows]
    assert logged.data.metrics["knn_top1"] == rows[-1]["knn_top1"]

    monkeypatch.setattr(mlflow, "log_metrics", lambda *_, **__: 1 / 0)
    assert record(api.train("simclr-tiny", folder, tmp_path / "second", **settings))["finished"]


def test_an_unknown_tracker_is_refused_first(folder, tmp_path):
    assert "mlflow" in refusal(
        "train", "--recipe", "simclr-tiny", "--data", folder, "--out", tmp_path / "run", "--log-with", "flow"
    )
    assert not (tmp_path / "run").exists()
