"""Fitting a run to the memory at hand, by choosing its chunks and its scoring batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.collectives import ranks
from ..common.errors import UserError
from ..common.memory import GIB, in_gib, spare_memory, used_memory
from ..methods import Method
from ..pipelines.order import Order
from .config import Config
from .launch import HostGroup
from .optimisers import copies_of_weights
from .step import place_method
from .step_memory import StepMemory, measure_step
from .tasks.base import Task

HOST = torch.device("cpu")
SMALLEST_CHUNK = 2  # samples
SMALLEST_GOOD_CHUNK = 8  # smaller ones are slow, and give batch norm poor statistics
SMALLEST_LOWERED_BATCH = 64
LOADED_LATER = GIB // 4  # on the host: libraries and compiled kernels that the first steps bring in
WITHOUT_GRADIENTS = 8  # a pass without gradients takes about this many times less memory


class Memory(NamedTuple):
    used: int
    spare: int
    is_host: bool

    @classmethod
    def of(cls, device: torch.device, limit_in_gib: float | None) -> "Memory":
        used = used_memory(device) + (LOADED_LATER if device.type == "cpu" else 0)
        spare = spare_memory(device) if limit_in_gib is None else int(limit_in_gib * GIB) - used
        return cls(used, spare, device.type == "cpu")


@dataclass(frozen=True)
class Plan:
    chunks: int
    samples: int  # of each batch, in this process
    estimate: int  # of the peak, in bytes
    allowed: int
    spare_for_scoring: int
    sweeps_on_host: bool

    @property
    def fits(self) -> bool:
        return self.estimate <= self.allowed

    @property
    def fits_well(self) -> bool:
        return self.fits and (self.chunks == 1 or self.samples >= SMALLEST_GOOD_CHUNK * self.chunks)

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
    persistent = _state_bytes(method, config, memory.is_host) + reserved
    samples = config.batch_size // ranks()
    choices = [config.chunks] if config.chunks else _chunk_choices(samples, earlier_chunks)
    chunks = next((each for each in choices if persistent + step.peak(each) <= memory.spare), choices[-1])

    sweeping = method.sweep_bytes() + step.peak(WITHOUT_GRADIENTS * chunks) if method.sweep_bytes() else 0
    sweeps_on_host = not memory.is_host and sweeping > 0 and persistent + sweeping > memory.spare
    if sweeps_on_host and method.sweep_bytes() > spare_memory(HOST):
        raise UserError(
            f"{type(method).__name__} needs {in_gib(method.sweep_bytes())} to cluster {method.setup.samples:,} images, "
            "which fits neither the GPU nor the host. Use fewer images or clusters, or deepcluster-v2."
        )
    estimate = memory.used + persistent + max(step.peak(chunks), 0 if sweeps_on_host else sweeping)
    return Plan(chunks, samples, estimate, memory.used + memory.spare, memory.spare - persistent, sweeps_on_host)


def plan_run(task: Task, order: Order, method: Method, hosts: HostGroup, earlier_chunks: int | None) -> Plan | None:
    """The plan of the rank that has least room, for data whose batches are all alike. The loader must be open."""
    batch = task.batch_memory(order)
    if batch is None:
        return None
    place_method(method, task.config, task.device)
    step = measure_step(method, batch.shapes, task.device, task.dtype)
    memory = Memory.of(task.device, task.config.memory)  # after the trial, which has loaded the device's libraries
    own = plan_memory(method, task.config, step, batch.reserved, memory, earlier_chunks)
    return max(hosts.all_gather(own), key=lambda plan: (not plan.fits, plan.chunks, plan.sweeps_on_host))


def should_halve_batch(plan: Plan, config: Config) -> bool:
    """Chunks shrink neither the views nor the heads. A recipe's own batch gives way then, but never the user's."""
    is_chosen = "batch_size" in config.request.keys or config.chunks is not None
    can_halve = plan.samples % 2 == 0 and config.batch_size >= 2 * SMALLEST_LOWERED_BATCH
    return can_halve and not is_chosen and not plan.fits_well


def follow_plan(plan: Plan, task: Task, method: Method) -> str:
    """Returns a line that says what was chosen."""
    if not plan.fits and task.config.chunks is None:
        raise UserError(
            f"This run needs about {in_gib(plan.estimate)} even in {plan.chunks} chunks, and {in_gib(plan.allowed)} "
            "are at hand. Lower --batch-size or --image-size, or use more processes. To try anyway, give --memory GIB."
        )
    method.sweep_device = HOST if plan.sweeps_on_host else None
    return f"{plan.describe()}. Scoring takes {task.size_scoring(plan.spare_for_scoring):,} images at a time."


def out_of_memory(chunks: int, samples: int) -> UserError:
    """The message for a run that ran out in spite of its plan. `samples` is one process's share of a batch."""
    can_split = samples // (2 * chunks) >= SMALLEST_CHUNK
    remedy = f"Repeat the command with --chunks {2 * chunks}, or start" if can_split else "Start"
    return UserError(f"The run ran out of memory. {remedy} a new run with a lower --batch-size or --image-size.")
