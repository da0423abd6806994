"""What `make gpu-check` runs, in which order, and the targets that it holds the results to."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTHON = (3, 12)  # that the staged wheels are for
OURS = "viewmill"
READY = f"{OURS}, ready-made views"
GRAPHED = f"{OURS}, CUDA graph"
LIGHTLY = "lightly"
LIGHTLY_COMPILED = "lightly, compiled"
ALBUMENTATIONS_COMPILED = "lightly, Albumentations, compiled"
RESNET_PEERS = [LIGHTLY, LIGHTLY_COMPILED, ALBUMENTATIONS_COMPILED]
QUEUE = "queue InfoNCE, 256x65536x128"
SINKHORN = "Sinkhorn, 4096x3000"
GRAPH_CASES = "views, graphcl", "views, gcc", "views, sgl", "training, graphcl on PROTEINS", "training, sgl"
GPU_TEST = re.compile(r"mark\.(cuda|kernels)|def \w+\([^)]*device")  # marked, or given a device by a fixture
Results = dict[str, dict[str, Any]]  # by the check's name


class Part(NamedTuple):
    groups: list[str]  # of checks, the most valuable first
    staged: list[str]  # the paths in the stage that they need


PHOTOS = "images/photos.tar"
CIFAR = "images/cifar10.tar.gz"
PARTS = {
    "train": Part(["main-job", "simclr-imagenet", "dinov2-imagenet", "simclr-cifar"], ["wheels", PHOTOS, CIFAR]),
    "kernels": Part(["tests", "colour", "losses", "swav-imagenet", "pipeline"], ["wheels", PHOTOS, "nvimagecodec"]),
    "accuracy": Part(
        ["cifar-200-epochs", "cuda-graph", "lewel", "graphs"], ["wheels", PHOTOS, CIFAR, "graphs", "interactions"]
    ),
}


class Check(NamedTuple):
    name: str
    command: list[str]  # Python's arguments
    seconds: int  # at most, so that one that hangs leaves time for the others
    needs_data: bool = True


def _groups(on_gpu: bool, scratch: Path) -> dict[str, list[Check]]:
    quick = [] if on_gpu else ["--quick"]
    tiny = [] if on_gpu else ["--quick", "--backbone", "resnet18"]

    def benchmark(name: str, seconds: int, script: str, *arguments: str) -> Check:
        return Check(name, [f"benchmarks/{script}.py", "--json", *arguments], seconds)

    def training(case: str, seconds: int, *contenders: str) -> list[Check]:
        return [
            benchmark(f"{case}: {name}", seconds, "training", "--cases", case, "--contenders", name, *tiny)
            for name in contenders
        ]

    tests = ["-m", "pytest", "-v", "--tb=short", "--continue-on-collection-errors", "-m", "kernels or cuda"]
    tests += ["--numprocesses", "auto", "--maxprocesses", "12"] if on_gpu else ["-k", "checkerboard"]
    # The other files are left out, as some import libraries that are not staged.
    tests += [str(file) for file in sorted(ROOT.glob("tests/test_*.py")) if GPU_TEST.search(file.read_text())]
    loaders = "--quick", "--cases", "originals, 2x224", "--peers", "lightly", "albumentations"
    accuracy = "--cases", "cifar-200-epochs", "--out", str(scratch / "accuracy")
    return {
        "main-job": [benchmark("main-job", 240, "gpu_main_job", *tiny)],
        "simclr-imagenet": training("simclr-imagenet", 180, OURS, READY, *RESNET_PEERS),
        "simclr-cifar": training("simclr-cifar", 120, OURS, *RESNET_PEERS),
        "dinov2-imagenet": [
            benchmark(f"dinov2-imagenet: {name}", 180, "vit_speed", "--cases", "loop", "--contenders", name)
            for name in (OURS, LIGHTLY, LIGHTLY_COMPILED)
        ],
        "tests": [Check("tests", tests, 180, needs_data=False)],
        "colour": [benchmark("colour", 60, "pipeline", "--cases", "colour chain", *quick)],
        "losses": [benchmark(case, 60, "losses", "--cases", case, *quick) for case in (QUEUE, SINKHORN)],
        "swav-imagenet": training("swav-imagenet", 240, OURS, READY, *RESNET_PEERS),
        "pipeline": [benchmark("pipeline", 120, "pipeline", *loaders)],
        "cifar-200-epochs": [benchmark("cifar-200-epochs", 500, "accuracy", *accuracy, *quick)],
        "cuda-graph": training("simclr-cifar", 120, OURS, GRAPHED),
        "lewel": [benchmark("lewel", 120, "features", "--cases", "lewel", *quick)],
        "graphs": [benchmark("graphs", 240, "text_graph_speed", "--quick", "--cases", *GRAPH_CASES)],
    }


def checks_for(names: list[str], on_gpu: bool, scratch: Path) -> list[Check]:
    """The checks of some parts or groups."""
    groups = _groups(on_gpu, scratch)
    checks = []
    for name in names:
        if name not in PARTS and name not in groups:
            raise KeyError(f"{name!r} is none of {', '.join([*PARTS, *groups])}")
        for group in PARTS[name].groups if name in PARTS else [name]:
            checks += groups[group]
    return checks


def _rates(results: Results, check: str) -> dict[str, float]:
    (contenders,) = results[check]["figures"]["cases"].values()
    return {name: figures["per_second"] for name, figures in contenders.items()}


def _training_rate(case: str, contender: str, results: Results) -> float:
    return _rates(results, f"{case}: {contender}")[contender]


def _training_ratio(case: str, contender: str, rivals: list[str], results: Results) -> float:
    fastest = max(_training_rate(case, rival, results) for rival in rivals)
    return _training_rate(case, contender, results) / fastest


def _kernel_ratio(check: str, library: str, results: Results) -> float:
    rates = _rates(results, check)
    return rates[OURS] / max(rate for name, rate in rates.items() if name.startswith(library))


def _knn(results: Results) -> float:
    return results["cifar-200-epochs"]["figures"]["cifar-200-epochs"]["knn"]


class Target(NamedTuple):
    check: str  # the row is shown if this check was asked for
    label: str
    measure: Callable[[Results], float]
    least: float
    kind: str = "target"  # only a target can be missed


def _over_lightly(case: str, least: float, rivals: list[str] = RESNET_PEERS) -> Target:
    measure = partial(_training_ratio, case, OURS, rivals)
    return Target(f"{case}: {LIGHTLY}", f"{case}: times the fastest of lightly's loops", measure, least)


def _resnet50_targets(case: str) -> list[Target]:
    share = partial(_training_ratio, case, OURS, [READY])
    return [
        _over_lightly(case, 2),
        Target(f"{case}: {READY}", f"{case}: share of ready-made views", share, 0.95),
        Target(f"{case}: {OURS}", f"{case}: images a second", partial(_training_rate, case, OURS), 2500, "aim"),
    ]


TARGETS = [
    *_resnet50_targets("simclr-imagenet"),
    *_resnet50_targets("swav-imagenet"),
    _over_lightly("dinov2-imagenet", 2, [LIGHTLY, LIGHTLY_COMPILED]),
    _over_lightly("simclr-cifar", 3),
    Target(
        f"simclr-cifar: {GRAPHED}",
        "simclr-cifar: one CUDA graph, times the default",
        partial(_training_ratio, "simclr-cifar", GRAPHED, [OURS]),
        1,
        "break-even",
    ),
    Target("cifar-200-epochs", "simclr-cifar: kNN after 200 epochs", _knn, 84.8, "lightly published"),
    Target("colour", "colour chain: times Kornia", partial(_kernel_ratio, "colour", "kornia"), 20),
    Target(QUEUE, "queue InfoNCE: times lightly", partial(_kernel_ratio, QUEUE, LIGHTLY), 3),
    Target(SINKHORN, "Sinkhorn: times lightly", partial(_kernel_ratio, SINKHORN, LIGHTLY), 3),
]


def table(results: Results) -> str:
    """Each figure beside its target. A row needs all its contenders, or a slower rival might be the one that counts."""
    lines = []
    for target in TARGETS:
        if target.check not in results:
            continue
        goal = f"{target.kind} {target.least:,g}"
        try:
            value = target.measure(results)
        except KeyError:
            lines.append(f"{target.label:<56}{'not measured':>12}  {goal}")
            continue
        verdict = ": met" if value >= target.least else ": MISSED"
        lines.append(f"{target.label:<56}{value:>12,.2f}  {goal}{verdict if target.kind == 'target' else ''}")
    return "\n".join(lines)
