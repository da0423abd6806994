"""Run the CUDA tests and the benchmarks with the Python at hand, offline, in three commands of under nine minutes.

Each check runs in a process of its own, and its result is printed and saved when it ends. The files go to the folder
in OUT, or to runs/gpu-check. Without a GPU, the same checks are rehearsed on the CPU at a tiny size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from gpu_plan import PARTS, PYTHON, ROOT, Check, Results, checks_for, table

SECONDS = 520  # for a whole command, with a margin for starting and ending
SHORTEST_CHECK = 15  # seconds, below which a check would not get past its imports
FAILURE_CHARACTERS = 1200  # that are printed; the log has the rest


def install(stage: Path, site: Path) -> None:
    """Put the staged wheels and this checkout in a folder for PYTHONPATH."""
    wheels = sorted(stage.glob("*/*.whl"))
    if not wheels:
        sys.exit(f"{stage} holds no wheels. Run `make gpu-stage` on a machine with a network, and copy it here.")
    if sys.version_info[:2] == PYTHON:  # any other Python must bring its own libraries
        options = "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, *wheels], check=True)
    (site / "viewmill").symlink_to(ROOT)


def kill_with_children(process: subprocess.Popen) -> None:
    """A benchmark's contenders and workers would keep their memory on the GPU."""
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def run_check(check: Check, seconds: float, variables: dict[str, str], log: Path) -> dict[str, Any]:
    """The outcome, with the check's figures or the end of its output. The output goes to the log as it comes."""
    if seconds < SHORTEST_CHECK:
        return {"outcome": "not run, for lack of time"}
    with log.open("a") as output, tempfile.TemporaryFile("w+") as figures:
        print(f"\n== {check.name}", file=output, flush=True)
        start = output.tell()
        command = [sys.executable, *check.command]
        stdout = figures if "--json" in command else output
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=stdout, stderr=output)
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            kill_with_children(process)
            outcome = "ran out of time"
        figures.seek(0)
        reports = [line for line in figures if line.startswith("{")]  # libraries print other lines
    if outcome == "passed" and reports:
        return {"outcome": outcome, "figures": json.loads(reports[-1])}
    printed = log.read_bytes()[start:].decode(errors="replace").strip()
    ending = printed.rpartition("\n")[2] if outcome == "passed" else printed[-FAILURE_CHARACTERS:]
    return {"outcome": outcome, "output": ending}


def summary(result: dict[str, Any]) -> str:
    figures = result.get("figures", {})
    if not figures:
        return result.get("output", "")
    if "cases" not in figures:
        return "\n".join(f"  {name}: {json.dumps(value)}" for name, value in figures.items() if name != "hardware")
    return "\n".join(
        f"  {case}; {name}: {each['per_second']:,.1f} a second, spread {each['spread']:.0%}"
        for case, contenders in figures["cases"].items()
        for name, each in contenders.items()
    )


def run_checks(checks: list[Check], deadline: float, variables: dict[str, str], out: Path) -> bool:
    """Whether all passed."""
    results: Results = {}
    for check in checks:
        started = time.monotonic()
        own_variables = variables.copy()
        if not check.needs_data:  # the tests on real files want sets that are not staged
            del own_variables["VIEWMILL_DATA"]
        result = run_check(check, min(check.seconds, deadline - started), own_variables, out / "gpu-check.log")
        seconds = round(time.monotonic() - started)
        with (out / "gpu-check.jsonl").open("a") as saved:
            print(json.dumps({"check": check.name, "seconds": seconds, **result}), file=saved)
        print(f"== {check.name}: {result['outcome']} ({seconds} s)", summary(result), sep="\n", flush=True)
        results[check.name] = result
    rows = table(results)
    with (out / "gpu-check.log").open("a") as log:
        print(rows, file=log)
    print(rows)
    return all(result["outcome"] == "passed" for result in results.values())


def main() -> None:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", type=Path)
    parser.add_argument("names", nargs="*", help=f"one of {', '.join(PARTS)}, or single checks; default: the first")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    out = Path(os.environ.get("OUT", ROOT / "runs" / "gpu-check"))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            checks = checks_for(options.names or list(PARTS)[:1], on_gpu, Path(scratch))
        except KeyError as error:
            parser.error(error.args[0])
        site = Path(scratch, "site")
        site.mkdir()
        install(options.stage, site)
        variables = os.environ | {"VIEWMILL_DATA": str(options.stage.resolve()), "PYTHONUNBUFFERED": "1"}
        variables.pop("VIEWMILL_ALL_LOADERS", None)  # DALI and FFCV are not staged
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        if on_gpu:
            print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
        else:
            print("There is no GPU. This is a rehearsal on the CPU, and its figures mean nothing.", flush=True)
            variables["TORCHDYNAMO_DISABLE"] = "1"  # compiling for the CPU would take minutes
        passed = run_checks(checks, deadline, variables, out)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
