"""Scores on held-out data: before the first step, during the run and after it."""

from typing import Any

from ...methods import Output
from ...pipelines.batch import Batch
from .base import Hook, listed

END_SAMPLES_FACTOR = 10  # the scores before and after training are taken on more samples, and on the same ones


class Scoring(Hook):
    def on_start(self) -> None:
        run = self.run
        request = run.config.request
        has_start = run.task.backbone.pretrained or request.first_step > 0
        # A run with a time limit must know how long its last scoring will take.
        if run.step == request.first_step and run.config.monitor.evaluations and (has_start or request.minutes):
            self._score()
            if run.is_main:
                run.folder.update({"starting_scores": run.scores[run.step]})

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        if self.run.is_scoring_step:
            self._score()

    def on_end(self) -> None:
        run = self.run
        if run.step not in run.scores and (run.config.monitor.evaluations or run.best_every):
            self._score()
        if run.is_main:
            run.folder.update({"scores": run.scores.get(run.step, {})})

    def _score(self) -> None:
        run = self.run
        is_final = run.step == run.last_step
        samples = run.config.monitor.samples * (
            END_SAMPLES_FACTOR if is_final or run.step == run.config.request.first_step else 1
        )
        board = run.folder.board if run.is_main and is_final else None
        with run.throughput.evaluating():
            scores = run.task.evaluate(samples, board)
        run.scores[run.step] = scores
        if scores and run.is_main:
            run.say(f"Step {run.step:,}: {listed(scores)}")
            run.folder.add_scores(run.step, scores)
