"""Training makes the features better, on images that it has not seen."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from support import QUICK, stepper_and_batch
from viewmill import api

CLASSES = 4


def write_gratings(root, count, seed):
    """A class is the direction of faint stripes. Colour, which varies far more, says nothing."""
    generator = np.random.default_rng(seed)
    rows, columns = np.mgrid[:16, :16]
    for number in range(count):
        angle = np.pi * (number % CLASSES + generator.uniform(-0.3, 0.3)) / CLASSES
        stripes = np.sin(1.2 * (rows * np.cos(angle) + columns * np.sin(angle)) + generator.uniform(0, 7))
        pixels = generator.uniform(60, 195, 3) + 30 * stripes[..., None] + generator.normal(0, 4, (16, 16, 3))
        path = root / str(number % CLASSES) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return root


@pytest.fixture(scope="module")
def gratings(tmp_path_factory):
    root = tmp_path_factory.mktemp("gratings")
    return write_gratings(root / "train", 128, seed=0), write_gratings(root / "test", 128, seed=1)


def held_out_accuracy(gratings, out, **settings):
    views = {
        "size": 16,
        "flip": 0,
        "area": [0.5, 1],
        "aspect": [1, 1],
        "jitter": {"p": 1, "hue": 0.5, "saturation": 0.8},
        "grey": 0.8,
    }
    run = api.train(
        "simclr-tiny", gratings[0], out, **QUICK | {"batch_size": 32, "steps": 100, "views.both": views} | settings
    )
    known, held_out = (api.embed(run, each) for each in gratings)
    classifier = KNeighborsClassifier(5, metric="cosine").fit(known.embeddings, [name[0] for name in known.names])
    return classifier.score(held_out.embeddings, [name[0] for name in held_out.names])


def test_a_short_run_beats_the_same_run_with_its_update_switched_off(gratings, tmp_path):
    """At a rate of 0 the network stays untrained, while its batch-norm statistics are fitted all the same."""
    untrained = held_out_accuracy(gratings, tmp_path / "untrained", lr=0)
    trained = held_out_accuracy(gratings, tmp_path / "trained")
    assert trained > untrained + 0.25


def test_without_a_head_the_loss_is_that_of_the_backbones_features():
    stepper, batch = stepper_and_batch("simclr", precision="fp64")
    method = stepper.method
    features = nn.functional.normalize(method.backbone(batch.stacks[0]))
    logits = (features @ features.T / method.config.temperature).fill_diagonal_(-torch.inf)
    twins = torch.arange(len(logits), device=logits.device).roll(len(batch))
    torch.testing.assert_close(method(batch).loss, nn.functional.cross_entropy(logits, twins))


@pytest.mark.parametrize(
    ("last_layers", "sizes"),
    [([], {16, 24, 32}), ([nn.Flatten()], {32}), ([nn.Flatten(), nn.Linear(64, 8)], {32})],
    ids=["any size", "width follows the size", "one size"],
)
def test_the_ramp_is_left_out_for_a_backbone_that_cannot_follow_it(folder, tmp_path, capsys, last_layers, sizes):
    network = nn.Sequential(nn.Conv2d(3, 4, 8, 8), *last_layers)
    trained_sizes = set()

    def note_size(module, inputs):
        if module.training and len(inputs[0]) > QUICK["batch_size"]:
            trained_sizes.add(inputs[0].shape[-1])

    network.register_forward_pre_hook(note_size)
    api.train("simclr-tiny", folder, tmp_path, backbone=network, steps=6, **QUICK)
    assert trained_sizes == sizes
    assert ("ramp is left out" in capsys.readouterr().err) == (sizes == {32})
