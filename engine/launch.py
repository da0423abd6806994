"""Joining the other processes of a launch, and stopping together with them."""

import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState

from ..common.collectives import ranks
from ..common.devices import allow_triton, has_bfloat16, uses_triton
from ..common.errors import UserError
from ..common.workers import usable_cores
from .config import Config

PEER_TIMEOUT = timedelta(minutes=15)  # a dead peer is noticed at once; this is for one that hangs
ORPHAN_GRACE_SECONDS = 120
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
SHARDING_PLUGINS = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}


def was_launched() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def wants_cuda() -> bool:
    return torch.cuda.is_available() and not _is_set("ACCELERATE_USE_CPU")


def _launcher_flag(name: str) -> str | None:
    """The value of a flag of `accelerate launch`, for those that it does not pass on in a form that can be read."""
    if was_launched():
        with suppress(psutil.Error):
            command = " ".join(psutil.Process(os.getppid()).cmdline())
            given = re.search(rf"--{name.replace('_', '[_-]')}[= ](\w+)", command)
            return given[1] if given else None
    return None


def _launcher_precision() -> str | None:
    exported = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if exported == "fp8":
        raise UserError("fp8 is not supported. Launch with --mixed_precision bf16.")
    if exported == "no":  # which is also the launcher's default
        return "fp32" if _launcher_flag("mixed_precision") == "no" else None
    return exported


def choose_precision(asked: str) -> str:
    """`auto` follows the launcher's --mixed_precision if that was given, and otherwise the hardware."""
    if asked == "fp16" and not wants_cuda():
        raise UserError("fp16 needs a GPU. Use bf16 or fp32.")
    if asked != "auto":
        return asked
    if launcher := _launcher_precision():
        return choose_precision(launcher)
    if wants_cuda():
        return "bf16" if has_bfloat16(torch.device("cuda")) else "fp16"
    return "bf16" if has_bfloat16(torch.device("cpu")) else "fp32"


def _refuse_unsupported_launch() -> None:
    """The launcher passes its flags and its saved configuration on as environment variables."""
    for variable, name in SHARDING_PLUGINS.items():
        if _is_set(variable):
            raise UserError(
                f"Accelerate is set up for {name}, and viewmill keeps the whole model on each GPU. Launch without it: "
                "run `accelerate config` again, or give another --config_file. To save memory, use --chunks."
            )
    steps = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") or _launcher_flag("gradient_accumulation_steps")
    if steps not in (None, "1"):
        raise UserError(
            f"Gradient accumulation is set to {steps} steps, but these losses compare the samples of a whole batch. "
            "Launch without it, give the whole batch as --batch-size, and use --chunks, which saves the memory and "
            "keeps the loss."
        )


def _torch_threads() -> int:
    # Launchers set OMP_NUM_THREADS to 1 unless told otherwise, which would idle the other cores.
    if was_launched() and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        return usable_cores()
    return min(torch.get_num_threads(), usable_cores())  # torch and the launchers know nothing of a quota


def start_accelerator(config: Config) -> tuple[Accelerator, str]:
    _refuse_unsupported_launch()
    allow_triton(config.triton)
    precision = choose_precision(config.precision)
    AcceleratorState._reset_state()  # it remembers the precision of an earlier run in this process
    accelerator = Accelerator(
        cpu=not wants_cuda() and "WORLD_SIZE" not in os.environ,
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
    torch.set_num_threads(config.threads or _torch_threads())
    if accelerator.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        uses_triton(accelerator.device)  # if it cannot, that is said and settled before any operation runs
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

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value, in rank order."""
        values = [value] * ranks()
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values


class StopRequest:
    signal = 0


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Turn SIGTERM and Ctrl-C into a flag that the loop reads between steps."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    def record(number: int, _: object) -> None:
        request.signal = number

    earlier = [signal.signal(number, record) for number in STOP_SIGNALS]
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
