"""The FFCV loader. FFCV maps the file and runs ahead; a custom operation decodes and cuts the plan's views.

Its own crop decoders ignore the seed, decode once per view, and size every buffer for the largest image.
Its JPEG routine always takes the inexact DCT, which is over a grey level off on average.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from queue import Empty
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock

from ....common.errors import UserError, import_extra
from ....common.progress import say
from ....common.urls import Url
from ..decode import raw_header
from ..pack_writer import Record, write_records
from ..plan import StepPlan
from ..reader import Reader
from ..sources.beton import RAW_MODE, Beton, BetonLayout
from ..views import Resolution
from .base import Crops, Loading
from .native import NativeLoader, finished

STEPS_PER_PASS = 64  # FFCV wants a pass's order in advance
UNREAD = b"\0"  # holds the place of a file that could not be read


@contextmanager
def _keeping_torch_threads() -> Iterator[None]:
    """FFCV sets torch's thread count, on import too."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


with _keeping_torch_threads():
    ffcv = import_extra("ffcv", "make ffcv (in a checkout of viewmill)")
    from ffcv.loader.epoch_iterator import EpochIterator
    from ffcv.pipeline import PipelineSpec
    from ffcv.pipeline.operation import Operation


class _Locate(Operation):
    """The compiled stage: each sample's bytes, in FFCV's mapping."""

    def declare_state_and_memory(self, state: Any) -> tuple[Any, None]:
        return state, None

    def generate_code(self) -> Callable[..., Any]:
        read = self.memory_read

        def locate(images: Any, _: None, metadata: Any, storage: Any) -> Any:
            return [read(metadata[image]["data_ptr"], storage) for image in images]

        return locate


class _CutViews(Operation):
    def declare_state_and_memory(self, state: Any) -> tuple[Any, None]:
        return replace(state, jit_mode=False), None

    def generate_code(self) -> Callable[..., Any]:
        def cut_views(records: Any, _: None) -> Crops | Exception:
            running: Any = threading.current_thread()
            try:
                return running.owner.cut(running.plans.popleft(), records)
            except Exception as error:  # raised here, it would hang the caller
                return error

        return cut_views


class _Pass(EpochIterator):
    """FFCV's thread, over the images of some steps."""

    def __init__(self, loader: Any, plans: list[StepPlan], owner: "FfcvLoader") -> None:
        self.plans = deque(plans)
        self.owner = owner
        super().__init__(loader, np.concatenate([plan.ids for plan in plans]))

    def run(self) -> None:
        self.owner.bind_thread()
        super().run()

    def stop(self) -> None:
        self.close()
        while self.is_alive():  # it would wait for ever to report its end to a full queue
            with suppress(Empty):
                self.output_queue.get(timeout=0.01)
            self.iter_ixes = iter(())


class FfcvLoader(NativeLoader):
    def __init__(
        self,
        reader: Reader,
        resolutions: list[Resolution],
        device: torch.device,
        settings: Loading,
        scratch: Path | None,
    ) -> None:
        super().__init__(reader, resolutions, device, settings)
        if isinstance(reader.source, Beton) and not isinstance(reader.source.path, Url):
            self._beton = reader.source
        else:  # FFCV maps only a local .beton file
            self._beton = self._copy_as_beton(scratch)
        unused = dict.fromkeys(self._beton.fields)
        pipelines = unused | {self._beton.image_field: PipelineSpec(self._beton.image_field, _Locate(), [_CutViews()])}
        with _keeping_torch_threads():
            # Its workers are idle here, but its thread passes their number on to torch.
            threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
            self._loader = ffcv.Loader(
                str(self._beton.path), 1, threads, os_cache=True, pipelines=pipelines, batches_ahead=settings.prefetch
            )

    def _copy_as_beton(self, scratch: Path | None) -> Beton:
        """Every file's bytes under its own id, whatever its format."""
        source = self.reader.source
        if scratch is None:
            raise UserError(f"FFCV reads .beton files. Make one: viewmill pack {source.path} data.beton")
        scratch.mkdir(parents=True, exist_ok=True)
        path = scratch / f"{source.fingerprint()}.beton"
        with FileLock(scratch / "lock"):  # the first rank to arrive writes it
            if not path.exists():
                say(f"Copying the data to {path} for FFCV. `viewmill pack` makes a .beton file to keep.")
                write_records(
                    source,
                    path,
                    BetonLayout(),
                    lambda data: Record(data or UNREAD),
                    "copy",
                    self.workers,
                    Record(UNREAD),
                )
        return Beton(path)

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        remaining = iter(plans)
        passes = deque[_Pass]()

        def begin_pass() -> None:
            if steps := list(islice(remaining, STEPS_PER_PASS)):
                self._loader.batch_size = len(steps[0].ids)
                passes.append(_Pass(self._loader, steps, self))

        try:
            begin_pass()
            while passes:
                for (result,) in passes[0]:
                    if isinstance(result, Exception):
                        raise result
                    if len(passes) == 1 and not passes[0].plans:
                        begin_pass()
                    yield self.receive(*self.send(result))
                passes.popleft()
        finally:
            for unfinished in passes:
                unfinished.stop()

    def cut(self, plan: StepPlan, records: Any) -> Crops:
        if self._beton.path.stat().st_size < self._beton.length:  # touching the lost pages would end in SIGBUS
            raise self._beton.damaged("it is cut short")
        files = []
        for (mode, width, height, _), record in zip(self._beton.entries[plan.ids].tolist(), records, strict=True):
            data = record.tobytes()
            if self._beton is not self.reader.source and (data == UNREAD or mode == RAW_MODE):
                data = b""  # the reader goes to the source, which knows the fault or the pixel format
            files.append(raw_header(height, width) + data if data and mode == RAW_MODE else data)
        return finished(self.start(plan, files))
