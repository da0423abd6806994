"""Collect, on a machine with a network, the wheels and data that `make gpu-check` needs on one without.

The GPU machine is taken to have CPython 3.12 on x86-64 Linux, with pytest and the libraries in PRESENT.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpu_plan import PARTS, PYTHON, ROOT

LIMIT = 60e6  # bytes that can be copied to the machine for one command, beside the checkout
PRESENT = [
    "accelerate",
    "certifi",
    "filelock",
    "fsspec",
    "h5py",
    "huggingface-hub",
    "jinja2",
    "lightning-utilities",
    "matplotlib",
    "numba",
    "numpy",
    "opencv-python-headless",
    "packaging",
    "pandas",
    "pillow",
    "psutil",
    "pyarrow",
    "pyyaml",
    "requests",
    "rich",
    "safetensors",
    "scikit-learn",
    "scipy",
    "tensorboard",
    "threadpoolctl",
    "tifffile",
    "timm",
    "torch",
    "torchvision",
    "tqdm",
    "transformers",
    "triton",
    "typing-extensions",
]
LEFT_OUT = ["imagecodecs"]  # large, and the checks read only JPEGs
PEERS = ["lightly"]  # without its dependencies, which serve its command line and its cloud service
WHOLE_PEERS = ["albumentations"]
NVIMAGECODEC = ["nvidia-nvimgcodec-cu13", "nvidia-nvjpeg"]
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in (28, 27, 17)] + ["manylinux2014_x86_64"]
SAMPLES = {"photos.tar": 3, "cifar10.tar.gz": 1}  # one file in this many


def download(requirements: list[str], folder: Path) -> list[Path]:
    """The wheels that are new in the folder."""
    earlier = set(folder.glob("*.whl"))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--constraint={ROOT / 'constraints.txt'}", "--python-version={}.{}".format(*PYTHON)]
    command += [f"--platform={name}" for name in PLATFORMS]
    subprocess.run([*command, f"--dest={folder}", *requirements], check=True)
    return sorted(set(folder.glob("*.whl")) - earlier)


def requirements_of(wheel: Path) -> list[str]:
    (description,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    return metadata.PathDistribution(description).requires or []


def download_missing(requirements: list[str], folder: Path) -> None:
    """These and what they depend on in turn, but for what the machine has."""
    settled = {*PRESENT, *LEFT_OUT}
    environment = {"python_version": "{}.{}".format(*PYTHON), "extra": ""}
    while requirements:
        missing = []
        for requirement in map(Requirement, requirements):
            name = canonicalize_name(requirement.name)
            if name not in settled and (not requirement.marker or requirement.marker.evaluate(environment)):
                settled.add(name)
                missing.append(f"{name}{requirement.specifier}")
        wheels = download(missing, folder) if missing else []
        requirements = [requirement for wheel in wheels for requirement in requirements_of(wheel)]


def sample(images: Path, stage: Path) -> None:
    (stage / "images").mkdir(parents=True, exist_ok=True)
    for name, every in SAMPLES.items():
        if every == 1:
            shutil.copyfile(images / name, stage / "images" / name)
            continue
        with tarfile.open(images / name) as whole, tarfile.open(stage / "images" / name, "w:gz") as part:
            for member in [member for member in whole if member.isfile()][::every]:
                part.addfile(member, whole.extractfile(member))


def size(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def main() -> None:
    if "VIEWMILL_DATA" not in os.environ:
        sys.exit(f"Set VIEWMILL_DATA to a folder that holds, in images/, {' and '.join(SAMPLES)}.")
    data = Path(os.environ["VIEWMILL_DATA"])
    stage = Path(sys.argv[1])
    sample(data / "images", stage)
    for name in ("graphs", "interactions"):
        shutil.copytree(data / name, stage / name, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for wheel in stage.glob("*/*.whl"):  # two versions of a library would stop the installation
        wheel.unlink()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    download_missing(project["dependencies"] + WHOLE_PEERS, stage / "wheels")
    download(PEERS, stage / "wheels")
    download(NVIMAGECODEC, stage / "nvimagecodec")

    fits = True
    for name, part in PARTS.items():
        paths = [stage / path for path in part.staged]
        total = sum(map(size, paths))
        print(f"make gpu-check ARGS={name} needs {total / 1e6:.1f} MB: {' '.join(map(str, paths))}")
        fits &= total <= LIMIT
    if not fits:
        sys.exit(f"That is over the limit of {LIMIT / 1e6:.0f} MB for one command.")


if __name__ == "__main__":
    main()
