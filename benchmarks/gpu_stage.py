"""Collect, on a machine with a network, the wheels and data that `make gpu-check` needs on one without.

The GPU machine is taken to have CPython 3.12 on x86-64 Linux, with torch, torchvision, Triton, Accelerate, Numba,
timm, transformers, torch-geometric, OpenCV, TensorBoard, pytest and the usual scientific libraries.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

LIMIT = 60e6
WITH_DEPENDENCIES = ["pydantic"]
ALONE = ["simplejpeg", "kornia", "kornia-rs", "lightly", "albumentations", "albucore==0.0.24", "simsimd", "stringzilla"]
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]
SAMPLES = {"photos.tar": 3, "cifar10.tar.gz": 1}  # one file in this many


def download(stage: Path) -> None:
    target = ["--only-binary=:all:", "--python-version=3.12", *(f"--platform={name}" for name in PLATFORMS)]
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--constraint=constraints.txt",
        *target,
        f"--dest={stage / 'wheels'}",
    ]
    for names in (WITH_DEPENDENCIES, ["--no-deps", *ALONE]):
        subprocess.run([*command, *names], check=True)


def sample(images: Path, stage: Path) -> None:
    (stage / "images").mkdir(parents=True, exist_ok=True)
    for name, every in SAMPLES.items():
        if every == 1:
            shutil.copyfile(images / name, stage / "images" / name)
            continue
        with tarfile.open(images / name) as whole, tarfile.open(stage / "images" / name, "w:gz") as part:
            for member in [member for member in whole if member.isfile()][::every]:
                part.addfile(member, whole.extractfile(member))


if __name__ == "__main__":
    if "VIEWMILL_DATA" not in os.environ:
        sys.exit(f"Set VIEWMILL_DATA to a folder that holds, in images/, {' and '.join(SAMPLES)}.")
    folder = Path(sys.argv[1])
    sample(Path(os.environ["VIEWMILL_DATA"], "images"), folder)
    for name in ("graphs", "interactions"):
        shutil.copytree(
            Path(os.environ["VIEWMILL_DATA"], name), folder / name, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    download(folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder}: {size / 1e6:.1f} MB")
    sys.exit(f"That is over the limit of {LIMIT / 1e6:.0f} MB." if size > LIMIT else 0)
