import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT

PACKAGED = ("common", "engine", "evaluation", "methods", "models", "pipelines", "recipes")


def test_the_wheel_is_whole_and_trains_outside_the_checkout(folder, tmp_path):
    tree = shutil.copytree(
        ROOT, tmp_path / "tree", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    )
    expected = {
        f"viewmill/{path.relative_to(tree)}" for name in PACKAGED for path in (tree / name).rglob("*") if path.is_file()
    }
    expected |= {f"viewmill/{path.name}" for path in tree.glob("*.py")}
    subprocess.run(
        [sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('..')"],
        cwd=tree,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("viewmill/")} == expected
        wheel.extractall(tmp_path / "site")

    script = f"""
from viewmill.engine import cli
assert {str(tmp_path / "site")!r} in cli.__file__
cli.main(["train", "--recipe", "simclr-tiny", "--data", {str(folder)!r}, "--out", "run",
          "--steps", "1", "--batch-size", "8", "--augment", "kornia"])
"""
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        check=True,
    )
    assert (tmp_path / "run/backbone.safetensors").exists()


def test_help_imports_nothing_heavy():
    script = "import sys, viewmill.engine.cli as cli; cli.build_parser(); print({'torch', 'numpy'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


def test_the_slurm_template_launches_each_machine_and_requeues(tmp_path):
    stand_ins = {
        "srun": 'echo "$1" >> log; shift 2; SLURM_NODEID=1 exec "$@"',
        "accelerate": 'echo "$@" >> log; echo $$ > pid; kill -USR1 $PPID; exec sleep 60',
        "scancel": 'echo "$@" >> log; kill $(cat pid)',
        "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "$@" >> log; fi',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\nsleep 0.1\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "SLURM_NNODES": "2",
        "SLURM_GPUS_ON_NODE": "4",
        "SLURM_CPUS_PER_TASK": "48",
        "SLURM_JOB_ID": "7",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    subprocess.run(["bash", ROOT / "docs/slurm.sbatch", "--out", "my run"], cwd=tmp_path, env=job, timeout=30)
    cores, launched, *stopping = (tmp_path / "log").read_text().splitlines()
    assert cores == "--cpus-per-task=48"
    assert launched.startswith(
        "launch --machine_rank 1 --multi_gpu --num_machines 2 --num_processes 8 --main_process_ip first"
    )
    assert launched.endswith("-m viewmill.train --out my run") and stopping == ["--signal=TERM 7", "requeue 7"]
