"""The README's first command, on JPEG photos: does it train, and at how many images a second?"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import harness
from gpu_plan import ROOT

BATCHES_PER_EPOCH = 8


def main() -> None:
    parser = harness.parser(__doc__, [], "photos")
    parser.add_argument("--backbone", help="in place of the recipe's")
    options = parser.parse_args()
    photos = sorted((options.data or harness.shared_images("photos")).absolute().iterdir())
    batch_size = 256 if torch.cuda.is_available() else 4
    steps = 2 if options.quick else 100
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "photos")
        data.mkdir()
        for number in range(BATCHES_PER_EPOCH * batch_size):  # the staged photos are fewer than one batch
            (data / f"{number}.jpg").write_bytes(photos[number % len(photos)].read_bytes())
        run = Path(scratch, "run")
        command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", ROOT / "train.py"]
        command += ["--recipe=simclr-imagenet", f"--data={data}", f"--out={run}", f"--batch-size={batch_size}"]
        command += [f"--steps={steps}", f"--monitor.every={max(steps // 10, 1)}", "--loading.resident=false"]
        if options.backbone:
            command.append(f"--backbone={options.backbone}")
        subprocess.run(command, check=True, stdout=sys.stderr)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        logged = [row for row in rows if "loss" in row]
        if not (math.isfinite(logged[-1]["loss"]) and (run / "backbone.safetensors").exists()):
            sys.exit("The run ended without a finite loss and a backbone.")
    rate = statistics.median(row["samples_per_second"] for row in logged[1:])  # the first includes compilation
    figures = {"images_per_second": rate, "first_loss": logged[0]["loss"]}
    harness.report_scores({"run": figures, "last step": logged[-1]}, options.json)


if __name__ == "__main__":
    main()
