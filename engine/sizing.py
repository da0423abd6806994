"""Fitting a run to the memory at hand, by choosing its chunks and its scoring batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.collectives import rank, ranks
from ..common.errors import UserError
from ..common.memory import GIB, in_gib, spare_memory, used_memory
from ..common.progress import say
from ..methods import Method
from ..pipelines.order import Order
from .config import Config
from .launch import HostGroup
from .optimisers import copies_of_weights
from .run_record import earlier_run
from .step import place_method
from .step_memory import StepMemory, measure_step
from .tasks.base import Task

HOST = torch.device("cpu")
BATCH_SHARE = 0.5  # of the spare memory, at most, for the batches' pixels
SMALLEST_LOWERED_BATCH = 64
SMALLEST_CHUNK = 2  # samples of each view


class Memory(NamedTuple):
    used: int
    spare: int
    is_host: bool

    @classmethod
    def of(cls, device: torch.device, limit_in_gib: float | None) -> "Memory":
        used = used_memory(device)
        spare = spare_memory(device) if limit_in_gib is None else int(limit_in_gib * GIB) - used
        return cls(used, spare, device.type == "cpu")


@dataclass(frozen=True)
class Plan:
    chunks: int
    estimate: int  # of the peak, in bytes
    allowed: int
    spare_for_scoring: int
    sweeps_on_host: bool

    def describe(self) -> str:
        parts = "the whole batch at once" if self.chunks == 1 else f"the batch in {self.chunks} chunks"
        sweeps = "; the clustering of the whole set runs on the CPU" if self.sweeps_on_host else ""
        return f"Memory: about {in_gib(self.estimate)} of the {in_gib(self.allowed)} at hand, with {parts}{sweeps}"


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _state_bytes(method: Method, config: Config, on_host: bool) -> int:
    """What training adds to the weights, and holds between steps."""
    trained = _bytes(parameter for parameter in method.parameters() if parameter.requires_grad)
    gradients = _bytes(parameter for parameter in method.backbone.parameters() if parameter.requires_grad)
    optimiser = copies_of_weights(config.optimiser) * trained
    buckets = trained if ranks() > 1 else 0
    # A checkpoint is copied to the host, and written while the next step runs.
    snapshot = _bytes(method.state_dict().values()) + optimiser if on_host else 0
    return gradients + optimiser + buckets + snapshot


def _chunk_choices(samples: int, earlier: int | None) -> list[int]:
    """A resumed run keeps its chunks while they fit, since they decide the batch norm's statistics."""
    most = max(samples // SMALLEST_CHUNK, 1)
    powers = [2**power for power in range(most.bit_length())]
    return [earlier, *(each for each in powers if each > earlier)] if earlier and earlier <= most else powers


def plan_memory(
    method: Method, config: Config, step: StepMemory, reserved: int, memory: Memory, earlier_chunks: int | None = None
) -> Plan:
    """The fewest chunks that fit, beside the bytes `reserved` for the batches."""
    held = _state_bytes(method, config, memory.is_host) + reserved
    choices = [config.chunks] if config.chunks else _chunk_choices(config.batch_size // ranks(), earlier_chunks)
    chunks = next((each for each in choices if held + step.peak(each) <= memory.spare), choices[-1])

    sweep = method.sweep_bytes()
    sweeps_on_host = not memory.is_host and sweep > 0 and held + step.peak(chunks) + sweep > memory.spare
    if sweeps_on_host and sweep > spare_memory(HOST):
        raise UserError(
            f"{type(method).__name__} needs {in_gib(sweep)} to cluster {method.setup.samples:,} images, which fits "
            "neither the GPU nor the host. Use fewer images or clusters, or deepcluster-v2, which needs far less."
        )
    needed = held + step.peak(chunks) + (0 if sweeps_on_host else sweep)
    plan = Plan(chunks, memory.used + needed, memory.used + memory.spare, memory.spare - held, sweeps_on_host)
    if needed > memory.spare and not config.chunks:
        raise UserError(
            f"This run needs about {in_gib(plan.estimate)} even in {chunks} chunks, and {in_gib(plan.allowed)} are at "
            "hand. Lower --batch-size or --image-size, or use more processes. To try anyway, give --memory in GiB."
        )
    return plan


def fitting_batch_size(batch_size: int, bytes_per_sample: int, spare: int) -> int:
    """Chunks do not shrink the batch's own pixels, so a recipe's batch is halved until those leave room for a step."""
    while batch_size // ranks() * bytes_per_sample > BATCH_SHARE * spare:
        if batch_size % (2 * ranks()) or batch_size // 2 < SMALLEST_LOWERED_BATCH:
            break
        batch_size //= 2
    return batch_size


def fit_batch_size(task: Task, hosts: HostGroup) -> int:
    """A batch size that the user chose, or that a stopped run began with, is never changed."""
    config = task.config
    if "batch_size" in config.request.keys or earlier_run(config.out):
        return config.batch_size
    spare = Memory.of(task.device, config.memory).spare
    batch_size = min(hosts.all_gather(fitting_batch_size(config.batch_size, task.bytes_per_sample(), spare)))
    if batch_size < config.batch_size and rank() == 0:
        say(f"The recipe's batch of {config.batch_size:,} does not fit in memory, so this run takes {batch_size:,}.")
    return batch_size


def fit_to_memory(task: Task, order: Order, method: Method, hosts: HostGroup, earlier_chunks: int | None) -> int:
    """Plan the run with the other ranks, say what was chosen, and return the chunks. The loader must be open."""
    batch = task.batch_memory(order)
    if batch is None:
        return task.config.chunks or 1
    place_method(method, task.config, task.device)
    step = measure_step(method, batch.shapes, task.device, task.dtype)
    memory = Memory.of(task.device, task.config.memory)  # after the trial, which has loaded the device's libraries
    own = plan_memory(method, task.config, step, batch.reserved, memory, earlier_chunks)
    plan = max(hosts.all_gather(own), key=lambda each: (each.chunks, each.sweeps_on_host))
    method.sweep_device = HOST if own.sweeps_on_host else None
    scoring_batch = task.size_scoring(own.spare_for_scoring)
    if rank() == 0:
        say(f"{plan.describe()}. Scoring takes {scoring_batch:,} images at a time.")
    return plan.chunks


def out_of_memory(chunks: int, samples: int) -> UserError:
    """The message for a run that ran out in spite of its plan. `samples` is one process's share of a batch."""
    can_split = samples // (2 * chunks) >= SMALLEST_CHUNK
    remedy = f"Repeat the command with --chunks {2 * chunks}, or start" if can_split else "Start"
    return UserError(f"The run ran out of memory. {remedy} a new run with a lower --batch-size or --image-size.")
