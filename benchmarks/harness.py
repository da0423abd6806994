"""What the benchmarks share: arguments, interleaved timing, peak memory, and the report."""

import argparse
import ctypes
import importlib.util
import json
import multiprocessing
import os
import re
import signal
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from viewmill.engine.commands.options import show

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", LIGHTLY_DID_VERSION_CHECK="True")
CORES = len(os.sched_getaffinity(0))
OURS = "viewmill"
EPOCH_ENTRIES = 4000 * CORES  # at least, so that the workers of a DataLoader seldom drain
SHORTEST_TURN = 0.15  # seconds; a short call is repeated, or its time would be that of waking the cores
Tick = Callable[[int], None]  # a racer calls it with the number of items it has just finished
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
    peaks = dict.fromkeys(calls, 0.0)

    def timed(name: str) -> None:
        started = _settle()
        count = 0
        while not count or _settle() - started < SHORTEST_TURN:
            calls[name]()
            count += 1
        rates[name].append(count * items / (_settle() - started))

    for turn in range(rounds + warm):
        for name in calls:
            if turn == 0:  # measuring memory empties the allocator, so with warm calls this round's time is dropped
                peaks[name] = extra_memory(lambda name=name: timed(name))
            else:
                timed(name)
    return {
        name: _figures(rates[name][warm:], ms=1e3 * items / statistics.median(rates[name][warm:]), peak_mb=peaks[name])
        for name in calls
    }


def _run_racer(racer: Callable[[Tick], None], progress: Any) -> None:
    os.setpgrp()
    os.dup2(2, 1)  # standard output is for the report
    multiprocessing.set_start_method("fork", force=True)

    running: list[Any] = []

    def tick(items: int) -> None:
        if torch.cuda.is_initialized():  # the host may be one batch ahead of the GPU, and no more
            running.append(torch.cuda.current_stream().record_event())
            if len(running) > 1:
                running.pop(0).synchronize()
        with progress.get_lock():
            progress[0] += items
            progress[1] += 1

    racer(tick)


class _Racer:
    """A contender that runs for ever in its own process group, and is frozen outside its turns."""

    def __init__(self, name: str, racer: Callable[[Tick], None], context: Any) -> None:
        self.name = name
        self.rates: list[float] = []
        self.peak = 0.0
        self._progress = context.Array("q", 2)
        self._process = context.Process(target=_run_racer, args=(racer, self._progress))
        self._process.start()

    def turn(self, seconds: float, ticks: int) -> float:
        """Items a second. A turn starts and ends on a batch, and takes a batch from each worker equally often."""
        progress = self._progress.get_obj()
        settled = progress[1] + 2 * torch.cuda.is_available()  # a GPU finishes its work while the host is frozen
        self.signal(signal.SIGCONT)
        while progress[1] < settled and self._process.is_alive():
            time.sleep(0.001)
        items, first = progress[:]
        started = time.perf_counter()
        while time.perf_counter() - started < seconds or progress[1] < first + ticks:
            if not self._process.is_alive():
                sys.exit(f"{self.name} failed.")
            time.sleep(max(seconds - (time.perf_counter() - started), 0.01))
        last = first + -(-(progress[1] + 1 - first) // ticks) * ticks
        while progress[1] < last and self._process.is_alive():
            time.sleep(0.002)
        self.signal(signal.SIGSTOP)
        rate = (progress[0] - items) / (time.perf_counter() - started)
        process = psutil.Process(self._process.pid)
        with suppress(psutil.NoSuchProcess):  # the compiler's helpers come and go
            tree = [process, *process.children(recursive=True)]
            self.peak = max(self.peak, sum(each.memory_full_info().pss for each in tree) / 1e6)
        return rate

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join()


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
            running.append(_Racer(name, racer, context))
            running[-1].turn(0, 2)  # start-up and compilation
            running[-1].turn(seconds / 3, warmup)
        for _ in range(rounds):
            for each in running:
                each.rates.append(each.turn(seconds, CORES))
    finally:
        for each in running:
            each.end()
    return {each.name: _figures(each.rates, peak_mb=each.peak) for each in running}


def hardware() -> dict[str, Any]:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["unknown"]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    limit = " (libraries held to AVX2, without bfloat16)" if avx2_only() else ""
    return {"cpu": processor[0] + limit, "cores": CORES, "gpu": gpu, "torch": torch.__version__}


def report(cases: Mapping[str, Figures], as_json: bool, **more: Any) -> None:
    """`ratios` is our speed over the fastest peer's. Contenders whose names start with ours are not peers."""
    ratios = {}
    for case, figures in cases.items():
        peers = [each["per_second"] for name, each in figures.items() if not name.startswith(OURS)]
        if peers and OURS in figures:
            ratios[case] = figures[OURS]["per_second"] / max(peers)
    if as_json:
        print(json.dumps({"hardware": hardware(), "cases": cases, "ratios": ratios, **more}))
        return
    print(", ".join(f"{key}: {value}" for key, value in hardware().items()))
    for case, figures in cases.items():
        print(f"\n{case}" + (f": {ratios[case]:.2f}× the fastest peer" if case in ratios else ""))
        for name, each in figures.items():
            speed = f"{each['ms']:10,.2f} ms" if "ms" in each else f"{each['per_second']:10,.0f} /s"
            line = f"  {name:<32}{speed}  spread {each['spread']:4.0%}  peak {each['peak_mb']:8,.1f} MB"
            if OURS in figures:
                line += f"  ours {figures[OURS]['per_second'] / each['per_second']:6.2f}×"
            print(line)
    for name, value in more.items():
        print(f"\n{name}: {json.dumps(value)}")


def report_scores(results: Mapping[str, Mapping[str, Any]], as_json: bool) -> None:
    show({"hardware": hardware(), **results}, as_json)
