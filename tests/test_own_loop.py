"""`api.Loader` and `api.Augment`, as a user's own training loop meets them."""

import json
import pickle
import random
import runpy
import shutil
import sys
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from support import ROOT, finish, launch, write_classes
from viewmill import api
from viewmill.engine.step import Stepper
from viewmill.pipelines.epochs import RankShare, evaluation_batches

VIEWS = {"size": 12, "count": 2, "jitter": {"p": 0.8}, "vertical_flip": 0.5, "turn": 1}
ROTATION = {"RandomRotation": {"degrees": 30, "p": 1.0}}
UNSCALED = {"mean": (0, 0, 0), "std": (1, 1, 1)}


def loader_of(data, batch_size=16, views=VIEWS, **settings):
    return api.Loader(data, views=views, batch_size=batch_size, device="cpu", normalise=UNSCALED, **settings)


def contents(batches):
    return [(batch.ids.cpu(), torch.stack(batch.views, 1).cpu()) for batch in batches]


def joined(*ranks):
    return [tuple(map(torch.cat, zip(*step, strict=True))) for step in zip(*ranks, strict=True)]


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def ids_of(batches):
    return [image for batch in batches for image in batch.ids.tolist()]


@pytest.mark.parametrize("kornia", [{}, ROTATION])
def test_the_views_are_the_trainers(folder, tmp_path, kornia):
    settings = {"seed": 3, "batch_size": 24, "image_size": 16, "views.both.kornia": kornia}
    take_step = Stepper.__call__
    trained = []

    def recorded(stepper, batch, step):
        trained.extend(contents([batch]))
        return take_step(stepper, batch, step)

    with mock.patch.object(Stepper, "__call__", recorded):
        training = {"epochs": 2, "precision": "fp32", "monitor.evaluations": 0, "ramp.first": 1}
        api.train("simclr-tiny", folder, tmp_path, **training, **settings)
    loader = api.Loader(folder, "simclr-tiny", **settings)
    assert len(loader) == 2
    assert_same(contents([*loader, *loader]), trained)


def test_labels_names_and_geometry_describe_the_views(folder):
    loader = loader_of(folder, views={**VIEWS, "jitter": {}})
    batch = next(iter(loader))
    assert set(batch.turns.flatten().tolist()) == {0, 1, 2, 3}
    for place, image in enumerate(batch.ids.tolist()):
        assert loader.names[image].startswith(loader.classes[batch.labels[place]] + "/")
        picture = Image.open(folder / loader.names[image])
        for number, views in enumerate(batch.views):
            left, top, width, height = (batch.boxes[number, place] * torch.tensor(picture.size * 2)).round().tolist()
            cut = picture.resize((12, 12), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
            cut = tv.horizontal_flip(cut) if batch.flips[number, place] else cut
            cut = tv.vertical_flip(cut) if batch.vertical_flips[number, place] else cut
            cut = tv.rotate(cut, 90 * int(batch.turns[number, place]))
            assert (255 * views[place] - tv.to_image(cut)).abs().mean() < 2


@pytest.mark.parametrize("resident", [False, True])
def test_each_epoch_is_new_and_a_kept_batch_stays_as_it_was(folder, resident):
    loader = loader_of(folder, loading={"resident": resident})
    kept = list(loader)
    copies = contents(kept)
    for _ in range(5):
        later = list(loader)
    assert sorted(ids_of(kept)) == sorted(ids_of(later)) == list(range(64))
    assert ids_of(kept) != ids_of(later)
    assert_same(contents(kept), copies)
    loader.set_epoch(0)
    assert_same(contents(loader), copies)


def test_a_pass_that_is_broken_off_ends_its_epoch(folder):
    loader = loader_of(folder)
    next(iter(loader))
    other = loader_of(folder)
    other.set_epoch(1)
    assert_same(contents(loader), contents(other))


@pytest.mark.parametrize("kornia", [{}, ROTATION])
def test_seeds_and_threads_are_left_alone(folder, kornia):
    def process_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.initial_seed(), torch.get_num_threads(), torch.get_num_interop_threads()

    views = {**VIEWS, "kornia": kornia}
    before = process_state()
    loader = loader_of(folder, views=views)
    first = contents(batch for batch in loader if process_state() == before)
    list(loader.validation(folder))
    api.Augment(views=views)(torch.zeros(2, 3, 20, 20))
    assert process_state() == before

    torch.manual_seed(1)
    with torch.autocast("cpu"):
        assert_same(contents(loader_of(folder, views=views)), first)


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("taken", [0, 1, 2, 3])
def test_a_restored_loader_goes_on_with_the_same_batches_on_any_ranks(folder, taken, drop_last):
    straight = loader_of(folder, 20, drop_last=drop_last)
    expected = contents([*straight, *straight, *straight])
    stopped = loader_of(folder, 20, drop_last=drop_last)
    done = len([*stopped, *islice(stopped, taken)])
    state = json.loads(json.dumps(stopped.state_dict()))
    ranks = []
    for rank in range(2):
        loader = loader_of(folder, 10, drop_last=drop_last, rank=rank, world_size=2)
        loader.load_state_dict(state)
        batches = []
        for epoch in range(state["epoch"], 3):
            loader.set_epoch(epoch)
            batches += loader
        ranks.append(contents(batches))
    assert_same(joined(*ranks), expected[done:])


def test_a_state_that_does_not_fit_is_refused(folder):
    loader = loader_of(folder)
    next(iter(loader))
    misfits = {
        "other data": loader_of(folder / "class0"),
        "seed": loader_of(folder, seed=1),
        "16": loader_of(folder, 10),
    }
    for cause, other in misfits.items():
        with pytest.raises(api.UserError, match=cause):
            other.load_state_dict(loader.state_dict())
            next(iter(other))


@pytest.mark.parametrize(("batch_size", "ranks", "total"), [(24, 1, 64), (100, 1, 64), (9, 2, 64), (7, 3, 66)])
def test_without_drop_last_every_image_comes_and_ranks_stay_in_step(folder, batch_size, ranks, total):
    loaders = [loader_of(folder, batch_size, drop_last=False, rank=rank, world_size=ranks) for rank in range(ranks)]
    epochs = [list(loader) for loader in loaders]
    assert len({tuple(len(batch.ids) for batch in epoch) for epoch in epochs}) == 1
    assert len(epochs[0]) == len(loaders[0])
    ids = [image for epoch in epochs for image in ids_of(epoch)]
    assert len(ids) == total and set(ids) == set(range(64))


def test_evaluation_batches_cover_any_set_once():
    for size, batch_size, ranks in np.random.default_rng(0).integers(1, (60, 9, 5), (300, 3)).tolist():
        shares = [evaluation_batches(size, RankShare(batch_size, rank, ranks)) for rank in range(ranks)]
        assert [image for share in shares for batch in share for image in batch] == list(range(size))
        assert all(0 < len(batch) <= batch_size for share in shares for batch in share)
        if batch_size > 1 and size >= ranks:
            assert len(set(map(len, shares))) == 1


def test_evaluation_gives_each_readable_image_once_and_unaugmented(folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    (data / "class1/3.jpg").write_bytes(b"not a picture")
    loader = loader_of(data, 10, evaluation=True)
    batches = list(loader)
    assert len(batches) == len(loader) == 7
    assert [loader.names[image] for image in ids_of(batches)] == [
        name for name in loader.names if name != "class1/3.jpg"
    ]
    for image, view in zip(ids_of(batches), torch.cat([batch.views[0] for batch in batches]), strict=True):
        expected = tv.center_crop(tv.resize(Image.open(data / loader.names[image]), [12]), [12])
        assert (255 * view - tv.to_image(expected)).abs().max() < 1.5


def test_validation_shares_the_normalisation_and_the_class_numbers(tmp_path):
    write_classes(tmp_path / "train", 3, 6)
    shutil.rmtree(write_classes(tmp_path / "val", 4, 3, seed=1) / "class0")
    train = api.Loader(tmp_path, views={"size": 8}, batch_size=4)
    held_out = train.validation()
    given = train.validation(tmp_path / "val", batch_size=9)
    assert len(train.names) == 18
    assert torch.cat([batch.labels for batch in held_out]).tolist() == [1, 1, 1, 2, 2, 2]
    (batch,) = given
    assert batch.labels.tolist() == [1, 1, 1, 2, 2, 2, -1, -1, -1]
    (raw,) = loader_of(tmp_path / "val", 9, {"size": 8}, evaluation=True)
    statistics = train.preprocessing.statistics
    torch.testing.assert_close(batch.views[0].cpu(), tv.normalize(raw.views[0], statistics.mean, statistics.std))


def test_a_used_loader_can_be_sent_to_another_process(folder):
    loader = loader_of(folder)
    list(loader)
    assert_same(contents(pickle.loads(pickle.dumps(loader))), contents(loader))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either `recipe` or `views`"),
        ({"recipe": "graphcl-base"}, "not a recipe for images"),
        ({"recipe": "simclr-tiny", "epochs": 3}, "no effect"),
        ({"views": {"size": 8, "flips": 1}}, "Did you mean views.0.flip"),
        ({"views": {"size": [8, 1]}}, "size"),
        ({"views": {"size": [8, 16], "turn": 1}}, "square"),
        ({"views": VIEWS, "normalize": UNSCALED}, "Did you mean normalise"),
        ({"views": VIEWS, "rank": 2, "world_size": 2}, "world_size"),
        ({"views": VIEWS, "batch_size": 0}, "batch_size"),
        ({"views": VIEWS, "batch_size": 65}, "only 64"),
    ],
)
def test_a_mistake_is_named(folder, arguments, cause):
    with pytest.raises(api.UserError, match=cause):
        len(api.Loader(folder, **{"batch_size": 4} | arguments))


def test_lightning_on_two_ranks_sees_one_loaders_batches_and_resumes_mid_epoch(folder, tmp_path):
    pytest.importorskip("lightly")
    finish(launch(ROOT / "tests/own_loop_job.py", folder, tmp_path))
    whole = api.Loader(folder, "simclr-cifar", batch_size=16, image_size=8, device="cpu")
    expected = contents([*whole, *whole, *whole])
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    for step in (0, 4, 6):
        assert_same(joined(first[step], second[step]), expected[step:])


@pytest.mark.parametrize("name", ["plain_pytorch", "lightning_lightly", "supervised_timm"])
def test_the_examples_are_short_and_train(name, tmp_path, monkeypatch):
    if "lightly" in name:
        pytest.importorskip("lightly")
    path = ROOT / "examples" / f"{name}.py"
    assert len(path.read_text().splitlines()) < 40
    write_classes(tmp_path / "data/train", 2, 16)
    write_classes(tmp_path / "data/val", 2, 3, seed=1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "data", "2"])
    gradients = []

    def record(optimiser, *_):
        gradients.append(optimiser.param_groups[0]["params"][0].grad.norm())

    with register_optimizer_step_post_hook(record):
        runpy.run_path(str(path), run_name="__main__")
    assert len(gradients) == 2 and all(0 < norm < float("inf") for norm in gradients)
