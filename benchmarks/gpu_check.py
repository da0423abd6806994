"""Run the CUDA tests and the benchmarks with the Python at hand, offline. Each part takes under eight minutes.

Without a GPU, the same steps run on the CPU, at a small size. The log goes to the folder in OUT, or to runs/gpu-check.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470
GRAPH_CASES = "views, graphcl", "views, gcc", "views, sgl", "training, graphcl on PROTEINS", "training, sgl"
PARTS = {
    "tests": ["-m", "pytest", "-q", "-m", "kernels or cuda", "--numprocesses", "auto", "--maxprocesses", "12"],
    "colour": ["benchmarks/pipeline.py", "--cases", "colour chain"],
    "losses": ["benchmarks/losses.py"],
    "pipeline": ["benchmarks/pipeline.py", "--quick", "--cases", "originals, 2x224"],
    **{
        case: ["benchmarks/training.py", "--cases", case]
        for case in ("simclr-cifar", "simclr-imagenet", "swav-imagenet")
    },
    "lewel": ["benchmarks/features.py", "--cases", "lewel"],
    "graphs": ["benchmarks/text_graph_speed.py", "--quick", "--cases", *GRAPH_CASES],
    "cifar-200-epochs": ["benchmarks/accuracy.py", "--cases", "cifar-200-epochs"],
}
USUAL_PARTS = ["tests", "colour", "losses"]


def install(stage: Path) -> Path:
    """Put the staged wheels and this checkout in a folder for PYTHONPATH, once."""
    site = Path(tempfile.gettempdir(), f"viewmill-site-{os.getuid()}")
    if not (wheels := sorted(stage.glob("wheels/*.whl"))):
        sys.exit(f"{stage} holds no wheels. Run `make gpu-stage` on a machine with a network, and copy it here.")
    if not site.exists() and sys.version_info[:2] == (3, 12):  # any other Python must bring its own libraries
        options = "--quiet", "--no-index", "--no-deps", "--no-compile"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, *wheels], check=True)
    site.mkdir(exist_ok=True)
    (site / "viewmill").unlink(missing_ok=True)
    (site / "viewmill").symlink_to(ROOT)
    return site


def run_part(name: str, variables: dict[str, str]) -> tuple[str, str]:
    """The outcome, and what was printed: errors first."""
    small = [] if name == "tests" or torch.cuda.is_available() else ["--quick"]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, *PARTS[name], *small]
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=out, stderr=errors)
        try:
            outcome = "failed" if process.wait(SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # lets a benchmark end the processes that it has frozen
            process.wait()
            outcome = "ran out of time"
        out.seek(0), errors.seek(0)
        return outcome, errors.read() + out.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", type=Path)
    parser.add_argument(
        "parts", nargs="*", choices=[*PARTS, []], metavar="PART", help=f"of {list(PARTS)}; default: {USUAL_PARTS}"
    )
    options, failed = parser.parse_args(), False
    results = Path(os.environ.get("OUT", ROOT / "runs" / "gpu-check"))
    results.mkdir(parents=True, exist_ok=True)
    variables = {name: value for name, value in os.environ.items() if name != "VIEWMILL_DATA"}
    variables["PYTHONPATH"] = str(install(options.stage))
    for name in options.parts or USUAL_PARTS:
        started, data = time.monotonic(), {} if name == "tests" else {"VIEWMILL_DATA": str(options.stage.resolve())}
        outcome, printed = run_part(name, variables | data)
        heading = f"== {name}: {outcome} in {time.monotonic() - started:.0f} s"
        with (results / "gpu-check.log").open("a") as log:
            print(heading, printed, sep="\n", file=log)
        print(heading, printed[-2500:], sep="\n", flush=True)
        failed |= outcome != "passed"
    sys.exit(failed)


if __name__ == "__main__":
    main()
