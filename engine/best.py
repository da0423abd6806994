"""Keeping the weights that scored best on the validation set, and stopping once the score no longer rises."""

import math
from pathlib import Path

from pydantic import PositiveInt

from ..common.settings import Settings, Share
from ..common.tensor_files import read_tensors, write_tensors
from ..models.encoders.base import Encoder, load_strictly

BEST_FILE = "best.safetensors"  # until the run is finished


class Selecting(Settings):
    """Applies to a run that has --val."""

    score: str | None = None  # the run's backbone is the one with the highest of this score; default: the last
    every: PositiveInt | None = None  # steps between scorings; default: an epoch
    patience: PositiveInt | None = None  # stop after this many scorings without a better one
    earliest: Share = 0.0  # of the run, before which it never stops; some scores fall before they rise


class BestWeights:
    """Used by the first rank alone. All its state is in its file, so it resumes with the run."""

    def __init__(self, run: Path, settings: Selecting, every: int, encoder: Encoder) -> None:
        self._path, self._settings, self._every, self._encoder = run / BEST_FILE, settings, every, encoder
        self.step, self.scores = 0, dict[str, float]()

    def resume(self) -> None:
        if self._path.exists():
            description = read_tensors(self._path, prefix=None)[1]
            self.step, self.scores = description["best_step"], description["scores"]

    def offer(self, step: int, steps: int, scores: dict[str, float]) -> bool:
        """True if the run should stop."""
        name = self._settings.score or ""
        if scores.get(name, -math.inf) > self.scores.get(name, -math.inf):
            self.step, self.scores = step, scores
            description = {"best_step": step, "scores": scores, "encoder": self._encoder.description()}
            write_tensors(self._path, self._encoder.backbone.net.state_dict(), description)
        stalled = step - self.step >= (self._settings.patience or math.inf) * self._every
        return stalled and bool(self.scores) and step >= self._settings.earliest * steps

    def restore(self) -> None:
        load_strictly(self._encoder.backbone.net, read_tensors(self._path)[0], self._path)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
