"""A stand-in for CUDA graphs on the CPU. Like one, it repeats recorded operations on the same memory, with no Python.

Numbers that the host passed are fixed at the recording, and reading a value while recording is an error.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

HOST_READS = ("_local_scalar_dense", "nonzero", "equal")


def aliases(values):
    """The same memory, safe from later changes of shape."""
    with _disable_current_modes():
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach(), values)


class Recording(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []
        self.has_run = False

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        assert operation.overloadpacket.__name__ not in HOST_READS, f"{operation} would wait for the device"
        given = aliases((arguments, named or {}))
        result = operation(*arguments, **named or {})
        if not operation.is_view and operation.namespace == "aten" and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, *given, aliases(result)))
        return result

    def launch(self, run, kernel, *arguments, **named):
        self.calls.append((run, (kernel, *aliases(arguments)), named, None))
        with _disable_current_modes():
            run(kernel, *arguments, **named)

    @torch.no_grad()
    def replay(self):
        if not self.has_run:  # recording has done the work that a real graph's first replay does
            self.has_run = True
            return
        Recording.replays += 1
        for operation, arguments, named, recorded in self.calls:
            fresh = operation(*arguments, **named)
            for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True) if recorded is not None else ():
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capture(recording, **_):
    run = InterpretedFunction.run

    def launch(*arguments, **named):
        recording.launch(run, *arguments, **named)

    with mock.patch.object(InterpretedFunction, "run", launch), recording:
        yield


def replace_cuda_graphs(monkeypatch):
    monkeypatch.setattr(Recording, "replays", 0)
    monkeypatch.setattr("viewmill.engine.step.capture_obstacle", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
