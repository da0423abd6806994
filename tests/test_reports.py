"""`compare`, the verdict of a run's report, and curves that can be read."""

import json
import math
import re

import numpy as np
import pytest
import torch

from support import refusal, run_command, train, unscaled, write_classes
from viewmill.engine.monitors import OnlineProbe
from viewmill.engine.reporting import report_page, run_series
from viewmill.models.encoders.images import ImageEncoder


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("compared")
    blind = ImageEncoder.untrained("small", unscaled(size=16))
    torch.nn.init.zeros_(next(blind.backbone.parameters()))
    blind.save(root / "<b>blind.safetensors")
    test = write_classes(root / "test", 4, 15, seed=1)
    train("simclr", folder, root / "run", steps=8, val=test, **{"monitor.evaluations": 2})
    return root


def text_of(page):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL).split())


def test_compare_scores_as_eval_does_and_leads_with_the_verdict(trained, folder, tmp_path, capsys):
    run = trained / "run"
    blind = trained / "<b>blind.safetensors"
    out = tmp_path / "compare.html"
    result = run_command(capsys, "compare", blind, run, run / "backbone.safetensors", "--out", out, "--json")
    alone = run_command(capsys, "eval", "knn", run, "--data", folder, "--val", trained / "test", "--json")
    best, same, worst = result["models"]
    assert (best["name"], best["top1"], best["top1_low"]) == (str(run), alone["top1"], alone["top1_low"])
    assert same["lead_of_best"]["outcome"] == "level" and same["lead_of_best"]["difference"] == 0
    assert worst["top1"] == 25 and worst["lead_of_best"]["outcome"] == "better"
    assert worst["lead_of_best"]["difference"] == pytest.approx(best["top1"] - 25)

    page = out.read_text()
    assert "<b>blind" not in page and "&lt;b&gt;blind" in page
    assert f"Comparison Verdict: {run} scores highest. It is better than" in text_of(page)
    names = re.findall(r'alt=""><figcaption>(.*?)<', page)
    assert len(names) == 3 * 3 * 7 and all((folder / name).exists() for name in names)
    assert "--data" in refusal("compare", blind, "--out", out)


def test_a_report_shows_the_recorded_verdict_and_each_score_once(trained):
    path = trained / "run/run.json"
    record = json.loads(path.read_text())
    lead = {"name": "first", "outcome": "better", "difference": 40.0, "low": 21.5, "high": 53.5, "samples": 60}
    scores = record["scores"]
    record["verdict"] = {"summary": "", "start": {**lead, "score": scores["knn_top1"], "reference": 55.0}}
    path.write_text(json.dumps(record))
    text = text_of(report_page(trained / "run"))
    assert "run Verdict: The trained weights are better than the source weights (first)." in text
    assert "-40.0 -53.5 to -21.5 worse" in text and "knn top1" not in text


def test_the_curve_of_a_score_starts_before_training(trained):
    path = trained / "run/run.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"starting_scores": {"knn_top1": 30.0}}))
    curve = run_series(trained / "run")["knn_top1"]
    assert curve.steps.tolist() == [0, 4, 8]
    assert (curve.values[0], curve.lows[-1]) == (30, record["scores"]["knn_top1_low"])


def test_the_online_probe_is_steady_when_a_batch_has_one_label():
    labels = torch.full((4096,), -1)
    labels[::16] = torch.arange(256) % 2
    probe = OnlineProbe(labels, 4)
    readings = []
    for ids in torch.arange(4096).split(16):
        probe(ids, torch.randn(16, 4))
        readings.append(float(probe.accuracy()))
    assert math.isnan(readings[0]) and abs(readings[-1] - 50) < 10
    assert np.nanmax(np.abs(np.diff(readings))) < 7
