import os
import tarfile
from pathlib import Path

import pytest
import torch

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", LIGHTLY_DID_VERSION_CHECK="True", OMP_NUM_THREADS="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
torch.set_num_threads(1)

from held_support import write_data  # noqa: E402
from support import write_classes  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def own_download_cache(tmp_path_factory):
    os.environ["VIEWMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def triton_device(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setenv("VIEWMILL_TRITON", "1")
    return torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.kernels)])
def device(request):
    """Runs a test on the CPU's kernels, and on Triton's."""
    return request.getfixturevalue("triton_device") if request.param == "triton" else torch.device("cpu")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """64 small JPEGs of mixed sizes, in four classes that differ in colour."""
    return write_classes(tmp_path_factory.mktemp("classes"), 4, 16)


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    if "VIEWMILL_DATA" not in os.environ:
        pytest.skip("set VIEWMILL_DATA for tests on real files")
    root = tmp_path_factory.mktemp("real")

    def unpack(name):
        if not (root / name).exists():
            with tarfile.open(Path(os.environ["VIEWMILL_DATA"], "images", f"{name}.tar")) as archive:
                archive.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture(scope="session")
def held(tmp_path_factory):
    """A folder of made-up sentences, graphs and interactions, with a tiny BERT."""
    return write_data(tmp_path_factory.mktemp("held"))


@pytest.fixture(scope="session")
def real_files():
    if "VIEWMILL_DATA" not in os.environ:
        pytest.skip("set VIEWMILL_DATA for tests on real files")
    return Path(os.environ["VIEWMILL_DATA"])
