"""Long runs: whether weights survive SIGKILLs bit for bit, and whether memory stays flat."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file

import harness
from viewmill.engine.run_record import read_metrics

LONGEST_LIFE = 0.6  # seconds of training before a kill, at most


def start(ranks: int, *settings: Any) -> psutil.Popen:
    command: list[object] = [sys.executable]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if ranks > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            network = ["--main_process_ip", "127.0.0.1", "--main_process_port", probe.getsockname()[1]]
        command += ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", ranks, *network]
        variables |= {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    return psutil.Popen(
        list(map(str, [*command, "-m", "viewmill.train", *settings])), env=variables, stderr=subprocess.DEVNULL
    )


def kill_all(process: psutil.Popen) -> None:
    for each in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def kills(data: Path, ranks: int, count: int, scratch: Path) -> dict[str, Any]:
    """MoCo, with a checkpoint every third step. Each kill comes at a random moment after training has resumed."""
    steps = 25 * count
    generator = random.Random(ranks)
    settings = ["--recipe", "moco-v2-tiny", "--data", data, "--steps", steps, "--batch-size", 64, "--threads", 1]
    settings += ["--checkpoint.steps", 3, "--monitor.evaluations", 0, "--monitor.every", 1, "--out"]
    killed = scratch / f"killed{ranks}"
    straight = scratch / f"straight{ranks}"
    reached: list[int] = []
    for _ in range(count):
        process = start(ranks, *settings, killed)
        while process.poll() is None and len(read_metrics(killed)) <= (reached[-1] if reached else 0):
            time.sleep(0.02)
        time.sleep(generator.uniform(0, LONGEST_LIFE))
        if process.poll() is not None:
            break
        kill_all(process)
        reached.append(len(read_metrics(killed)))
    if any(start(ranks, *settings, run).wait() for run in (killed, straight)):
        sys.exit("A run failed.")
    first, second = (load_file(run / "backbone.safetensors") for run in (killed, straight))
    return {
        "steps": steps,
        "killed_at": reached,
        "identical": all(torch.equal(first[name], second[name]) for name in first),
    }


def memory(data: Path, minutes: float, scratch: Path) -> dict[str, Any]:
    """A streamed run with checkpoints, sampled thirty times."""
    settings = [
        "--recipe",
        "moco-v2-tiny",
        "--data",
        data,
        "--steps",
        10**8,
        "--loading.resident",
        "false",
        "--checkpoint.minutes",
        minutes / 30,
    ]
    process = start(1, *settings, "--out", scratch / "long")
    readings = []
    try:
        for _ in range(30):
            time.sleep(2 * minutes)
            readings.append(round(process.memory_info().rss / 1e6))
    finally:
        kill_all(process)
    rows = read_metrics(scratch / "long")
    return {
        "minutes": minutes,
        "steps": rows[-1]["step"] if rows else 0,
        "resident_mb": readings,
    }


def main() -> None:
    options = harness.parser(__doc__, ["kills", "memory"], "cifar10/test").parse_args()
    data = options.data or harness.shared_images("cifar10") / "test"
    cases = options.cases or ["kills", "memory"]
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if "kills" in cases:
            few = scratch / "few"  # short epochs, so that kills land all through them
            few.mkdir()
            for number, path in enumerate(sorted(path for path in data.rglob("*") if path.is_file())[:1000]):
                shutil.copy(path, few / f"{number}{path.suffix}")
            for ranks in (1,) if options.quick else (1, 2):
                results[f"kills on {ranks} rank(s)"] = kills(few, ranks, 2 if options.quick else 20, scratch)
        if "memory" in cases:
            results["memory"] = memory(data, 0.3 if options.quick else 30, scratch)
    print(json.dumps({"hardware": harness.hardware(), **results}, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
