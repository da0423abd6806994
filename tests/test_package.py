import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT

PACKAGED = ("engine", "evaluation", "methods", "models", "pipelines", "recipes")


def test_the_wheel_is_whole_and_trains_outside_the_checkout(folder, tmp_path):
    tree = shutil.copytree(
        ROOT,
        tmp_path / "tree",
        ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"),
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
