"""No command costs the user a file, and no error costs a run its work."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from support import QUICK, ROOT, assert_identical, final_state, metrics, picture, refusal, run_command, train
from viewmill import api
from viewmill.common import files
from viewmill.common.ownership import RUN_FILES, is_own_picture, is_run_folder, save_picture
from viewmill.common.tensor_files import DamagedFile, read_tensors, write_tensors
from viewmill.engine.run_folder import RunFolder
from viewmill.engine.step import Stepper
from viewmill.engine.tasks.images import ImageTask
from viewmill.models.encoders.base import read_weights, saved_steps

SAVING = {"steps": 6, "checkpoint": {"steps": 2, "keep": 3}}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def whole(folder, tmp_path_factory):
    return train("simclr", folder, tmp_path_factory.mktemp("whole"), **SAVING)


@pytest.fixture
def finished(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.fixture
def stopped(finished):
    """After step 4 of 6."""
    saved_steps(finished)[-1].unlink()
    (finished / "backbone.safetensors").unlink()
    return finished


def fail(*_):
    raise RuntimeError("out of the blue")


@pytest.mark.parametrize("name", RUN_FILES)
@pytest.mark.parametrize("kind", ["file", "dangling link"])
def test_a_folder_with_any_name_that_a_run_writes_is_refused_untouched(folder, tmp_path, name, kind):
    if kind == "file":
        (tmp_path / name).write_text('{"settings": {}, "data": "of another tool"}')
    else:
        (tmp_path / name).symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path)
    with pytest.raises(api.UserError, match=f"holds {name}, which would be lost"):
        train("simclr", folder, tmp_path, steps=1)
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_run_writes_only_the_names_that_it_reserves_and_keeps_all_others(folder, tmp_path):
    (tmp_path / ".scratch").mkdir()
    for name in (".scratch/notes", "run.json.partial", "backbone.safetensors.partial", "notes.txt"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    train("deepcluster", folder, tmp_path, steps=2, **{"monitor.evaluations": 1})
    assert contents(tmp_path).items() >= before.items()
    new = {path.relative_to(tmp_path).parts[0] for path in contents(tmp_path).keys() - before.keys()}
    assert "clusters.csv" in new
    assert {name for name in new if not name.startswith("events.out")} <= {*RUN_FILES, ".lock"}


def test_what_the_user_adds_to_a_stopped_run_stays(folder, stopped):
    names = [
        "clusters.csv",
        "config.yaml",
        "checkpoints/step-best.safetensors",
        "checkpoints/.tmp",
        "checkpoints/a.partial",
    ]
    for name in names:
        (stopped / name).write_text("mine")
    train("simclr", folder, stopped, steps=6, checkpoint={"keep": 1})
    assert [(stopped / name).read_text() for name in names] == ["mine"] * len(names)
    assert len(saved_steps(stopped)) == 1


def test_a_run_replaces_its_own_outputs_but_not_edited_ones(folder, tmp_path):
    for _ in range(2):
        train("deepcluster", folder, tmp_path, steps=1)
        (tmp_path / "backbone.safetensors").unlink()
    (tmp_path / "clusters.csv").write_text("mine")
    with pytest.raises(api.UserError, match=r"clusters\.csv exists already"):
        train("deepcluster", folder, tmp_path, steps=1)
    assert (tmp_path / "clusters.csv").read_text() == "mine"
    assert (tmp_path / "backbone.safetensors").exists()


def test_a_report_replaces_only_an_unedited_report(finished, tmp_path, capsys, monkeypatch):
    pages = iter(f"<!doctype html>\n<p>{number}" for number in range(9))
    monkeypatch.setattr("viewmill.engine.reporting.report_page", lambda *_: next(pages))
    page = tmp_path / "page.html"
    for _ in range(2):
        run_command(capsys, "report", finished, "--out", page)
    assert page.read_text().endswith("<p>1")

    (tmp_path / "link.html").symlink_to(page)
    edited = tmp_path / "edited.html"
    edited.write_text(page.read_text() + "my notes")
    before = contents(tmp_path)
    for out in (finished / "backbone.safetensors", finished / "run.json", tmp_path / "link.html", edited, finished):
        assert "exists already" in refusal("report", finished, "--out", out)
    assert "is not a folder" in refusal("report", finished, "--out", page / "inside.html")
    assert contents(tmp_path) == before


def test_a_picture_replaces_only_an_unedited_picture(tmp_path):
    path = tmp_path / "views.png"
    save_picture(picture(0), path)
    save_picture(picture(1), path)
    assert np.array_equal(Image.open(path), picture(1))
    picture(1).save(tmp_path / "photo.png")
    assert not is_own_picture(tmp_path / "photo.png")
    # An editor that keeps the text chunks: the mark of one picture before the pixels of another.
    save_picture(picture(2), tmp_path / "other.png")
    mark_end = path.read_bytes().index(b"IDAT") - 4
    path.write_bytes(path.read_bytes()[:mark_end] + (tmp_path / "other.png").read_bytes()[mark_end:])
    assert np.array_equal(Image.open(path), picture(2))
    with pytest.raises(api.UserError, match="exists already"):
        save_picture(picture(3), path)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    path = tmp_path / "out.npz"
    with pytest.raises(api.UserError, match="exists already"), files.replacing(path) as partial:
        partial.write_text("ours")
        path.write_text("mine")
    assert contents(tmp_path) == {path: b"mine"}


def test_a_run_folder_of_the_first_release_is_recognised():
    assert is_run_folder(ROOT / "tests/formats/v1/run")


def test_any_changed_byte_of_a_tensor_file_is_found(tmp_path):
    tensors = {
        "a": torch.randn(3, 2).bfloat16(),
        "count": torch.tensor(7),
        "none": torch.empty(0, 2),
        "b": torch.ones(2) > 0,
    }
    write_tensors(tmp_path / "whole", tensors, {"step": 12})
    data = (tmp_path / "whole").read_bytes()
    expected = read_tensors(tmp_path / "whole")[1]
    for place in range(len(data)):
        (tmp_path / "changed").write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            found, description = read_tensors(tmp_path / "changed")
        except api.UserError:
            continue
        assert_identical(found, tensors)
        assert description == expected


def test_a_zeroed_checkpoint_gives_way_to_the_older_one_everywhere(folder, whole, stopped, capsys):
    older, newest = saved_steps(stopped)
    data = newest.read_bytes()
    newest.write_bytes(data[: len(data) // 8].ljust(len(data), b"\0"))
    with pytest.raises(DamagedFile, match="checksum"):
        read_tensors(newest)
    assert np.array_equal(api.embed(stopped, folder).embeddings, api.embed(older, folder).embeddings)
    assert "Going back" in capsys.readouterr().err
    from_run, from_older = (
        run_command(capsys, "eval", "knn", each, "--data", folder, "--json") for each in (stopped, older)
    )
    assert from_run == from_older
    assert_identical(final_state(train("simclr", folder, stopped, **SAVING)), final_state(whole))


def test_an_error_between_steps_saves_a_checkpoint_that_resumes_exactly(folder, whole, tmp_path, monkeypatch):
    batches = ImageTask.batches

    def three_batches(self, order, steps):
        yield from batches(self, order, steps[:3])
        fail()

    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match="out of the blue"):
        patched.setattr(ImageTask, "batches", three_batches)
        train("simclr", folder, tmp_path, steps=6)
    assert [path.name for path in saved_steps(tmp_path)] == ["step-000000003.safetensors"]
    assert_identical(final_state(train("simclr", folder, tmp_path, steps=6)), final_state(whole))


def test_an_error_within_a_step_saves_the_steps_before_it(folder, whole, tmp_path, monkeypatch):
    take_step = Stepper.__call__
    monkeypatch.setattr(
        Stepper, "__call__", lambda self, batch, step: take_step(self, batch, step) if step < 4 else fail()
    )
    with pytest.raises(RuntimeError, match="out of the blue"):
        train("simclr", folder, tmp_path, steps=6)
    assert_identical(final_state(tmp_path), read_tensors(saved_steps(whole)[1])[0])


@pytest.mark.parametrize("optional", ["evaluate", "write_outputs"])
def test_the_weights_are_saved_before_anything_optional(folder, whole, tmp_path, monkeypatch, optional):
    settings = {"steps": 6, "monitor.evaluations": 1}
    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match="out of the blue"):
        patched.setattr(ImageTask, optional, fail)
        train("simclr", folder, tmp_path, **settings)
    assert_identical(load_file(tmp_path / "backbone.safetensors"), load_file(whole / "backbone.safetensors"))
    monkeypatch.setattr(Stepper, "__call__", fail)
    train("simclr", folder, tmp_path, **settings)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["finished"]
    assert record["scores"]["knn_top1"] > 50


@pytest.mark.parametrize(("rate", "steps"), [(1e4, 40), (1e30, 1)])
def test_a_diverged_run_fails_and_leaves_no_backbone(folder, tmp_path, rate, steps):
    with pytest.raises(api.UserError, match="diverged"):
        train("simclr", folder, tmp_path, steps=steps, lr=rate)
    assert not (tmp_path / "backbone.safetensors").exists()
    train("simclr", folder, tmp_path, steps=1)


def test_embed_never_writes_non_finite_features(folder, whole, tmp_path):
    tensors, description = read_tensors(whole / "backbone.safetensors")
    huge = {name: value * 1e30 if value.ndim == 4 else value for name, value in tensors.items()}
    write_tensors(tmp_path / "huge.safetensors", huge, description)
    assert "diverged" in refusal("embed", tmp_path / "huge.safetensors", "--data", folder, "--out", tmp_path / "x.npz")
    assert not (tmp_path / "x.npz").exists()


def test_embed_takes_several_paths_in_their_order(folder, whole, tmp_path, capsys):
    everything = api.embed(whole, folder)
    names = ["class2/3.jpg", "class0/1.jpg"]
    expected = everything.embeddings[[everything.names.index(name) for name in names]]
    np.testing.assert_allclose(api.embed(whole, (folder / name for name in names)).embeddings, expected, atol=1e-4)
    run_command(
        capsys, "embed", whole, "--data", folder / "class0", "--data", folder / "class1", "--out", tmp_path / "x.npz"
    )
    np.testing.assert_allclose(np.load(tmp_path / "x.npz")["embeddings"], everything.embeddings[:32], atol=1e-4)


def test_another_module_is_refused_and_the_same_one_gets_the_finished_weights(folder, tmp_path):
    def network(stride=4):
        return nn.Sequential(nn.Conv2d(3, 8, 5, stride), nn.Tanh())

    trained = network()
    fresh = network()
    for module in (trained, fresh):
        api.train("simclr-tiny", folder, tmp_path, backbone=module, steps=1, **QUICK)
    assert_identical(fresh.state_dict(), trained.cpu().state_dict())
    with pytest.raises(api.UserError, match="another module"):
        api.train("simclr-tiny", folder, tmp_path, backbone=network(stride=2), steps=1, **QUICK)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_torch_files_give_their_tensors_and_never_run_code(tmp_path):
    tensors = {"weight": torch.randn(2)}
    torch.save({"state_dict": tensors, "epoch": 3}, tmp_path / "plain.pth")
    assert_identical(read_weights(tmp_path / "plain.pth", "images")[0], tensors)
    save_file(tensors, tmp_path / "plain.safetensors")
    assert_identical(read_weights(tmp_path / "plain.safetensors", "images")[0], tensors)
    torch.save({"weight": RunsCode(str(tmp_path / "ran"))}, tmp_path / "code.pth")
    with pytest.raises(api.UserError, match="can run code"):
        read_weights(tmp_path / "code.pth", "images")
    assert not (tmp_path / "ran").exists()


def test_a_reader_that_leaves_early_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    script = "from viewmill.engine.cli import main; main(['recipes'])"
    done = subprocess.run([sys.executable, "-c", script], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_scores_join_the_last_row_of_the_metrics_and_leave_the_others(tmp_path):
    with RunFolder(tmp_path) as run:
        run.log(1, {"loss": 2.5})
        run.log(2, {"loss": 1.5, "alarm": "größer"})
        run.add_scores(2, {"top1": 1 / 3})
        run.add_scores(2, {"top1": 0.5})
        run.add_scores(3, {"top1": 0.75})  # a step without a row
        run.log(4, {"loss": 0.5})
    second = {"step": 2, "loss": 1.5, "alarm": "größer", "top1": 0.5}
    assert metrics(tmp_path) == [{"step": 1, "loss": 2.5}, second, {"step": 4, "loss": 0.5}]


def test_weights_that_a_run_might_replace_are_not_lost(tmp_path):
    (tmp_path / "trained.safetensors").write_text("mine")
    with pytest.raises(api.UserError, match=r"trained\.safetensors, which would be lost"):
        RunFolder(tmp_path)
