"""Real CPU ranks, launched through Accelerate."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from ranks_job import CASES
from safetensors.torch import load_file
from torch.testing import assert_close

from held_support import HELD_METHODS
from support import ROOT, assert_identical, final_state, finish, free_port, launch, metrics, refusal
from viewmill.engine.cli import main
from viewmill.models.encoders.base import saved_steps

TRAIN = ROOT / "train.py"


@pytest.fixture(scope="module")
def launches(folder, held, tmp_path_factory):
    outs = [tmp_path_factory.mktemp(f"ranks{ranks}") for ranks in (1, 2)]
    for ranks, out in enumerate(outs, 1):
        finish(launch(ROOT / "tests/ranks_job.py", folder, held, out, ranks=ranks))
    return outs


@pytest.mark.parametrize(
    "case", [case for case in (*CASES, *HELD_METHODS) if case != "lewel-b averaged norm"]
)  # its norms are per device
def test_two_ranks_of_8_equal_one_of_16(launches, case):
    one, two = (out / case for out in launches)
    assert_close(*(load_file(run / "seen.safetensors") for run in (one, two)), atol=1e-8, rtol=1e-6)
    assert_close(final_state(one), final_state(two), atol=1e-5, rtol=1e-5)
    assert [row["lr"] for row in metrics(one)] == [row["lr"] for row in metrics(two)]
    assert [row["loss"] for row in metrics(one)] == pytest.approx([row["loss"] for row in metrics(two)])


def test_reference_sinkhorn_over_two_ranks(launches):
    np.testing.assert_allclose(
        np.load(launches[1] / "codes.npy"),
        np.load(ROOT / "tests/reference/swav_sinkhorn.npz")["codes"],
        rtol=1e-9,
        atol=1e-11,
    )


def test_sigreg_alone_is_equal_on_one_rank_and_on_two(launches):
    assert_close(*(load_file(out / "sigreg.safetensors") for out in launches))


def test_compiled_chunks_with_synchronised_norms_equal_eager_ones(launches):
    eager, compiled = (launches[1] / name for name in ("cached", "cached and compiled"))
    assert_close(final_state(eager), final_state(compiled))


def command(data, out, steps=60):
    settings = (
        "--batch-size",
        16,
        "--precision",
        "fp64",
        "--threads",
        1,
        "--monitor.evaluations",
        0,
        "--monitor.every",
        1,
    )
    return (
        "--recipe",
        "moco-v2-tiny",
        "--data",
        data,
        "--out",
        out,
        "--steps",
        steps,
        "--optimiser.name",
        "sgd",
        *settings,
    )


def workers_once_training(process, run):
    while not (run / "metrics.jsonl").exists() or (run / "metrics.jsonl").read_text().count("\n") < 3:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    children = psutil.Process(process.pid).children(recursive=True)
    return sorted(children, key=lambda child: child.environ().get("RANK", "0"))


def test_sigterm_to_one_rank_saves_and_one_process_continues(folder, tmp_path):
    process = launch(TRAIN, *command(folder, broken := tmp_path / "broken"))
    workers_once_training(process, broken)[1].send_signal(signal.SIGTERM)
    assert "Stopped and saved" in finish(process, succeeds=False)
    assert 3 <= metrics(broken)[-1]["step"] == int(saved_steps(broken)[-1].stem[5:]) < 60
    for run in (broken, straight := tmp_path / "straight"):
        main(["train", *map(str, command(folder, run))])
    assert [(row["step"], row["lr"]) for row in metrics(broken)] == [
        (row["step"], row["lr"]) for row in metrics(straight)
    ]
    assert_close(final_state(broken), final_state(straight), atol=1e-5, rtol=1e-5)


def test_a_dead_rank_ends_two_machines_and_the_same_commands_resume(folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    whole = (data / "class0/0.jpg").read_bytes()
    bad = {"empty.jpg": b"", "half.jpg": whole[: len(whole) * 3 // 4], "text.jpg": b"text"}
    for name, content in bad.items():
        (data / name).write_bytes(content)
    run, options = tmp_path / "run", ("--checkpoint.steps", 1, "--loading.resident", "false")

    def machines():
        port = free_port()
        return [
            launch(
                TRAIN,
                *command(data, run),
                *options,
                port=port,
                launcher=("--num_machines", 2, "--machine_rank", machine),
            )
            for machine in (0, 1)
        ]

    first, second = machines()
    workers_once_training(first, run)
    psutil.Process(second.pid).children()[0].kill()
    finish(first, succeeds=False), finish(second, succeeds=False)
    outputs = [finish(process) for process in machines()]
    assert "Resuming from step" in outputs[0] and "on 2 × CPU" in outputs[0]
    assert [row["step"] for row in metrics(run)] == list(range(1, 61))
    assert [line.split(":")[0] for line in (run / "bad-files.txt").read_text().splitlines()] == list(bad)


def test_workers_hold_the_folder_and_end_with_a_killed_launcher(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("viewmill.engine.run_folder.LOCK_WAIT_SECONDS", 0.1)
    process = launch(TRAIN, *command(folder, tmp_path, steps=10**6), ranks=1)
    (worker,) = workers_once_training(process, tmp_path)
    assert "in use by another run" in refusal("train", *command(folder, tmp_path, steps=10**6))
    process.kill()
    finish(process, succeeds=False)
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert int(saved_steps(tmp_path)[-1].stem[5:]) == metrics(tmp_path)[-1]["step"]


def test_sigkill_while_saving_leaves_a_run_that_resumes_exactly(folder, tmp_path):
    arguments = [
        (*command(folder, tmp_path / name, steps=30), "--checkpoint.steps", 1) for name in ("killed", "straight")
    ]
    process = launch(TRAIN, *arguments[0], ranks=1)
    (worker,) = workers_once_training(process, tmp_path / "killed")
    while all(name.endswith(".safetensors") for name in os.listdir(tmp_path / "killed/checkpoints")):  # noqa: PTH208
        assert process.poll() is None
    worker.kill()
    finish(process, succeeds=False)
    for words in arguments:
        main(["train", *map(str, words)])
    assert_identical(final_state(tmp_path / "killed"), final_state(tmp_path / "straight"))


def test_unsynchronised_copies_are_refused(folder, tmp_path):
    words = map(str, [sys.executable, TRAIN, *command(folder, tmp_path / "run")])
    done = subprocess.run(words, env=os.environ | {"WORLD_SIZE": "2", "RANK": "1"}, capture_output=True, text=True)
    assert done.returncode == 1 and "they are not connected" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()
