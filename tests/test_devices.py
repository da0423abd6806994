"""Which kernels a machine gets, and the plain torch paths that remain without Triton."""

import sys
import sysconfig
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from viewmill.common import devices
from viewmill.pipelines.images.resize import portable

CUDA = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A stand-in for a machine with an A100, a compiler, Python's headers and Triton."""
    found = SimpleNamespace(capability=(8, 0), header=tmp_path / "Python.h")
    found.header.touch()
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
    monkeypatch.setitem(sys.modules, "triton.runtime", SimpleNamespace(driver=driver))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: found.capability)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    devices._triton_runs.cache_clear()
    yield found
    devices._triton_runs.cache_clear()
    devices.allow_triton(True)


@pytest.mark.parametrize("lack", ["capability 7.5", "C compiler", "headers", "does not start"])
def test_a_machine_that_cannot_run_triton_says_why_once(machine, monkeypatch, capsys, lack):
    if lack == "capability 7.5":
        machine.capability = (7, 5)
    elif lack == "C compiler":
        monkeypatch.setenv("CC", "no-such-compiler")
    elif lack == "headers":
        machine.header.unlink()
    else:
        monkeypatch.setitem(sys.modules, "triton.runtime", None)
    assert not devices.uses_triton(CUDA)
    assert not devices.can_compile(CUDA)
    (line,) = capsys.readouterr().err.splitlines()
    assert lack in line


def test_the_setting_and_the_variable_turn_triton_off(machine, monkeypatch, capsys):
    assert devices.uses_triton(CUDA) and devices.can_compile(CUDA)
    devices.allow_triton(False)
    assert not devices.uses_triton(CUDA) and not devices.can_compile(CUDA)
    devices.allow_triton(True)
    monkeypatch.setenv("VIEWMILL_TRITON", "0")
    assert not devices.uses_triton(CUDA)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("dtype, channels", [(np.uint8, 3), (np.uint16, 5)])
def test_the_plain_torch_resize_agrees_with_pillow(monkeypatch, dtype, channels):
    monkeypatch.setattr(portable, "VALUES_AT_ONCE", 12_000)  # so that pictures of one shape come in several parts
    generator = np.random.default_rng(0)
    shapes = np.array([(30, 21), (5, 7), (30, 21), (64, 90), (30, 21), (30, 21), (1, 1)])
    pictures = [generator.integers(0, np.iinfo(dtype).max, (*shape, channels), dtype, True) for shape in shapes]
    layout = np.c_[np.cumsum([0] + [picture.size for picture in pictures[:-1]]), shapes]
    starts = generator.uniform(0, 0.4, (len(shapes), 2, 2))
    lengths = generator.uniform(0.2, 0.59, (len(shapes), 2, 2))
    boxes = (np.concatenate([starts, lengths], -1) * shapes[:, None, [1, 0, 1, 0]]).astype(np.float32)
    out = torch.from_numpy(np.zeros((2, len(shapes), 12, 12, channels), dtype))
    portable.resize_stored(torch.from_numpy(np.concatenate(pictures, axis=None)), layout, boxes, out)
    for image, view, channel in np.ndindex(len(shapes), 2, channels):
        left, top, width, height = boxes[image, view].tolist()
        band = Image.fromarray(pictures[image][..., channel].astype(np.float32))
        expected = band.resize((12, 12), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        np.testing.assert_allclose(out[view, image, ..., channel].numpy(), expected, atol=1)
