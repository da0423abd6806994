"""Run the CUDA tests and the benchmarks with the Python at hand, offline, within eight minutes.

Without a GPU, the same steps run on the CPU. Results go to the folder in OUT, or to runs/gpu-check.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470
PARTS = {
    "all": {
        "tests": ["-m", "pytest", "-q", "-m", "kernels or cuda", "--numprocesses", "auto", "--maxprocesses", "8"],
        "pipeline": ["benchmarks/pipeline.py", "--quick", "--json"],
        "losses": ["benchmarks/losses.py", "--quick", "--json"],
        "training": ["benchmarks/training.py", "--quick", "--json"],
    },
    "losses": {"losses-compiled": ["benchmarks/losses.py", "--json"]},
    "pipeline": {"pipeline-whole": ["benchmarks/pipeline.py", "--json"]},
    **{
        case: {case: ["benchmarks/training.py", "--json", "--cases", case]}
        for case in ("simclr-cifar", "simclr-imagenet", "swav-imagenet")
    },
}


def run_step(arguments: list[str], variables: dict[str, str], log: Path, seconds: float) -> str:
    with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as errors:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, stdout=out, stderr=errors)
        try:
            return "failed" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # lets a benchmark end the processes that it has frozen
            process.wait()
            return "ran out of time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", type=Path)
    parser.add_argument("part", nargs="?", choices=list(PARTS), default="all")
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    if not (wheels := sorted(options.stage.glob("wheels/*.whl"))):
        sys.exit(
            f"{options.stage} holds no wheels. Run `make gpu-stage` on a machine with a network, and copy it here."
        )
    results = Path(os.environ.get("OUT", ROOT / "runs" / "gpu-check"))
    results.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as site:
        for wheel in wheels:  # one at a time: a wheel for another Python fails, and this Python's own copy is used
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site, wheel],
                capture_output=True,
            )
        Path(site, "viewmill").symlink_to(ROOT)
        variables = {name: value for name, value in os.environ.items() if name != "VIEWMILL_DATA"} | {
            "PYTHONPATH": site,
            "TMPDIR": site,
        }
        outcomes = {}
        for name, arguments in PARTS[options.part].items():
            data = {} if name == "tests" else {"VIEWMILL_DATA": str(options.stage.resolve())}
            outcomes[name] = run_step(arguments, variables | data, results / name, deadline - time.monotonic())
            tail = (results / name).with_suffix(".out").read_text() + (
                "" if outcomes[name] == "passed" else (results / name).with_suffix(".err").read_text()
            )
            print(f"== {name}: {outcomes[name]}\n{tail[-2500:]}", flush=True)
    sys.exit(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()
