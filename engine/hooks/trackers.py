"""--log-with: the metrics also go to Accelerate's trackers, such as MLflow or Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers

from ...common.errors import UserError
from ..recipes import flattened
from .base import Hook, Run

PROJECT = "viewmill"
RUN_NAME_KEYWORDS = {"mlflow": "run_name", "wandb": "name", "trackio": "name"}


def require_trackers(names: tuple[str, ...]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"--log-with cannot be {name!r}. Accelerate has {', '.join(sorted(LOGGER_TYPE_TO_CLASS))}.")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"--log-with {name} needs its library. Install it with: pip install {name}")


class Trackers(Hook):
    """A tracker that cannot start stops the run before its first step. One that fails later costs only its own log."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trackers: list[GeneralTracker] = []

    def on_start(self) -> None:
        if not self.run.is_main:
            return
        for name in dict.fromkeys(self.run.config.log_with):
            try:
                self._start(name)
            except Exception as error:  # each library has its own
                raise UserError(f"--log-with {name} cannot start: {error}") from error
        self.run.folder.listeners.append(self._log)

    def _start(self, name: str) -> None:
        folder = self.run.folder
        kind = LOGGER_TYPE_TO_CLASS[name]
        options = {RUN_NAME_KEYWORDS[name]: folder.path.resolve().name} if name in RUN_NAME_KEYWORDS else {}
        if kind.requires_logging_directory:
            options["logging_dir"] = str(folder.path / name)
        tracker = kind(PROJECT, **options)
        tracker.start()
        self._trackers.append(tracker)
        settings = flattened(folder.record["settings"])
        tracker.store_init_configuration({key: _plain(value) for key, value in settings.items()})

    def _log(self, step: int, values: dict[str, float]) -> None:
        for tracker in list(self._trackers):
            with self._surviving(tracker):
                tracker.log(values, step=step)

    @contextmanager
    def _surviving(self, tracker: GeneralTracker) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._trackers.remove(tracker)
            self.run.say(f"Logging to {tracker.name} has failed, and the run goes on without it: {error}")

    def close(self) -> None:
        for tracker in list(self._trackers):
            with self._surviving(tracker):
                tracker.finish()


def _plain(value: object) -> int | float | str:
    return value if isinstance(value, int | float | str) else str(value)
