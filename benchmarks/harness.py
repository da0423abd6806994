"""What the benchmarks share: arguments, interleaved timing, peak memory, and the report."""

import argparse
import ctypes
import importlib.util
import json
import multiprocessing
import os
import re
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from racer import Racer, Tick

from viewmill.engine.commands.options import show

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", LIGHTLY_DID_VERSION_CHECK="True")
multiprocessing.set_start_method("fork", force=True)  # the peers' workers start soonest so, and may take closures
vars(torch.jit).setdefault("script", lambda code: code)  # torch-geometric still calls it, on classes that are not timed
CORES = len(os.sched_getaffinity(0))
OURS = "viewmill"
EPOCH_ENTRIES = 4000 * CORES  # at least, so that the workers of a DataLoader seldom drain
SHORTEST_TURN = 0.15  # seconds; a short call is repeated, or its time would be that of waking the cores
Figures = dict[str, dict[str, float]]  # contender → its figures
# Each library reads its variable as it loads. libjpeg-turbo has no code beyond AVX2.
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
    "NUMBA_CPU_NAME": "znver2",
    "NUMBA_CPU_FEATURES": "-sse4a",  # the one extension of that processor that LLVM emits and Intel's lack
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-CLX,AVX_VNNI",
    "OPENCV_IPP": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
}


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def avx2_only() -> bool:
    return AVX2_ONLY.items() <= os.environ.items()


class _RestartWithAvx2(argparse.Action):
    """The libraries are loaded before the arguments are read, so the program must start again."""

    def __call__(self, *_: Any, **__: Any) -> None:
        if not avx2_only():
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **AVX2_ONLY})


def parser(description: str | None, cases: Iterable[str], data: str | None = None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--quick", action="store_true", help="a smaller job, in under a minute")
    result.add_argument("--json", action="store_true", help="print one JSON object")
    result.add_argument("--avx2", action=_RestartWithAvx2, nargs=0, help="hold every library to AVX2, without bfloat16")
    result.add_argument("--cases", nargs="+", choices=list(cases))
    if data:
        result.add_argument("--data", type=Path, help=f"default: {data}, from the folder in VIEWMILL_DATA")
    return result


def shared(name: str) -> Path:
    path = Path(os.environ.get("VIEWMILL_DATA", "/nowhere"), name)
    if not path.exists():
        sys.exit(f"Set VIEWMILL_DATA to a folder that holds {name}.")
    return path


def shared_images(name: str) -> Path:
    """A set from VIEWMILL_DATA, unpacked once into the temporary folder."""
    target = Path(tempfile.gettempdir(), f"viewmill-data-{os.getuid()}", name)
    if not target.exists():
        archives = list(Path(os.environ.get("VIEWMILL_DATA", "/nowhere"), "images").glob(f"{name}.tar*"))
        if not archives:
            sys.exit(f"Give --data, or set VIEWMILL_DATA to a folder that holds images/{name}.tar.")
        target.parent.mkdir(exist_ok=True)
        with tarfile.open(archives[0]) as archive, tempfile.TemporaryDirectory(dir=target.parent) as staging:
            archive.extractall(staging, filter="data")
            Path(staging, name).rename(target)
    return target


def _figures(rates: list[float], **more: float) -> dict[str, float]:
    middle = statistics.median(rates)
    return {"per_second": middle, "spread": (max(rates) - min(rates)) / middle, **more}


def _settle() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _own_cpu_seconds() -> float:
    """With those of ended children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _status_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def extra_memory(call: Callable[[], Any]) -> float:
    """The peak in MB during `call`, above what was held before: on the GPU if one is in use, else resident memory."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_megabytes("VmRSS")
    call()
    return max(_status_megabytes("VmHWM") - before, 0)


def compare(calls: Mapping[str, Callable[[], Any]], rounds: int, items: int = 1, warm: bool = True) -> Figures:
    """Time calls in this process, in turn. A first round warms them up, unless they are long enough not to need it."""
    for call in calls.values() if warm else ():
        call()
    rates: dict[str, list[float]] = {name: [] for name in calls}
    cpu_rates: dict[str, list[float]] = {name: [] for name in calls}
    peaks = dict.fromkeys(calls, 0.0)

    def timed(name: str) -> None:
        started = _settle()
        cpu_started = _own_cpu_seconds()
        count = 0
        while not count or _settle() - started < SHORTEST_TURN:
            calls[name]()
            count += 1
        rates[name].append(count * items / (_settle() - started))
        cpu_rates[name].append(count * items / (_own_cpu_seconds() - cpu_started))

    for turn in range(rounds + warm):
        for name in calls:
            if turn == 0:  # measuring memory empties the allocator, so with warm calls this round's time is dropped
                peaks[name] = extra_memory(lambda name=name: timed(name))
            else:
                timed(name)
    return {
        name: _figures(
            rates[name][warm:],
            ms=1e3 * items / statistics.median(rates[name][warm:]),
            peak_mb=peaks[name],
            per_cpu_second=statistics.median(cpu_rates[name][warm:]),
        )
        for name in calls
    }


def race(
    racers: Mapping[str, Callable[[Tick], None]],
    rounds: int,
    seconds: float,
    preload: Iterable[str] = (),
    warmup: int = CORES,
) -> Figures:
    """Steady rates of pipelines that work ahead. Each has the machine in its turn, and is frozen otherwise.

    `warmup` batches go untimed, to use up what was prefetched during start-up.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision", *filter(installed, preload)])
    running = []
    try:
        for name, racer in racers.items():
            print(f"starting {name}", file=sys.stderr)
            running.append(Racer(name, racer, context))
            running[-1].turn(0, 2)  # start-up and compilation
            running[-1].turn(seconds / 3, warmup)
        for _ in range(rounds):
            for each in running:
                each.rates.append(each.turn(seconds, CORES))
    finally:
        for each in running:
            each.end()
    return {
        each.name: _figures(each.rates, peak_mb=each.peak, per_cpu_second=statistics.median(each.cpu_rates[-rounds:]))
        for each in running
    }


def hardware() -> dict[str, Any]:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["unknown"]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    limit = " (libraries held to AVX2, without bfloat16)" if avx2_only() else ""
    return {"cpu": processor[0] + limit, "cores": CORES, "gpu": gpu, "torch": torch.__version__}


def _ratios(cases: Mapping[str, Figures], figure: str) -> dict[str, float]:
    """Ours over the best peer's. Contenders whose names start with ours are not peers."""
    ratios = {}
    for case, figures in cases.items():
        peers = [each[figure] for name, each in figures.items() if figure in each and not name.startswith(OURS)]
        if peers and figure in figures.get(OURS, {}):
            ratios[case] = figures[OURS][figure] / max(peers)
    return ratios


def report(cases: Mapping[str, Figures], as_json: bool, **more: Any) -> None:
    ratios = _ratios(cases, "per_second")
    cpu_ratios = _ratios(cases, "per_cpu_second")
    if as_json:
        print(json.dumps({"hardware": hardware(), "cases": cases, "ratios": ratios, "cpu_ratios": cpu_ratios, **more}))
        return
    print(", ".join(f"{key}: {value}" for key, value in hardware().items()))
    for case, figures in cases.items():
        heading = f"\n{case}"
        if case in ratios:
            heading += f": {ratios[case]:.2f}× the fastest peer"
        if case in cpu_ratios:
            heading += f", and {cpu_ratios[case]:.2f}× the best per CPU-second"
        print(heading)
        for name, each in figures.items():
            speed = f"{each['ms']:10,.2f} ms" if "ms" in each else f"{each['per_second']:10,.0f} /s"
            line = f"  {name:<38}{speed}  spread {each['spread']:4.0%}  peak {each['peak_mb']:8,.1f} MB"
            if OURS in figures:
                line += f"  ours {figures[OURS]['per_second'] / each['per_second']:6.2f}×"
            if "per_cpu_second" in each:
                line += f"  {each['per_cpu_second']:10,.1f} /CPU-second"
            print(line)
    for name, value in more.items():
        print(f"\n{name}: {json.dumps(value)}")


def report_scores(results: Mapping[str, Mapping[str, Any]], as_json: bool) -> None:
    show({"hardware": hardware(), **results}, as_json)
