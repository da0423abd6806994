"""The command line and the loop, as a user meets them."""

import json
import shutil
import time
from collections import Counter

import numpy as np
import pytest
import tifffile
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from support import (
    LOADERS,
    METHODS,
    QUICK,
    ROOT,
    assert_identical,
    expecting_updates,
    final_state,
    loader_settings,
    metrics,
    picture,
    refusal,
    run_command,
    train,
)
from viewmill import api
from viewmill.common import tensor_files
from viewmill.engine.configure import load_config
from viewmill.engine.optimisers import learning_rate
from viewmill.engine.step import Stepper
from viewmill.methods import Setup
from viewmill.models.encoders.base import saved_steps
from viewmill.pipelines.images.augment import Augment
from viewmill.pipelines.images.loaders import native
from viewmill.pipelines.images.picture import Picture
from viewmill.pipelines.images.sources import open_source
from viewmill.pipelines.images.sources.folder import Files


def train_words(data, out, *more):
    data = () if "--data" in more else ("--data", data)
    return "train", "--recipe", "simclr-tiny", *data, "--out", out, "--batch-size", 16, *more


@pytest.fixture
def unfinished(folder, tmp_path):
    """Stopped after step 4 of 6, with its checkpoints of steps 2 and 4."""
    run = train("simclr", folder, tmp_path / "run", steps=6, checkpoint={"steps": 2, "keep": 3})
    shutil.copytree(run, tmp_path / "whole")
    saved_steps(run)[-1].unlink()
    (run / "backbone.safetensors").unlink()
    return run


@pytest.mark.kernels
def test_a_run_learns_and_fills_its_folder(folder, tmp_path, capsys):
    run_command(
        capsys,
        *train_words(folder, tmp_path, "--epochs", 10, "--val", folder, "--checkpoint.steps=5", "--compile", "false"),
    )
    rows, record = metrics(tmp_path), json.loads((tmp_path / "run.json").read_text())
    assert np.mean([row["loss"] for row in rows[-5:]]) < np.mean([row["loss"] for row in rows[:5]]) - 0.3
    assert (
        rows[-1]["online_probe"] > 40
        and record["scores"]["knn_top1"] > 90
        and record["loader"].startswith("native, resident")
    )
    assert [row["step"] for row in rows if "knn_top1" in row] == [10, 20, 30, 40] and not [
        row for row in rows if "alarm" in row
    ]
    assert [path.name for path in saved_steps(tmp_path)] == ["step-000000035.safetensors", "step-000000040.safetensors"]
    assert load_config(tmp_path / "config.yaml")[0].model_dump(mode="json") == yaml.safe_load(
        (tmp_path / "config.yaml").read_text()
    )
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert {"loss", "spread", "effective_rank", "knn_top1", "online_probe"} <= set(tags["scalars"]) and tags[
        "images"
    ] == ["views"]
    assert (tmp_path / "projector_config.pbtxt").exists()
    assert (tmp_path / "backbone.safetensors").stat().st_mode == (tmp_path / ".lock").stat().st_mode


def test_the_progress_line_and_a_flat_folder(folder, tmp_path, capsys):
    run = api.train("simclr-tiny", folder / "class0", tmp_path, steps=2, batch_size=8, compile=False)
    said = capsys.readouterr().err
    assert (
        all(words in said for words in ("images/s", "waiting for data", " left"))
        and "online_probe" not in metrics(run)[-1]
    )


def test_unlabelled_data_is_scored_within_a_labelled_validation_set(folder, tmp_path):
    run = train("simclr", folder / "class0", tmp_path, steps=1, val=folder, **{"monitor.evaluations": 1})
    assert metrics(run)[-1]["knn_top1"] > 50


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--val", "nowhere"], "nowhere does not exist"),
        (["--data", ROOT / "recipes"], "holds no images"),
        (["--recipe", "simclr-tinny"], "Did you mean simclr-tiny?"),
        (["--recipe", "mine.yaml"], "mine.yaml does not exist"),
        (["--optimiser.rate", 1], "Unknown key 'optimiser.rate'"),
        (["--method.queue", 1], "Unknown key 'method.queue'"),
        (["--method.name", "ops"], "Unknown method"),
        (["--epochs", "many"], "epochs cannot be 'many'"),
        (["--epochs", 1, "--steps", 1], "not both"),
        (["--views.both.count", 3], "takes 2 view"),
        (["--views.both.area", "[0.9, 0.1]"], "lower bound comes first"),
        (["--batch-size", 65], "the data has only 64"),
        (["--backbone", "resnet19"], "Unknown backbone"),
        (["--loader", "fast"], "'auto', 'native', 'dali' or 'ffcv'"),
        (["--chunks"], "needs a value"),
        (["--val", "a", "--val=b"], "takes --val once"),
        (["--out", "caf\udce9"], "need a path in UTF-8"),
        (["--out", "~nobody-at-all/run"], "no such home folder"),
    ],
)
def test_mistakes_get_a_short_message_and_leave_no_run(folder, tmp_path, words, cause):
    message = refusal(*train_words(folder, tmp_path / "run", *words))
    assert cause in message and len(message) < 300 and not (tmp_path / "run").exists()


def test_a_recipe_file_builds_on_another(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("base: swav-tiny\noptimiser.lr: 1e-2\nviews: {local: null, both: {size: 48}}\n")
    shown = yaml.safe_load(run_command(capsys, "recipes", tmp_path / "mine.yaml"))
    assert (
        shown["optimiser"]["lr"] == 0.01 and list(shown["views"]) == ["both"] and shown["views"]["both"]["count"] == 2
    )
    assert "simclr-imagenet" in run_command(capsys, "recipes").split()


def test_rates_follow_the_batch_size_and_the_papers_schedules():
    def rates(recipe, batch_size, *epochs):
        config = load_config(recipe)[0]
        setup = Setup(100 * batch_size, batch_size, 100 * config.epochs)
        return [learning_rate(config.optimiser, setup, round(100 * epoch)) for epoch in epochs]

    assert rates("simclr-imagenet", 4096, 4.99, 10, 55) == pytest.approx([2.4, 4.8, 2.4])
    assert rates("moco-v1-imagenet", 512, 0, 119.99, 120, 160) == pytest.approx([0.06, 0.06, 0.006, 0.0006])
    assert rates("moco-v2-imagenet", 256, 0.5, 100, 100.5) == pytest.approx([0.03, 0.015, 0.015])
    assert rates("swav-imagenet-4096", 4096, 0, 10, 200) == pytest.approx([0.3, 4.8, 0.0048], rel=0.02)


@pytest.mark.kernels
@pytest.mark.parametrize("backbone", ["resnet18-cifar", "timm:resnet18", "test_vit", "test_convnext"])
def test_backbones_take_two_resolutions(folder, tmp_path, backbone):
    sizes = {"views.local.size": 32, "views.both.size": 40}
    precision = "auto" if backbone == "resnet18-cifar" else "bf16"  # emulating it on large maps takes a minute
    with expecting_updates():
        run = train("swav", folder, tmp_path, steps=2, backbone=backbone, batch_size=4, precision=precision, **sizes)
    assert api.embed(run, folder / "class0").embeddings.shape == (16, api.load_backbone(run).width)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.cuda
def test_the_compiled_mixed_precision_path(folder, tmp_path, precision):
    rows = metrics(train("swav", folder, tmp_path, steps=40, compile=True, precision=precision))
    assert rows[-1]["loss"] < rows[0]["loss"] and rows[-1]["skipped"] < 15


def test_backbones_compile_to_one_graph_for_each_resolution(folder, tmp_path, monkeypatch):
    graphs, compile_for_real = [], torch.compile
    backend = lambda graph, _: (graphs.append(graph), graph.forward)[1]  # noqa: E731
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: compile_for_real(function, backend=backend, fullgraph=True, **options),
    )
    train("swav", folder, tmp_path, steps=8, compile=True, **{"monitor.evaluations": 2})
    assert len(graphs) == 2


def test_a_finished_run_is_never_overwritten(folder, tmp_path, capsys):
    train("simclr", folder, tmp_path, steps=2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    train("simclr", folder, tmp_path, steps=2)
    assert "finished run" in capsys.readouterr().err
    with pytest.raises(api.UserError, match=r"finished run.*steps was 2, now 1"):
        train("simclr", folder, tmp_path, steps=1)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_someone_elses_files_are_not_overwritten(folder, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert (
        "is not a run" in refusal(*train_words(folder, tmp_path)) and (tmp_path / "config.yaml").read_text() == "mine"
    )


def test_resuming_names_what_changed_and_allows_data_to_move(folder, unfinished, tmp_path):
    with pytest.raises(api.UserError, match=r"optimiser\.lr was .*, now 0\.5"):
        train("simclr", folder, unfinished, steps=6, **{"optimiser.lr": 0.5})
    moved = shutil.copytree(folder, tmp_path / "moved")
    picture(0).save(moved / "new.jpg")
    with pytest.raises(api.UserError, match="had 64 samples, now 65"):
        train("simclr", moved, unfinished, steps=6)
    (moved / "new.jpg").replace(moved / "class1/3.jpg")
    with pytest.raises(api.UserError, match="other names, labels or contents"):
        train("simclr", moved, unfinished, steps=6)
    shutil.copy(folder / "class1/3.jpg", moved / "class1/3.jpg")
    assert_identical(final_state(train("simclr", moved, unfinished, steps=6)), final_state(tmp_path / "whole"))


def test_a_damaged_checkpoint_falls_back_and_a_newer_one_is_refused(folder, unfinished, tmp_path, capsys):
    latest = saved_steps(unfinished)[-1]
    save_file({"x": torch.zeros(1)}, latest, {"viewmill": json.dumps({"version": 2})})
    with pytest.raises(api.UserError, match="format version 2"):
        train("simclr", folder, unfinished, steps=6)
    latest.write_bytes(latest.read_bytes()[:-2])
    assert_identical(final_state(train("simclr", folder, unfinished, steps=6)), final_state(tmp_path / "whole"))
    assert "Resuming from step 2." in capsys.readouterr().err


def test_a_full_disk_leaves_the_last_checkpoint_good(folder, unfinished, tmp_path, monkeypatch):
    def fill_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in (unfinished / "checkpoints").iterdir()}
    with monkeypatch.context() as patched, pytest.raises(api.UserError, match="No space left"):
        patched.setattr(tensor_files, "save_file", fill_disk)
        train("simclr", folder, unfinished, steps=6, checkpoint={"steps": 1, "keep": 1})
    assert before == {path: path.read_bytes() for path in (unfinished / "checkpoints").iterdir()}
    assert_identical(final_state(train("simclr", folder, unfinished, steps=6)), final_state(tmp_path / "whole"))


class Constant(nn.Module):
    def __init__(self, value=0.0):
        super().__init__()
        self.value, self.weight = value, nn.Parameter(torch.ones(8))

    def forward(self, images):
        return (self.value * self.weight + 1).expand(len(images), 8)


def alarms(run):
    return [row["alarm"] for row in metrics(run) if "alarm" in row]


def test_a_constant_encoder_raises_an_alarm_with_a_remedy(folder, tmp_path, capsys):
    (alarm,) = alarms(train("simclr", folder, tmp_path, steps=30, backbone=Constant()))
    assert (
        "nearly all the same" in alarm
        and "guessing" in alarm
        and "Remedy" in alarm
        and alarm in capsys.readouterr().err
    )


def test_byol_without_its_predictor_raises_an_alarm_and_with_it_none(folder, tmp_path):
    runs = [
        train("byol", folder, tmp_path / str(predictor), steps=100, batch_size=32, **{"method.predictor": predictor})
        for predictor in (False, True)
    ]
    assert "method.predictor" in alarms(runs[0])[0] and alarms(runs[1]) == []


def test_a_filling_queue_raises_no_alarm(tmp_path, monkeypatch):
    for number in range(64):
        picture(number).save(tmp_path / f"{number}.jpg")
    monkeypatch.setattr("viewmill.methods.base.LONGEST_QUEUE_SHARE", 100)
    run = train("moco-v2", tmp_path, tmp_path / "run", steps=40, batch_size=32)
    assert metrics(run)[-1]["loss"] > metrics(run)[1]["loss"] and alarms(run) == []


def test_a_run_of_nothing_but_non_finite_steps_stops(folder, tmp_path):
    with pytest.raises(api.UserError, match="non-finite gradient"):
        train("simclr", folder, tmp_path, steps=5, backbone=Constant(torch.nan))
    assert not (tmp_path / "backbone.safetensors").exists()


@pytest.mark.parametrize(
    ("stage", "owner", "name", "delay"),
    [
        ("read", Files, "read", 0.02),
        ("decode", Picture, "decode", 0.02),
        ("crop", native, "resize_views", 0.02),
        ("augment", Augment, "__call__", 0.1),
        ("model", Stepper, "__call__", 0.1),
    ],
)
def test_a_delay_in_a_stage_is_named_as_the_limit(folder, tmp_path, monkeypatch, stage, owner, name, delay):
    # Its steps take next to no time, on any machine.
    settings = {"backbone": nn.Conv2d(3, 4, 8, 8), "optimiser.name": "sgd", "ramp.first": 1, "loading.resident": False}
    train("simclr", folder, tmp_path / "warm", steps=1, **settings)
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (time.sleep(delay), real(*given))[1])
    run = train("simclr", folder / "class0", tmp_path / "run", steps=16, batch_size=4, **settings)
    assert json.loads((run / "run.json").read_text())["limit"] == stage
    assert Counter(row["limit"] for row in metrics(run)).most_common(1)[0][0] == stage


@pytest.mark.parametrize("channels", [1, 13])
def test_deep_images_train_and_export_with_their_own_statistics(tmp_path, capsys, channels):
    (data := tmp_path / "data").mkdir()
    for number in range(16):
        tifffile.imwrite(data / f"{number:02}.tif", np.full((channels, 32, 32), 1000 + number, np.uint16).squeeze())
    run = train("byol", data, tmp_path / "run", steps=2, backbone="resnet18", batch_size=4)
    assert len(np.unique(api.embed(run, data).embeddings.round(3), axis=0)) == 16  # 1000 and 1001 stay distinct
    run_command(capsys, "export", run, "--to", "torchvision", "--out", tmp_path / "export")
    card = json.loads((tmp_path / "export/model.preprocessing.json").read_text())
    assert np.array(card["mean"]) * card["white"] == pytest.approx([1007.5] * channels)
    assert load_file(tmp_path / "export/model.safetensors")["conv1.weight"].shape[1] == channels
    run_command(capsys, "views", "--recipe", "byol-tiny", "--data", data, "--out", tmp_path / "views.png")
    assert 60 < np.median(Image.open(tmp_path / "views.png").crop((4, 4, 100, 800))) < 200


def test_your_own_backbone_and_method(folder, tmp_path):
    class Agree(api.Method):
        class Config(api.MethodConfig):
            temperature: float = 0.1

        def forward(self, batch):
            first, second = self.backbone(batch.stacks[0]).chunk(2)
            return api.Output(api.ops.nt_xent(first, second, self.config.temperature), first)

    def network():
        return nn.Sequential(nn.Conv2d(3, 12, 5, 4), nn.Tanh())

    trained = network()
    run = api.train(
        "simclr-tiny",
        folder,
        tmp_path,
        backbone=trained,
        method=Agree,
        method_settings={"temperature": 0.3},
        steps=3,
        **QUICK,
    )
    assert_identical(api.load_backbone(run, network()).net.state_dict(), trained.cpu().state_dict())
    assert api.embed(run, folder, network()).embeddings.shape == (64, 12)
    with pytest.raises(api.UserError, match="your own network"):
        api.load_backbone(run)


def test_released_formats_still_open(tmp_path, capsys):
    """Written once by version 1 of each format. They are never made again; a new version adds files beside them."""
    stored = shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "v1")
    for name in ("data.pack", "data.beton"):
        source = open_source(stored / name)
        assert (len(source), source.name(7), source.classes, source.labels.tolist()) == (
            8,
            "class1/3.jpg",
            ["class0", "class1"],
            [0] * 4 + [1] * 4,
        )
        assert run_command(capsys, "scan", stored / name, "--json")["images"] == 8
    networks = [nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Tanh()) for _ in range(2)]
    run = api.train(stored / "run/config.yaml", stored / "data.pack", stored / "run", backbone=networks[0])
    assert "Resuming from step 2." in capsys.readouterr().err
    expected = api.load_backbone(stored / "finished.safetensors", networks[1]).state_dict()
    torch.testing.assert_close(api.load_backbone(run, networks[0]).cpu().state_dict(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.kernels
def test_doctor(capsys):
    report = run_command(capsys, "doctor", "--json")
    assert report["kernels"]["agree"] and report["loaders"]["resident"] == "usable"


@pytest.mark.parametrize("loader", LOADERS)
def test_a_ramp_starts_small_and_resumes_exactly(folder, tmp_path, monkeypatch, loader):
    sizes, take_step = [], Stepper.__call__

    def recorded(self, batch, step):
        sizes.append([stack.shape[-1] for stack in batch.stacks])
        return take_step(self, batch, step)

    monkeypatch.setattr(Stepper, "__call__", recorded)
    settings = {"steps": 8, "ramp.first": 0.5, "checkpoint.steps": 4} | loader_settings(loader)
    whole = final_state(train("swav", folder, tmp_path, **settings))
    assert sizes == [[16, 8]] * 3 + [[24, 12]] * 3 + [[32, 16]] * 2
    saved_steps(tmp_path)[-1].unlink()
    (tmp_path / "backbone.safetensors").unlink()
    assert_identical(whole, final_state(train("swav", folder, tmp_path, **settings)))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_a_ramp(folder, tmp_path, method):
    with expecting_updates():
        train(method, folder, tmp_path, steps=6, **{"ramp.first": 0.5})
