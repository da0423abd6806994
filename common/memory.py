"""How much memory a device has left for this process, and how much the process has used."""

import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from .cgroups import group_folders
from .workers import local_ranks

GIB = 2**30
CARD_SHARE = 0.85  # of what is free; the rest is for cuDNN's workspaces and for fragmentation
CAP_SHARE = 0.8  # of what a container or ulimit leaves; the rest is for threads and the allocator
HOST_SHARE = 0.5  # of what is free on a host, which other programs use too
# For cgroup v2 and v1: the limit, the use, and the entry of memory.stat that counts reclaimable file pages.
CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
ALLOCATION_FAILURES = ("can't allocate memory", "out of memory", "std::bad_alloc", "_ALLOC_FAILED")


def in_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def _container_room() -> Iterator[int]:
    for folder in group_folders("memory"):
        for limit_name, usage_name, reclaimable in CGROUP_FILES:
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                limit = int((folder / limit_name).read_text())
                usage = int((folder / usage_name).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit - usage + sum(int(counts.get(name, 0)) for name in reclaimable)


def _ulimit_room() -> Iterator[int]:
    used = psutil.Process().memory_info()
    for kind, usage in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - usage


def spare_memory(device: torch.device) -> int:
    """The bytes that this process can safely take, beyond those that it holds."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(CARD_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))
    shared = [HOST_SHARE * psutil.virtual_memory().available, *(CAP_SHARE * room for room in _container_room())]
    return int(min([min(shared) / local_ranks(), *(CAP_SHARE * room for room in _ulimit_room())]))


def used_memory(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    """The most that the process has held: in tensors on a GPU, and in resident pages on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # there, getrusage also counts the peak of the process that started this one
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator and Python have a type for it. Other libraries raise a RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ALLOCATION_FAILURES)
