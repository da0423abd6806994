"""The stage that a run names as its limit, on a made-up clock."""

from types import SimpleNamespace

import pytest

from viewmill.common.timing import StageTimer
from viewmill.engine import throughput
from viewmill.engine.throughput import Throughput, limiting_stage


def limits(monkeypatch, extra, steps=40, every=10):
    """Each log line's limit and the run's. A step takes 0.1 s in the model, and `extra` adds to a stage by step."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(throughput, "time", clock)
    stages = StageTimer()
    run = Throughput(stages, batch_size=8)

    def batches():
        for step in range(1, steps + 1):
            for stage in ("read", "crop", "augment"):
                seconds = 0.001 + extra.get(stage, {}).get(step, 0)
                stages.add(stage, seconds)
                clock.now += seconds
            yield step

    lines = []
    for step in run.timed(batches()):
        clock.now += 0.1 + extra.get("model", {}).get(step, 0)
        if step == 1 or step % every == 0:
            lines.append(run.read()["limit"])
            run.restart()
    assert sum(run.totals().values()) == pytest.approx(clock.now)
    return lines, limiting_stage(run.totals())


def test_compilation_is_not_blamed_at_the_start_or_later(monkeypatch):
    lines, overall = limits(monkeypatch, {"crop": {1: 9, 25: 4}, "augment": {1: 6, 2: 1, 14: 5, 15: 5}})
    assert (lines, overall) == (["warm-up", "model", "model", "model", "model"], "model")
    assert limits(monkeypatch, {"crop": {1: 9}}, steps=1) == (["warm-up"], "warm-up")


def test_compiling_the_model_does_not_hide_slow_storage(monkeypatch):
    assert limits(monkeypatch, {"model": {1: 90, 20: 60}, "read": dict.fromkeys(range(41), 0.2)})[1] == "read"


def test_stalls_that_keep_coming_are_blamed(monkeypatch):
    assert limits(monkeypatch, {"read": dict.fromkeys(range(0, 401, 10), 2)}, steps=400)[1] == "read"
