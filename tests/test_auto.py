"""`auto` suits its choices to the data, the hardware and the time, and keeps them."""

import json

from support import assert_identical, final_state, interrupted_after, refusal, train
from viewmill import api
from viewmill.engine import auto
from viewmill.engine.auto import DINOV2, RESNET, Machine, Network, Pictures, Wishes, choose

LAPTOP = Machine(False, 1, 240, "")
GPUS = Machine(True, 3, 60_000, "")
PHOTOS = Pictures(3000, 400, True)


def chosen(pictures=PHOTOS, machine=LAPTOP, **wishes):
    settings, _ = choose(Wishes(data="photos", **wishes), pictures, machine)
    (view,) = settings["views"].values()
    return settings | view | settings["method"]


def test_choices_follow_the_data_the_hardware_and_the_time(monkeypatch):
    monkeypatch.setattr(auto, "is_at_hand", lambda network: True)
    assert chosen().items() >= {"backbone": RESNET.name, "teacher": DINOV2.name, "flip": 0, "minutes": 20}.items()
    assert [chosen(minutes=minutes)["size"] for minutes in (2, 20, 600)] == [64, 160, 224]
    assert chosen(Pictures(3000, 100, True), minutes=600)["size"] == 96
    assert chosen(Pictures(10**6, 400, True))["teacher"] is None
    assert chosen(Pictures(3000, 400, False), GPUS).items() >= {"backbone": RESNET.name, "teacher": None}.items()
    assert chosen(machine=GPUS).items() >= {"backbone": DINOV2.name, "size": 224, "batch_size": 255}.items()
    assert chosen(Pictures(40, 400, True))["batch_size"] == 10
    assert chosen(backbone="resnet50")["name"] == "distil"
    assert chosen(epochs=5)["minutes"] is None


def test_offline_it_does_without_the_teacher_or_names_a_recipe(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "is_at_hand", lambda network: network == RESNET)
    assert chosen().items() >= {"backbone": RESNET.name, "teacher": None}.items()
    monkeypatch.setattr(auto, "is_at_hand", lambda network: False)
    assert "--recipe simclr-" in refusal("train", "--data", folder, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_says_its_choices_and_resumes_with_them_on_another_machine(folder, tmp_path, monkeypatch, capsys):
    start = str(train("simclr", folder, tmp_path / "start", steps=2))
    monkeypatch.setattr(auto, "DINOV2", Network(start, 0.1, (32,)))
    monkeypatch.setattr(auto, "is_at_hand", lambda network: True)

    def command(out):
        return api.train(data=folder, out=tmp_path / out, weights=start, steps=4, precision="fp32", compile=False)

    interrupted_after(monkeypatch, 2, lambda: command("stopped"))
    said = capsys.readouterr().err
    assert all(words in said for words in ("auto: 64 images", "Start:", "Objective:", "Views: 32 px", "Batch: 16"))
    whole = command("whole")
    monkeypatch.setattr(auto, "choose", None)
    assert_identical(final_state(command("stopped")), final_state(whole))
    verdict = json.loads((whole / "run.json").read_text())["verdict"]
    assert verdict["start"]["name"] == verdict["teacher"]["name"] == start
