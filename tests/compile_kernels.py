"""Calls each Triton wrapper as training does, with every launch turned into a compilation. It needs no GPU."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from viewmill.methods.ops import kernels
from viewmill.pipelines.images.augment import cuda as colour
from viewmill.pipelines.images.resize import cuda as resize

SHARED_MEMORY = 99 * 1024  # the least that a block may use on any card since Ampere


def compile_for(capability, compiled):
    def run(kernel, *arguments, grid, warmup, **options):
        given = list(zip(kernel.params, arguments, strict=True))
        signature = {each.name: "constexpr" if each.is_constexpr else mangle_type(value) for each, value in given}
        constants = {each.name: value for each, value in given if signature[each.name] == "constexpr"}
        built = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32), options)
        assert built.asm["cubin"] and built.metadata.shared <= SHARED_MEMORY, (kernel, built.metadata.shared)
        compiled.add(kernel)

    return run


def call_everything():
    for channels, stored, dtype in ((3, torch.uint8, torch.bfloat16), (13, torch.uint16, torch.float32)):
        crops = torch.zeros(2, 2, 8, 8, channels, dtype=stored)
        resize.resize_stored(crops.flatten(), torch.zeros(2, 3, dtype=torch.long), torch.zeros(2, 2, 4), crops)
        colour.colour_views(crops[0], torch.zeros(2, 13), 255, 3, torch.ones(channels), torch.ones(channels), dtype)
    for width in (128, 256):
        rows = torch.zeros(64, width)
        kernels.key_gradient(rows, rows, 0, kernels.attend(rows, rows, 0)[0], rows[:, 0])
        kernels.queue_loss(rows, rows, rows, 0.1, (torch.arange(64),) * 2)
    kernels.codes(torch.zeros(8, 3000), 0.05, 3, 8)
    kernels.swapped(torch.zeros(4, 2, 8), torch.zeros(2, 2, 8), 0.1)


if __name__ == "__main__":
    everything = {
        value
        for name, module in sys.modules.items()
        if name.startswith("viewmill.")
        for value in vars(module).values()
        if isinstance(value, JITFunction) and value.__name__.endswith("_kernel")
    }
    for capability in (80, 90):
        JITFunction.run = compile_for(capability, compiled := set())
        call_everything()
        assert compiled == everything
        print(f"sm_{capability}")
