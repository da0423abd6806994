"""Trains the Lightning example on two ranks, straight through and stopped mid-epoch. For `test_own_loop.py`."""

import os
import runpy
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

from support import ROOT
from viewmill import api

SimCLR = runpy.run_path(str(ROOT / "examples/lightning_lightly.py"))["SimCLR"]


class Recorder(pl.Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append((batch.ids, torch.stack(batch.views, 1)))


def fit(data, out, resume_from=None):
    loader = api.Loader(data, "simclr-cifar", batch_size=8, image_size=8)  # before the process group exists
    model = SimCLR()
    model.backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 512))
    recorder = Recorder()
    saver = pl.callbacks.ModelCheckpoint(out, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=3, callbacks=[recorder, saver], **options).fit(model, loader, ckpt_path=resume_from)
    return recorder.batches


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    runs = {0: fit(data, out / "straight")}
    for step in (4, 6):
        runs[step] = fit(data, out / f"from{step}", out / f"straight/step={step}.ckpt")
    torch.save(runs, out / f"rank{os.environ['RANK']}.pt")
