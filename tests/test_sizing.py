"""A run fits itself to the memory at hand, and says what it will take."""

import json
import math
import re
import resource
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from support import CPU, QUICK, ROOT, interrupted_after, metrics, refusal, train, write_classes
from viewmill import api
from viewmill.common import cgroups, memory
from viewmill.common.memory import GIB
from viewmill.engine import sizing, step_memory
from viewmill.engine.cli import main
from viewmill.engine.configure import load_config
from viewmill.engine.recipes import recipe_names
from viewmill.engine.step import Stepper
from viewmill.engine.step_memory import measure_step
from viewmill.methods import Setup
from viewmill.models.encoders.images import IMAGENET, ImageEncoder
from viewmill.models.memory import AllocationTrace, measure_pass, scoring_batch_size
from viewmill.pipelines.images.augment import VALUES_AT_ONCE
from viewmill.pipelines.images.views import by_resolution

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="measures the host")


def spare(monkeypatch, gib):
    monkeypatch.setattr(sizing, "spare_memory", lambda device: int(gib * GIB))


def chunks_of(run):
    return json.loads((run / "run.json").read_text())["chunks"]


def test_a_pass_measured_on_two_samples_predicts_a_large_one_and_changes_nothing():
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(), nn.Linear(288, 500))
    generator = torch.get_rng_state()
    measured = measure_pass(network, lambda samples: [network(torch.zeros(samples, 3, 8, 8))], CPU)
    assert torch.equal(generator, torch.get_rng_state())
    assert network[1].num_batches_tracked == 0 and network[0].weight.grad is None
    for samples in (5, 700):  # the weights' gradients decide the first peak, and the activations the second
        with AllocationTrace("cpu") as allocations:
            output = network(torch.zeros(samples, 3, 8, 8))
            torch.autograd.grad(output.sum(), network.parameters())
        assert measured.peak(samples) == pytest.approx(max(allocations.history), rel=0.001)


@on_the_cpu
@pytest.mark.parametrize(
    ("recipe", "backbone", "size", "batch_size", "chunks"),
    [
        ("simclr-imagenet", "resnet50", 96, 48, 1),
        ("byol-imagenet", "vit_tiny_patch16_224", 128, 48, 1),
        ("moco-v2-cifar", "mobilenetv2_100", 128, 96, 2),
    ],
)
def test_the_estimate_is_within_a_quarter_of_the_measured_peak(tmp_path, recipe, backbone, size, batch_size, chunks):
    data = write_classes(tmp_path / "data", 4, 40)
    words = "--recipe", recipe, "--backbone", backbone, "--image-size", size, "--batch-size", batch_size
    words += "--chunks", chunks, "--precision", "fp32", "--steps", 2, "--monitor.evaluations", 0
    command = [sys.executable, ROOT / "train.py", *words, "--data", data, "--out", tmp_path / "run"]
    said = subprocess.run(map(str, command), capture_output=True, text=True, check=True).stderr
    estimate = float(re.search(r"Memory: about ([\d.]+) GiB", said)[1])
    peak = metrics(tmp_path / "run")[-1]["peak_memory_gib"]
    assert peak > 1.5  # so that the step, and not the libraries, makes most of it
    assert estimate == pytest.approx(peak, rel=0.25)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux passes a peak on")
def test_the_peak_is_not_that_of_the_process_that_started_the_run():
    np.ones(GIB, np.uint8)
    program = "import torch; from viewmill.common.memory import peak_memory; print(peak_memory(torch.device('cpu')))"
    own = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert 2**25 < own < GIB


class SharedPasses:
    """Most recipes make the same passes through the same network, and measuring one takes seconds."""

    def __init__(self):
        self.known = {}

    def __contains__(self, key):
        return repr(key) in self.known

    def __getitem__(self, key):
        return self.known[repr(key)]

    def __setitem__(self, key, value):
        self.known[repr(key)] = value


class SharingMeter(step_memory._PassMeter):
    shared = SharedPasses()

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._known = self.shared


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if "-cifar" in name or "-imagenet" in name])
def test_every_recipe_has_a_plan_for_a_card_of_8_gb(monkeypatch, recipe):
    """On a data set of the recipe's own size. The passes are measured in float32, which doubles them."""
    monkeypatch.setattr(step_memory, "_PassMeter", SharingMeter)
    spare(monkeypatch, 32)  # on the host
    config, method_class = load_config(recipe)
    room = int(memory.CARD_SHARE * (8e9 - 0.8e9))  # less CUDA's context and libraries
    resolutions = by_resolution(config.views.values())
    views = tuple(each.count for each in resolutions)
    samples = 1_281_167 if "imagenet" in recipe else 50_000
    encoder = (
        ImageEncoder.untrained(config.backbone, IMAGENET, config.backbone_options)
        .with_front(config.front)
        .check_sizes([32])
    )
    # Skip batches that are plainly too large, as each try takes a second.
    config = config.model_copy(update={"batch_size": min(config.batch_size, 256 if "vit" in config.backbone else 1024)})
    while True:
        setup = Setup(samples, config.batch_size, 100, views, None, torch.arange(samples) % 10, encoder)
        with torch.device("cpu" if config.front or config.method.name == "mae" else "meta"):
            method = method_class(config.method, encoder.backbone, setup)
        shapes = [(each.count * config.batch_size, 3, *each.shape) for each in resolutions]
        step = measure_step(method, shapes, CPU, torch.float32)
        weights = sum(each.nbytes for each in method.state_dict().values())
        # Two batches of views in half precision, three of crops, and the blur's buffers.
        reserved = 7 * sum(map(math.prod, shapes)) + 10 * VALUES_AT_ONCE
        plan = sizing.plan_memory(method, config, step, reserved, sizing.Memory(weights, room - weights, False))
        if not sizing.should_halve_batch(plan, config):
            break
        config = config.model_copy(update={"batch_size": config.batch_size // 2})
    assert step.heads > 0 and step.passes  # the method itself was traced
    assert plan.fits_well
    assert plan.sweeps_on_host or recipe not in ("sela-imagenet", "deepcluster-imagenet")


def test_only_a_recipes_own_batch_is_lowered(tmp_path, monkeypatch, capsys):
    data = write_classes(tmp_path / "data", 7, 40)
    monkeypatch.setattr(sizing.Plan, "fits_well", property(lambda plan: plan.samples <= 64))
    settings = QUICK | {"steps": 1}
    del settings["batch_size"]
    runs = [
        api.train("moco-v2-tiny", data, tmp_path / str(len(own)), **settings | own) for own in ({}, {"batch_size": 256})
    ]
    assert [json.loads((run / "run.json").read_text())["settings"]["batch_size"] for run in runs] == [64, 256]
    assert capsys.readouterr().err.count("The recipe's batch of 256 does not fit") == 1


def test_a_tight_memory_gives_chunks_which_a_resumed_run_keeps(folder, tmp_path, monkeypatch, capsys):
    settings = {"backbone": "resnet18-cifar", "steps": 2, "loading.resident": False, "optimiser.name": "sgd"}
    run = partial(train, "simclr", folder, tmp_path, **settings)
    with monkeypatch.context() as patched:
        spare(patched, 0.3)
        interrupted_after(monkeypatch, 1, run)
    chunks = chunks_of(tmp_path)
    assert chunks > 1 and f"in {chunks} chunks. Scoring takes" in capsys.readouterr().err
    assert chunks_of(run()) == chunks


def test_a_run_that_cannot_fit_is_refused_before_it_starts(folder, tmp_path, monkeypatch):
    spare(monkeypatch, 0.001)
    with pytest.raises(api.UserError, match=r"even in 8 chunks.*Lower --batch-size"):
        train("simclr", folder, tmp_path, steps=1)
    assert chunks_of(train("simclr", folder, tmp_path, steps=1, memory=100)) == 1


def test_the_scoring_batch_shrinks_to_fit():
    backbone = ImageEncoder.untrained("resnet18-cifar", IMAGENET).backbone.eval()
    batch_size = scoring_batch_size(backbone, 3, 32, CPU, spare=2**26)
    with torch.no_grad(), AllocationTrace("cpu") as allocations:
        backbone(torch.zeros(batch_size, 3, 32, 32))
    assert 2**23 < max(allocations.history) <= 2**25
    assert scoring_batch_size(backbone, 3, 32, CPU, spare=2**33) == 256


def test_a_method_that_reads_values_is_still_sized():
    class Reading(api.Method):
        def forward(self, batch):
            features = self.backbone(batch.stacks[0])
            return api.Output(features.sum() * features[0, 0].item())

    backbone = ImageEncoder.untrained("small", IMAGENET).check_sizes([32]).backbone
    step = measure_step(Reading(None, backbone, Setup(64, 16, 1)), [(32, 3, 32, 32)], CPU, torch.float32)
    assert [each.samples for each in step.passes] == [32] and step.peak(1) > step.peak(4) > 0


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job", {"job/memory.max": "max", "memory.max": 3 * GIB, "memory.current": 2 * GIB}),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 3 * GIB, "memory/memory.usage_in_bytes": 2 * GIB}),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch, membership, files):
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
        (tmp_path / name).with_name("memory.stat").write_text(f"inactive_file {GIB}\ntotal_inactive_file {GIB}\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(memory, "HOST_SHARE", 1000)
    assert memory.spare_memory(CPU) == pytest.approx(memory.CAP_SHARE * 2 * GIB)


@on_the_cpu
def test_a_ulimit_counts(monkeypatch):
    limit = memory.psutil.Process().memory_info().vms + GIB
    limits = {resource.RLIMIT_AS: (limit, limit)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (resource.RLIM_INFINITY,) * 2))
    assert memory.spare_memory(CPU) == pytest.approx(memory.CAP_SHARE * GIB, rel=0.05)


def test_running_out_all_the_same_names_the_remedy(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Stepper, "_train", lambda *_: torch.empty(2**46, device="cuda" if torch.cuda.is_available() else CPU)
    )
    message = refusal("train", "--recipe", "simclr-tiny", "--data", folder, "--out", tmp_path, "--batch-size", 16)
    assert "ran out of memory" in message and "--chunks 2" in message


def test_a_dry_run_gives_the_plan_and_the_end_and_keeps_nothing(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    steps = []
    take_step = Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda *given: (steps.append(given[2]), take_step(*given))[1])
    monkeypatch.setattr("viewmill.engine.hooks.forecast.statistics.median", lambda seconds: 2.0)
    words = "--recipe", "simclr-tiny", "--data", folder, "--batch-size", 16, "--steps", 1831, "--compile", "false"
    monkeypatch.setattr("viewmill.engine.hooks.forecast.ENOUGH_SECONDS", 1e9)
    main(["train", *map(str, words), "--dry-run", "--ramp.first", "1", "--out", str(tmp_path / "run")])
    said = capsys.readouterr().err
    assert "Memory: about" in said and "will end in about 1:00:00" in said and len(steps) == 31
    assert [path for path in tmp_path.iterdir() if "torchinductor" not in path.name] == []


def test_the_log_has_the_gradient_norm_and_peak_memory_and_a_trace_can_be_written(folder, tmp_path):
    run = api.train(
        "simclr-tiny", folder, tmp_path, steps=3, optimiser={"name": "adamw"}, **QUICK, **{"monitor.profile": True}
    )
    assert all(row["gradient_norm"] > 0 and row["peak_memory_gib"] > 0 for row in metrics(run))
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    assert (
        sum(
            event.get("name", "").startswith("Optimizer.step") and event["cat"] == "user_annotation" for event in events
        )
        == 3
    )
