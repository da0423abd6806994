"""Joining the other processes of a launch, and stopping together with them."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState

from ..common.collectives import ranks
from ..common.devices import allow_triton
from ..common.errors import UserError
from ..common.workers import usable_cores
from .config import Config

Value = TypeVar("Value")
PEER_TIMEOUT = timedelta(minutes=15)  # a dead peer is noticed at once; this is for one that hangs
ORPHAN_GRACE_SECONDS = 120
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}


def was_launched() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def _wants_cuda() -> bool:
    return torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true")


def choose_precision(asked: str) -> str:
    """`auto` follows the launcher's --mixed_precision if that was given, and otherwise the hardware."""
    if asked == "fp16" and not _wants_cuda():
        raise UserError("fp16 needs a GPU. Use bf16 or fp32.")
    if asked != "auto":
        return asked
    if (launcher := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        return choose_precision(launcher)
    if _wants_cuda():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    from llvmlite.binding import get_host_cpu_features

    return "bf16" if get_host_cpu_features().get("avx512bf16") else "fp32"


def start_accelerator(config: Config) -> tuple[Accelerator, str]:
    allow_triton(getattr(config, "triton", True))
    precision = choose_precision(config.precision)
    AcceleratorState._reset_state()  # it remembers the precision of an earlier run in this process
    accelerator = Accelerator(
        cpu=not _wants_cuda() and "WORLD_SIZE" not in os.environ,
        mixed_precision=precision if precision in ("bf16", "fp16") else "no",
        kwargs_handlers=[
            # Queues and banks are kept equal by the methods; DDP must not overwrite them.
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
            InitProcessGroupKwargs(timeout=PEER_TIMEOUT),
        ],
    )
    if int(os.environ.get("WORLD_SIZE", 1)) != ranks():
        raise UserError(
            f"{os.environ['WORLD_SIZE']} processes were launched, but they are not connected, and each would train "
            "a copy of its own. For ranks on the CPU, set ACCELERATE_USE_CPU=true."
        )
    # Launchers set OMP_NUM_THREADS to 1 unless told otherwise, which would idle the other cores.
    if config.threads or (was_launched() and os.environ.get("OMP_NUM_THREADS", "1") == "1"):
        torch.set_num_threads(config.threads or usable_cores())
    if accelerator.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    return accelerator, precision


class HostGroup:
    """Agreement between ranks on the host, over Gloo, so that it never waits for a GPU."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=PEER_TIMEOUT) if ranks() > 1 else None

    def barrier(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def all_reduce_max(self, *values: int) -> list[int]:
        """The largest of each value over the ranks."""
        if self._group is None:
            return list(values)
        shared = torch.tensor(values)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        return shared.tolist()

    def all_gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order."""
        values = [value] * ranks()
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values

    highest = all_reduce_max
    collect = all_gather


class StopRequest:
    signal = 0


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Turn SIGTERM and Ctrl-C into a flag that the loop reads between steps."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    earlier = [signal.signal(number, lambda number, _: setattr(request, "signal", number)) for number in STOP_SIGNALS]
    try:
        yield request
    finally:
        for number, handler in zip(STOP_SIGNALS, earlier, strict=True):
            signal.signal(number, handler)


def end_with_parent(parent: int) -> None:
    """A killed launcher leaves its workers alive. Have this one stop as it would on SIGTERM."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
