"""What a run leaves besides its weights: the method's clusters or pictures, the bad files, and where the time went."""

from ...common.files import write_text
from ..run_folder import BAD_FILES
from ..throughput import REMEDIES, limiting_stage
from .base import Hook, listed


class Outputs(Hook):
    def on_end(self) -> None:
        run = self.run
        if run.is_main:
            run.folder.remove_outputs()
        with run.accelerator.autocast():
            scores = run.task.write_outputs(run.stepper.method, run.order, run.folder.path if run.is_main else None)
        run.say(listed(scores))
        bad_files: dict[str, str] = {}
        for found in run.hosts.all_gather(run.task.bad_files()):
            bad_files |= found
        if run.is_main:
            self._list_bad_files(bad_files)
            run.folder.update({"scores": run.folder.record["scores"] | scores, "bad_files": len(bad_files)})
            self._record_time()

    def _list_bad_files(self, reasons: dict[str, str]) -> None:
        if reasons:
            path = self.run.folder.path / BAD_FILES
            write_text(path, "".join(f"{name}: {reason}\n" for name, reason in sorted(reasons.items())))
            self.run.say(f"{len(reasons)} bad file(s) were replaced by other images. See {path}.")

    def _record_time(self) -> None:
        throughput = self.run.throughput
        limit = limiting_stage(throughput.totals())
        seconds = throughput.totals() | {"evaluation": throughput.evaluation_seconds}
        self.run.folder.update({"seconds": seconds, "limit": limit})
        self.run.say(f"The limit was the {limit} stage: {REMEDIES[limit]}.")
