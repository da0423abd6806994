"""What a run leaves besides its weights: the method's clusters or pictures, the bad files, and where the time went."""

from contextlib import nullcontext
from pathlib import Path

from ...common.files import write_text
from ..throughput import REMEDIES, limiting_stage
from .base import Hook, listed

BAD_FILES = "bad-files.txt"


class Outputs(Hook):
    def on_end(self) -> None:
        run = self.run
        bad_files: dict[str, str] = {}
        for found in run.hosts.all_gather(run.task.bad_files()):
            bad_files |= found
        with run.folder.writing_outputs() if run.is_main else nullcontext() as folder, run.accelerator.autocast():
            if folder and bad_files:
                self._list_bad_files(bad_files, folder)
            scores = run.task.write_outputs(run.stepper.method, run.order, folder)
        run.say(listed(scores))
        if run.is_main:
            run.folder.update({"scores": run.folder.record["scores"] | scores, "bad_files": len(bad_files)})
            self._record_time()

    def _list_bad_files(self, reasons: dict[str, str], folder: Path) -> None:
        write_text(folder / BAD_FILES, "".join(f"{name}: {reason}\n" for name, reason in sorted(reasons.items())))
        self.run.say(
            f"{len(reasons)} bad file(s) were replaced by other images. See {self.run.folder.path / BAD_FILES}."
        )

    def _record_time(self) -> None:
        throughput = self.run.throughput
        limit = limiting_stage(throughput.totals())
        seconds = throughput.totals() | {"evaluation": throughput.evaluation_seconds}
        self.run.folder.update({"seconds": seconds, "limit": limit})
        self.run.say(f"The limit was the {limit} stage: {REMEDIES[limit]}.")
