"""The training loop, for every method and every kind of data. All but the stepping is done by hooks."""

import copy
import tempfile
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import nn

from ..common.collectives import rank, ranks
from ..common.devices import device_name
from ..common.errors import UserError
from ..common.memory import is_out_of_memory
from ..methods import Method, Setup
from ..models.backbone import Backbone
from ..models.encoders.base import WEIGHTS_FILE, described_by
from ..pipelines.order import Order
from .admission import admit
from .checkpoints import Checkpoint, read_latest
from .config import Config
from .extending import fitted_to
from .hooks.base import Hook, Run
from .hooks.best import BestWeights
from .hooks.deadline import Deadline
from .hooks.divergence import DivergenceCheck
from .hooks.forecast import Forecast
from .hooks.logging import Logging
from .hooks.outputs import Outputs
from .hooks.profiling import Profiling
from .hooks.saving import Checkpointing, FinalWeights
from .hooks.scoring import Scoring
from .hooks.trackers import Trackers, require_trackers
from .launch import DTYPES, HostGroup, start_accelerator
from .run_folder import RunFolder
from .sizing import follow_plan, out_of_memory, plan_run, should_halve_batch
from .step import Stepper
from .tasks import find_task
from .throughput import Throughput


class Training:
    """Making one checks the inputs and builds the model. Nothing is written before `run`."""

    def __init__(self, config: Config, method_class: type[Method], network: nn.Module | None = None) -> None:
        if not config.data:
            raise UserError("--data is required.")
        require_trackers(config.log_with)
        self._trial_folder = tempfile.TemporaryDirectory() if config.dry_run else None
        out = self._trial_folder.name if self._trial_folder else config.out
        if out is None:
            raise UserError("--out is required.")
        self.folder = RunFolder(Path(out).expanduser())
        self.accelerator, self.precision = start_accelerator(config)
        self.hosts = HostGroup()
        torch.manual_seed(config.seed)
        network = copy.deepcopy(network) if config.dry_run else network
        self.task = find_task(method_class.domain)(config, self.accelerator.device, DTYPES[self.precision], network)
        self._backbone = self.task.backbone
        self._method_class = method_class
        self._network = network
        self._hooks: list[Hook] = []
        self.config, self.order, self.method = self._assemble(config)

    def _assemble(self, config: Config) -> tuple[Config, Order, Method]:
        """Build the method for this batch size, and point the task at the network that it exports."""
        task = self.task
        task.config = config
        order = Order(task.samples, config.batch_size, config.seed, rank(), ranks())
        if 2 * (config.chunks or 1) > len(order.places):
            raise UserError(
                f"Each process has {len(order.places)} samples a step, too few for {config.chunks or 1} chunk(s)."
            )
        steps = config.total_steps(order.steps_per_epoch)
        if steps <= config.request.first_step:
            raise UserError(
                f"{config.out} has taken {config.request.first_step:,} steps. Ask for more to train it further."
            )
        sweep = partial(task.sweep, order)
        setup = Setup(
            task.samples,
            config.batch_size,
            steps,
            task.views,
            sweep,
            task.labels,
            task.encoder,
            config.request.first_step,
        )
        method = self._method_class(config.method, self._backbone, setup)
        task.check_method(method)
        task.encoder.backbone = cast(Backbone, method.get_submodule(method.exported))
        return config, order, method

    def _fit_to_memory(self, is_resumed: bool) -> str:
        """Settle the batch size and the chunks, and describe them."""
        asked = self.config.batch_size
        earlier_chunks = self.hosts.all_gather(self.folder.record.get("chunks") if is_resumed else None)[0]
        plan = plan_run(self.task, self.order, self.method, self.hosts, earlier_chunks)
        while plan and not is_resumed and should_halve_batch(plan, self.config):
            halved = self.config.model_copy(update={"batch_size": self.config.batch_size // 2})
            self.config, self.order, self.method = self._assemble(halved)
            plan = plan_run(self.task, self.order, self.method, self.hosts, None)
        if plan is None:
            return ""
        description = follow_plan(plan, self.task, self.method)
        self.config = self.config.model_copy(update={"chunks": plan.chunks})
        if self.config.batch_size < asked:
            self.folder.record.get("settings", {})["batch_size"] = self.config.batch_size
            return f"The recipe's batch of {asked:,} does not fit in memory, so it was lowered.\n{description}"
        return description

    def build_hooks(self, run: Run) -> list[Hook]:
        """In the order in which they are called."""
        if self.config.dry_run:
            return [Logging(run), Forecast(run)]
        config = self.config
        hooks: list[Hook] = [Trackers(run)] if config.log_with else []
        hooks.append(Logging(run))
        if not config.request.minutes:
            hooks.append(Forecast(run))
        if config.monitor.profile:
            hooks.append(Profiling(run))
        hooks += [DivergenceCheck(run), FinalWeights(run), Scoring(run), Outputs(run), BestWeights(run)]
        if self.method.domain == "images" and config.monitor.evaluations:
            from .hooks.judging import Judging  # other kinds of data do not load the image libraries

            hooks.append(Judging(run))
        if config.request.minutes:
            hooks.append(Deadline(run))
        return [*hooks, Checkpointing(run, partial(self._state, run))]

    def run(self) -> None:
        """Train, or resume. A finished run is left as it is."""
        try:
            with self._trial_folder or nullcontext():
                self._run()
        except Exception as error:
            if is_out_of_memory(error):
                raise out_of_memory(self.config.chunks or 1, len(self.order.places)) from error
            raise

    def _run(self) -> None:
        with self.folder, ExitStack() as hooks_in_use:
            is_finished = admit(self.folder, self.config, self.task, self.hosts, self._network)
            if is_finished:
                return
            run = self._start()
            for hook in self._hooks:
                hooks_in_use.callback(hook.close)
            try:
                self._train(run)
            except Exception as error:
                for hook in self._hooks:
                    hook.on_error(error)
                raise
            if run.is_main:
                self.folder.finish()
            weights = self.folder.path / WEIGHTS_FILE
            run.say("That was a dry run: nothing is kept." if self.config.dry_run else f"The backbone is in {weights}.")
            if self._network is not None:  # the caller's module gets the result, even if that is a teacher's
                self._network.load_state_dict(self.task.backbone.net.state_dict())
            self.hosts.barrier()

    def _train(self, run: Run) -> None:
        for hook in self._hooks:
            hook.on_start()
        while run.step < run.last_step:
            self._take_steps(run)
        for hook in self._hooks:
            hook.on_end()

    def _take_steps(self, run: Run) -> None:
        """Until the last step, or until a hook moves it."""
        last_step = run.last_step
        batches = self.task.batches(self.order, range(run.step, last_step))
        for batch in run.throughput.timed(batches):
            run.is_mid_step = True
            output = run.stepper(batch, run.step)
            run.is_mid_step = False
            run.step += 1
            for hook in self._hooks:
                hook.after_step(batch, output)
            if run.last_step != last_step:
                break
            del batch, output  # the next batch can then take their memory

    def _start(self) -> Run:
        checkpoint = read_latest(self.folder.path)
        step = checkpoint.step if checkpoint else 0
        if len(set(self.hosts.all_gather(step))) > 1:
            raise UserError(
                f"The machines see different checkpoints in {self.folder.path}. Put it on a shared file system."
            )
        loader = self.task.open_loader(self.folder.scratch)
        sizing = self._fit_to_memory(is_resumed=checkpoint is not None)
        run = Run(
            config=self.config,
            task=self.task,
            order=self.order,
            stepper=Stepper(self.method, self.config, self.accelerator.device, self.accelerator),
            accelerator=self.accelerator,
            hosts=self.hosts,
            folder=self.folder,
            throughput=Throughput(self.task.stage_seconds, self.config.batch_size),
            step=step,
            last_step=self.method.setup.steps,
        )
        self._hooks = self.build_hooks(run)
        if checkpoint:
            self._restore(run, checkpoint)
        self._announce(run, loader)
        run.say(sizing)
        return run

    def _state(self, run: Run) -> Checkpoint:
        tensors, values = run.stepper.state()
        values |= {"encoder": self.task.encoder.description(), "last_step": run.last_step}
        values["exported"] = self.method.exported
        for hook in self._hooks:
            state = hook.state()
            tensors |= state.tensors
            values |= state.values
        return Checkpoint(tensors, values)

    def _restore(self, run: Run, checkpoint: Checkpoint) -> None:
        with described_by(f"The checkpoint of step {run.step:,} in {self.folder.path}"):
            if run.step == self.config.request.first_step:
                checkpoint = fitted_to(checkpoint, self._state(run))
            else:
                run.last_step = checkpoint.values.get("last_step", run.last_step)
            run.stepper.restore(checkpoint.tensors, checkpoint.values)
            for hook in self._hooks:
                hook.restore(checkpoint)
        run.say(f"Resuming from step {run.step:,}.")

    def _announce(self, run: Run, loader: str) -> None:
        hardware = device_name(self.accelerator.device)
        if run.is_main:
            launch = {"loader": loader, "device": hardware, "ranks": ranks(), "precision": self.precision}
            self.folder.begin(run.step, {"steps": self.method.setup.steps, "chunks": self.config.chunks, **launch})
        run.say("\n".join(self.config.request.reasons))
        run.say(f"{self.task.describe()}\nLoader: {loader}")
        run.say(
            f"{type(self.method).__name__} on {ranks()} × {hardware}, "
            f"{self.precision}, global batch {self.config.batch_size}"
        )
        run.say(self.method.describe())
        if run.stepper.capture_obstacle:
            run.say(f"The steps run without a CUDA graph, as {run.stepper.capture_obstacle}.")
