"""Keeping the weights that scored best on the validation set, and stopping once the score no longer rises."""

import math
from typing import Any

from ...common.tensor_files import DamagedFile, is_own_tensor_file, read_tensors, write_tensors
from ...methods import Output
from ...models.encoders.base import WEIGHTS_FILE, load_strictly
from ...pipelines.batch import Batch
from ..checkpoints import Checkpoint
from ..run_record import BEST_FILE
from .base import Hook, Run, listed


class BestWeights(Hook):
    """Rank 0 decides. All the state is in one file, which stays until the run is finished."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._path = run.folder.path / BEST_FILE
        self._step = 0
        self._scores: dict[str, float] = {}

    def restore(self, checkpoint: Checkpoint) -> None:
        if not (self.run.is_main and self._path.exists()):
            return
        try:
            _, description = read_tensors(self._path)
        except DamagedFile as error:
            self.run.say(f"{error} The best weights will be chosen among the steps to come.")
        else:
            self._step = description["best_step"]
            self._scores = description["scores"]

    def after_step(self, batch: Batch[Any], output: Output) -> None:
        run = self.run
        if not (run.best_every and run.is_scoring_step):
            return
        self._keep_if_best()
        if run.hosts.all_reduce_max(self._has_stalled(run.best_every))[0]:
            run.say(f"Stopping, as {run.config.best.score} has not risen since step {self._step:,}.")
            run.last_step = run.step

    def _keep_if_best(self) -> None:
        run = self.run
        name = run.config.best.score or ""
        scores = run.scores[run.step]
        if run.is_main and scores.get(name, -math.inf) > self._scores.get(name, -math.inf):
            self._step = run.step
            self._scores = scores
            description = {"best_step": run.step, "scores": scores, "encoder": run.task.encoder.description()}
            write_tensors(self._path, run.task.backbone.net.state_dict(), description, is_own_tensor_file)

    def _has_stalled(self, every: int) -> bool:
        settings = self.run.config.best
        if not self._scores or settings.patience is None or self.run.step < settings.earliest * self.run.last_step:
            return False
        return self.run.step - self._step >= settings.patience * every

    def on_end(self) -> None:
        run = self.run
        if not (run.best_every and run.is_main):
            return
        self._keep_if_best()
        if not self._scores:
            run.say(f"--val gives no score named {run.config.best.score}, so the last weights are kept.")
            return
        tensors, _ = read_tensors(self._path)
        load_strictly(run.task.backbone.net, tensors, self._path)
        run.task.encoder.save(run.folder.path / WEIGHTS_FILE, is_own_tensor_file)
        run.folder.update({"best_step": self._step, "scores": run.folder.record["scores"] | self._scores})
        run.say(f"The weights of step {self._step:,} are kept: {listed(self._scores)}")
