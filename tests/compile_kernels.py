"""Calls each Triton wrapper at the sizes of real training, for each kind of card. It needs no GPU.

Launches take Triton's own path, which specialises on the arguments, and stop once the kernel is compiled.
It prints the most shared memory that each kernel asks of each card.
"""

import json
import sys
from collections import defaultdict

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from viewmill.methods.ops import kernels
from viewmill.methods.ops.kernels.contrast import WIDEST_EMBEDDING
from viewmill.methods.ops.kernels.prototypes import cross_entropies_
from viewmill.pipelines.images import colours
from viewmill.pipelines.images.augment import cuda as colour
from viewmill.pipelines.images.resize import cuda as resize

LAUNCH = JITFunction.run


class StandInDriver:
    """Triton keeps its compiled kernels by device number, so each kind of card is a device of its own."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def call_everything():
    for channels, stored, dtype in ((3, torch.uint8, torch.bfloat16), (13, torch.uint16, torch.float32)):
        crops = torch.empty(2, 16, 224, 224, channels, dtype=stored)
        resize.resize_stored(crops.flatten(), torch.empty(16, 3, dtype=torch.long), torch.empty(16, 2, 4), crops)
        gain = torch.empty(channels)
        colour.colour_views(crops[0], torch.empty(16, colours.COLUMNS), torch.iinfo(stored).max, 11, gain, gain, dtype)
    # The widest embedding of each shape of tile.
    for width, dtype in ((128, torch.float32), (WIDEST_EMBEDDING, torch.float32), (WIDEST_EMBEDDING, torch.float64)):
        views = torch.empty(1024, width, dtype=dtype)
        log_sums, _ = kernels.attend(views, views, 0)
        kernels.key_gradient(views, views, 0, log_sums, log_sums)
        ids = torch.arange(256), torch.arange(65536)
        kernels.queue_loss(views[:256], views[:256], torch.empty(65536, width, dtype=dtype), 0.2, ids)
    for prototypes in (3000, kernels.WIDEST_ROW):
        kernels.codes(torch.empty(512, prototypes), 0.05, 3, 256)
    kernels.swapped(torch.empty(8, 256, 3000), torch.empty(2, 256, 3000), 0.1)
    logits = torch.empty(12, 16, 65536, dtype=torch.bfloat16)
    cross_entropies_(logits[:10], logits[10:], torch.empty(65536), torch.empty(10, 2))


def shared_memory(capability):
    most = defaultdict(int)

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = LAUNCH(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"] and compiled.metadata.target.arch == capability
        most[kernel.__name__] = max(most[kernel.__name__], compiled.metadata.shared)

    driver.set_active(StandInDriver(capability))
    JITFunction.run = compile_only
    call_everything()
    return most


if __name__ == "__main__":
    defined = {
        value.__name__
        for name, module in sys.modules.items()
        if name.startswith("viewmill.")
        for value in vars(module).values()
        if isinstance(value, JITFunction) and value.__name__.endswith("_kernel")
    }
    found = {capability: shared_memory(int(capability)) for capability in sys.argv[1:]}
    assert all(set(most) == defined for most in found.values()), "A kernel is not called here."
    print(json.dumps(found))
