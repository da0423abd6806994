"""The machine around a run: a container's quota, and what the launcher asks for."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from support import refusal
from viewmill.common import cgroups
from viewmill.common.workers import usable_cores
from viewmill.engine import launch


@pytest.mark.parametrize(
    "memberships, files, cores",
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "900000 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        # Docker with version 1 gives the path on the host, and mounts the container's group at the top.
        (
            "3:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "50000"},
            2,
        ),
        ("2:cpuset:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_and_torchs_threads_follow_a_quota(tmp_path, monkeypatch, memberships, files, cores):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    assert usable_cores() == cores
    assert launch._torch_threads() == min(cores, 32)


@pytest.mark.parametrize(
    "variable, value, named",
    [
        ("ACCELERATE_USE_FSDP", "true", "FSDP"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "Gradient accumulation"),
    ],
)
def test_sharding_and_gradient_accumulation_are_refused(folder, tmp_path, monkeypatch, variable, value, named):
    monkeypatch.setenv(variable, value)
    said = refusal("train", "--recipe", "simclr-tiny", "--data", folder, "--out", tmp_path / "run")
    assert named in said and "--chunks" in said


@contextmanager
def launched_with(monkeypatch, *flags):
    """Make this process's parent one with these flags, which exports what Accelerate does by default."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(launch, "end_with_parent", lambda parent: None)  # or pytest would end with the made-up parent
    command = [sys.executable, "-uc", "import sys; print(); sys.stdin.read()", *flags, "train.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        monkeypatch.setattr(os, "getppid", lambda: launcher.pid)
        yield


@pytest.mark.parametrize(
    "flags, precision", [([], None), (["--mixed_precision", "no"], "fp32"), (["--mixed-precision=no"], "fp32")]
)
def test_no_mixed_precision_counts_only_when_the_launcher_was_given_it(monkeypatch, flags, precision):
    with launched_with(monkeypatch, *flags):
        assert launch._launcher_precision() == precision


def test_the_launchers_own_accumulation_flag_is_refused(folder, tmp_path, monkeypatch):
    with launched_with(monkeypatch, "--gradient_accumulation_steps", "8"):
        assert "8 steps" in refusal("train", "--recipe", "simclr-tiny", "--data", folder, "--out", tmp_path / "run")
