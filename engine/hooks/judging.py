"""The verdict on a run that had somewhere to start from, or a teacher. A worse result gives way to the start."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...common.tensor_files import is_own_tensor_file, read_tensors
from ...evaluation.features import Ids, Labelled, embed
from ...evaluation.hits import Hits, knn_hits
from ...evaluation.verdict import Comparison, Verdict, compare
from ...methods.parts.targets import load_teacher
from ...models.encoders.base import WEIGHTS_FILE, load_strictly
from ...models.encoders.images import ImageEncoder, starting_weights
from ...pipelines.images.sources import Source
from ..run_record import earlier_run, earlier_weights
from ..tasks.images import ImageTask
from .base import Hook, Run
from .scoring import END_SAMPLES_FACTOR

TRAINED_FILE = "trained.safetensors"  # what training made, where the start is handed over instead
NO_LABELS = (
    "Verdict: without labels, viewmill cannot know whether the result is better than its start. Five labelled images "
    "of each class would show a large change, and a few hundred in all a small one. Give them with --val, or use "
    "`viewmill compare` later."
)
NOT_BY_KNN = (
    "Verdict: none, as kNN means little for {method}, whose frozen features are weak. Compare the result with its "
    "start by `viewmill eval finetune`."
)


class Judging(Hook):
    """Built before a checkpoint is restored, while the network still has its starting weights."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        task = run.task
        assert isinstance(task, ImageTask)
        self._task = task
        self._start_hits: Hits | None = None
        self._start_name = starting_weights(run.config.weights, run.config.backbone)
        self._start_weights: dict[str, Tensor] = {}
        first_step = run.config.request.first_step
        record = earlier_run(run.folder.path)
        if first_step:
            earlier = earlier_weights(run.folder.path, first_step)
            self._start_name = earlier.name
            self._start_weights, _ = read_tensors(earlier)
        elif record is not None and record.request is None:  # a run of version 0.1.0 is rebuilt from its checkpoint
            self._start_name = None
        elif self._start_name:
            state = task.backbone.net.state_dict()
            self._start_weights = {name: value.to("cpu", copy=True) for name, value in state.items()}
        self._teacher_name: str | None = getattr(run.config.method, "teacher", None)

    def on_start(self) -> None:
        """The references are scored first, so that a run with a time limit knows what is left for training."""
        if self.run.step not in self.run.scores or self._task.scorer.pair is None:
            return
        if self._start_name:
            self._start_hits = self._hits(self._start_encoder()) if self.run.step else self._latest_hits()
        _ = self._teacher_hits

    def on_end(self) -> None:
        run = self.run
        method = run.stepper.method
        if method.needs_finetuning:
            verdict = Verdict(summary=NOT_BY_KNN.format(method=type(method).__name__))
        elif not (self._start_name or self._teacher_name):
            return
        else:
            verdict = Verdict(summary=NO_LABELS) if self._task.scorer.pair is None else self._judge()
        if verdict.kept == "start":
            self._hand_over_start()
        run.say(verdict.summary)
        if run.is_main:
            run.folder.update({"verdict": verdict.model_dump()})

    def _judge(self) -> Verdict:
        trained = self._hits(self._task.encoder) if self.run.best_every else self._latest_hits()
        verdict = Verdict(summary="")
        sentences = []
        objection = None
        if self._start_name:
            start = self._start_hits or self._hits(self._start_encoder())
            verdict.start = compare(self._start_name, trained.for_report, start.for_report)
            sentences.append(f"The trained weights are {verdict.start.describe('the start')}.")
            objection = _objection(trained, start, verdict.start)
        if self._teacher_name and self._teacher_hits:
            verdict.teacher = compare(self._teacher_name, trained.for_report, self._teacher_hits.for_report)
            sentences.append(f"They are {verdict.teacher.describe('the teacher')}.")
        if objection:
            verdict.kept = "start"
            sentences.append(
                f"{objection}, so {WEIGHTS_FILE} holds the start. The trained weights are in {TRAINED_FILE}."
            )
        verdict.summary = "Verdict: " + "\n".join(sentences)
        return verdict

    def _hand_over_start(self) -> None:
        run = self.run
        encoder = self._task.encoder
        if run.is_main:
            encoder.save(run.folder.path / TRAINED_FILE, is_own_tensor_file)
        load_strictly(encoder.backbone.net, self._start_weights, self._start_name)
        if run.is_main:
            encoder.save(run.folder.path / WEIGHTS_FILE, is_own_tensor_file)
            run.folder.update({"scores": run.folder.record.get("starting_scores", {})})

    def _start_encoder(self) -> ImageEncoder:
        encoder = replace(self._task.encoder, backbone=copy.deepcopy(self._task.backbone))
        load_strictly(encoder.backbone.net, self._start_weights, self._start_name)
        return encoder

    @cached_property
    def _teacher_hits(self) -> Hits | None:
        if not self._teacher_name:
            return None
        own = self._task.encoder.preprocessing
        teacher = load_teacher(self._teacher_name, own, own.size)
        teacher.preprocessing = replace(teacher.preprocessing, centre_share=own.centre_share)
        return self._hits(teacher, self.run.accelerator.autocast)  # float32 would take a CPU three times as long

    def _hits(self, encoder: ImageEncoder, precision: Callable[[], AbstractContextManager[None]] = nullcontext) -> Hits:
        """On the images that the run is scored on."""
        pair = self._task.scorer.pair
        assert pair is not None
        device = self._task.device
        sides = pair.sides(self._task.encoder, device, END_SAMPLES_FACTOR * self.run.config.monitor.samples)

        def labelled(source: Source, ids: Ids, labels: NDArray[np.int32]) -> Labelled:
            with precision():
                readable, features = embed(encoder, source, device, ids)
            return Labelled(features, torch.tensor(labels, dtype=torch.long, device=device)[readable])

        bank = labelled(pair.train, sides.bank, pair.train.labels)
        val = labelled(pair.val, sides.val, pair.val_labels)
        return knn_hits(bank, val, self._task.encoder.knn_temperature)

    def _latest_hits(self) -> Hits:
        """From the features that scoring has just made."""
        latest = self._task.scorer.latest
        assert latest is not None
        return knn_hits(*latest, self._task.encoder.knn_temperature)


def _objection(trained: Hits, start: Hits, reported: Comparison) -> str | None:
    """To the trained weights. Images that are not reported on decide; the reported ones can only veto."""
    right = int(trained.for_choice.sum())
    right_at_start = int(start.for_choice.sum())
    if right < right_at_start:
        return f"Of {len(start.for_choice):,} other images, they get {right:,} right and the start {right_at_start:,}"
    return "They are worse than the start" if reported.outcome == "worse" else None
