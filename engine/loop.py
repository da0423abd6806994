"""The training loop, for every method and every kind of data."""

import shutil
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..common.collectives import rank, ranks
from ..common.errors import UserError
from ..common.files import write_text
from ..common.progress import Progress, say
from ..methods import Method, Output, Setup
from ..models.encoders.base import WEIGHTS_FILE
from ..pipelines.order import Order
from .best import BestWeights
from .checkpoints import CheckpointWriter, read_latest
from .config import Config
from .launch import DTYPES, HostGroup, start_accelerator, stop_requests
from .monitors import Monitors
from .run_folder import RunFolder
from .step import Stepper, section
from .tasks import find_task
from .throughput import REMEDIES, Throughput, limiting_stage

MOST_SKIPPED_IN_A_ROW = 50
SCRATCH = ".scratch"  # in the run folder, until the run is finished


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and has saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class Training:
    def __init__(self, config: Config, method_class: type[Method], network: nn.Module | None = None) -> None:
        if not config.data or config.out is None:
            raise UserError(f"{'--out' if config.data else '--data'} is required.")
        self.config, self.out = config, config.out.expanduser()
        self._method_class, self._evaluating_seconds = method_class, 0.0
        self.accelerator, self.precision = start_accelerator(config)
        self.device, self.first, self.hosts = self.accelerator.device, rank() == 0, HostGroup()
        torch.manual_seed(config.seed)
        self.task = find_task(method_class.domain)(config, self.device, DTYPES[self.precision], network)
        self.order = Order(self.task.samples, config.batch_size, config.seed, rank(), ranks())
        self.steps = config.total_steps(self.order.steps_per_epoch)
        self.method = self._build_method()
        self.folder = RunFolder(self.out)
        self._scored_every = (
            (config.best.every or self.order.steps_per_epoch) if config.val and config.best.score else 0
        )
        self._final_scores: dict[str, float] | None = None
        self.best = BestWeights(self.out, config.best, self._scored_every, self.task.encoder)

    def _build_method(self) -> Method:
        config, backbone = self.config, self.task.backbone
        if 2 * config.chunks > len(self.order.places):
            raise UserError(
                f"Each process has {len(self.order.places)} samples a step, too few for {config.chunks} chunk(s)."
            )
        sweep = partial(self.task.sweep, self.order)
        setup = Setup(
            self.task.samples, config.batch_size, self.steps, self.task.views, sweep, self.task.labels, self.task.facts
        )
        return self._method_class(config.method, backbone, setup)

    def say(self, message: str) -> None:
        if self.first and message:
            say(message)

    def run(self) -> None:
        with ExitStack() as held:
            if self._admit(held):
                self.say(f"{self.out} is a finished run of these settings. It is left as it is.")
                return
            choice = self.task.open_loader(self.out / SCRATCH)
            self.stepper = Stepper(self.method, self.config, self.device, self.accelerator)
            self.monitors = Monitors(self.method, self.task.labels, self.config.monitor, self.device)
            self.writer = CheckpointWriter(self.out, self.config.checkpoint)
            start = self._resume()
            hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
            if self.first:
                self.folder.begin(
                    start, {"loader": choice, "device": hardware, "ranks": ranks(), "precision": self.precision}
                )
            self.say(f"{self.task.describe()}\nLoader: {choice}")
            self.say(
                f"{type(self.method).__name__} on {ranks()} × {hardware}, "
                f"{self.precision}, global batch {self.config.batch_size}"
            )
            self.say(self.method.describe())
            self._train(start)
            self._finish()

    def _admit(self, held: ExitStack) -> bool:
        """Lock and check the folder. True if its run is finished. A refusal ends every rank."""
        verdict: bool | str = False
        if self.first:
            try:
                held.enter_context(self.folder)
                settings = self.config.model_dump(mode="json")
                data = {"samples": self.task.samples, "fingerprint": self.task.fingerprint()}
                self.folder.admit(settings, data)
                self.folder.record |= {
                    "settings": settings,
                    "data": data,
                    "steps": self.steps,
                    "directory": str(Path.cwd()),
                }
                verdict = self.folder.is_finished
            except UserError as error:
                verdict = str(error)
        verdict = self.hosts.collect(verdict)[0]
        if isinstance(verdict, str):
            raise UserError(verdict)
        return verdict

    def _resume(self) -> int:
        tensors, description = read_latest(self.out) or ({}, {"step": 0})
        if len(set(self.hosts.collect(description["step"]))) > 1:
            raise UserError(f"The machines see different checkpoints in {self.out}. Put it on a shared file system.")
        if tensors:
            self.stepper.restore(tensors, description)
            if self.monitors.probe is not None and (probe := section(tensors, "probe/")):
                self.monitors.probe.load_state_dict(probe)
            self.best.resume()
            self.say(f"Resuming from step {description['step']:,}.")
        elif self.first:
            self.best.discard()
        self._earlier_seconds = description.get("seconds", {})
        return description["step"]

    def _train(self, start: int) -> None:
        monitor = self.config.monitor
        every = monitor.every or min(max(self.steps // 100, 1), 50)
        evaluations = {self.steps * part // monitor.evaluations for part in range(1, monitor.evaluations)}
        if self.steps < monitor.evaluations * self.order.steps_per_epoch:
            evaluations = set()  # they would take longer than the training between them
        if self._scored_every:
            evaluations = {*range(self._scored_every, self.steps, self._scored_every), self.steps}
        if start == 0 and self.task.backbone.pretrained and monitor.evaluations:
            scores = self._evaluate(0)
            if self.first:
                self.folder.update({"starting_scores": scores})
        self.throughput = Throughput(self.task.stage_seconds, self.config.batch_size)
        self.throughput.totals.update(self._earlier_seconds)
        self._healthy = start, float(self.stepper.skipped)
        batches = self.throughput.timed(self.task.batches(self.order, range(start, self.steps)))

        with stop_requests() as request, Progress("step", self.steps, start, self.first) as self.progress:
            for done, batch in enumerate(batches, start + 1):
                output = self.stepper(batch, done - 1)
                self.monitors.observe(batch)
                if done == 1 and self.first:
                    self.task.show(batch, self.folder.board)
                if done % every == 0 or done in evaluations or done in (start + 1, self.steps):
                    self._log(done, output, announce=done in (start + 1, self.steps))
                    if done in evaluations:
                        self._score(done)
                    self.throughput.restart()
                stop, due = self.hosts.highest(request.signal, self.first and self.writer.is_due(done))
                if stop or due or done == self.steps:
                    self._save(done)
                if stop:
                    self._wait_for_save()
                    self.say(f"Stopped and saved at step {done:,}. Repeat the command to resume.")
                    raise Interrupted(stop)
                if done == self.steps:
                    break

    def _log(self, done: int, output: Output, announce: bool) -> None:
        values: dict[str, Any] = self.monitors.read(done, output) | {
            "lr": self.stepper.rate,
            "skipped": int(self.stepper.skipped),
        }
        values |= self.throughput.read() | {"epoch": done / self.order.steps_per_epoch}
        values |= self.task.read_method(self.method)
        if self.first:
            self.folder.log(done, values)
        self.say(values.get("alarm", ""))
        loss = "non-finite" if values["loss"] is None else f"{values['loss']:.3f}"
        rate = f"{values['samples_per_second']:,.0f} {self.task.unit}/s"
        self.progress.update(done, f"loss {loss}  {rate}  {values['data_wait']:.0%} waiting for data", announce)
        self._check_progress(done, values["skipped"])

    def _score(self, done: int) -> None:
        scores = self._evaluate(done)
        self._final_scores = scores if done == self.steps else None
        if self._scored_every and self.hosts.highest(self.first and self.best.offer(done, self.steps, scores))[0]:
            self.say(f"Stopping, as {self.config.best.score} has not risen since step {self.best.step:,}.")
            self.steps, self._final_scores = done, scores

    def _check_progress(self, done: int, skipped: int) -> None:
        since, skipped_then = self._healthy
        if skipped - skipped_then < done - since:
            self._healthy = done, skipped
        elif done - since >= min(MOST_SKIPPED_IN_A_ROW, self.steps):
            raise UserError(
                f"Every step since step {since} had a non-finite gradient. Lower optimiser.lr, or use --precision fp32."
            )

    def _evaluate(self, done: int) -> dict[str, float]:
        started, last = time.perf_counter(), done == self.steps
        samples = self.config.monitor.samples * (10 if last else 1)
        scores = self.task.evaluate(samples, self.folder.board if self.first and last else None)
        self._evaluating_seconds += time.perf_counter() - started
        if scores and self.first:
            say(f"Step {done:,}: {_listed(scores)}")
            self.folder.add_scores(done, scores)
        return scores

    def _save(self, done: int) -> None:
        if self.first:
            tensors, values = self.stepper.state()
            if self.monitors.probe is not None:
                tensors |= {f"probe/{name}": value for name, value in self.monitors.probe.state_dict().items()}
            self.writer.save(
                done,
                tensors,
                values | {"seconds": dict(self.throughput.totals), "encoder": self.task.encoder.description()},
            )

    def _wait_for_save(self) -> None:
        self.writer.wait()
        self.hosts.highest(0)  # a launcher kills the other ranks as soon as one exits

    def _finish(self) -> None:
        self._wait_for_save()
        bad: dict[str, Any] = {
            name: why for found in self.hosts.collect(self.task.bad_files()) for name, why in found.items()
        }
        if self._final_scores is None and self.config.monitor.evaluations:
            self._final_scores = self._evaluate(self.steps)
        scores = self.best.scores or self._final_scores or {}
        with self.accelerator.autocast():
            outputs = self.task.write_outputs(self.method, self.order, self.out if self.first else None)
        self.say(_listed(outputs))
        if self.first:
            if bad:
                write_text(self.out / "bad-files.txt", "".join(f"{name}: {why}\n" for name, why in sorted(bad.items())))
                say(f"{len(bad)} bad file(s) were replaced by other images. See {self.out / 'bad-files.txt'}.")
            limit = limiting_stage(self.throughput.totals)
            seconds = {**self.throughput.totals, "evaluation": self._evaluating_seconds}
            self.folder.update({"seconds": seconds, "limit": limit, "bad_files": len(bad), "scores": scores | outputs})
            shutil.rmtree(self.out / SCRATCH, ignore_errors=True)
            if self.best.scores:
                self.best.restore()
                self.folder.update({"best_step": self.best.step})
                say(f"The weights of step {self.best.step:,} are kept: {_listed(scores)}")
            elif self._scored_every:
                say(f"--val gives no score named {self.config.best.score}, so the last weights are kept.")
            self.task.encoder.save(self.out / WEIGHTS_FILE)
            self.best.discard()
            say(f"The limit was the {limit} stage: {REMEDIES[limit]}.\nThe backbone is in {self.out / WEIGHTS_FILE}.")
        self.hosts.highest(0)


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
