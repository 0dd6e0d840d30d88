"""Operator-level profiling through `torch.profiler`."""

from __future__ import annotations

import inspect
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.profiler import record_function

from fulmen.profilers.profiler import Profiler
from fulmen.utilities.exceptions import MisconfigurationException, did_you_mean

_WAIT, _WARMUP, _ACTIVE = 1, 1, 3


class PyTorchProfiler(Profiler):
    """A table of operators and a Chrome trace. Further keywords go to `torch.profiler.profile`.

    Without a `schedule`, steps 3 to 5 of the run are recorded, or the whole of a shorter run.
    """

    STEP_FUNCTIONS = frozenset({"training_step", "validation_step", "test_step", "predict_step"})
    AVAILABLE_SORT_KEYS = frozenset(
        {"count"}
        | {
            key.format(device)
            for device in ("cpu", "cuda", "device")
            for key in ("{}_time", "{}_time_total", "self_{}_time_total", "{}_memory_usage", "self_{}_memory_usage")
        }
    )

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = True,
        table_kwargs: dict[str, Any] | None = None,
        *,
        record_shapes: bool = False,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        self._group_by_input_shapes = group_by_input_shapes
        self._emit_nvtx = emit_nvtx
        self._export_to_chrome = export_to_chrome
        self._row_limit = row_limit
        on_cuda = torch.profiler.ProfilerActivity.CUDA in profiler_kwargs.get("activities", ())
        self._sort_by_key = sort_by_key or ("cuda_time_total" if on_cuda else "cpu_time_total")
        self._record_module_names = record_module_names
        self._table_kwargs = table_kwargs or {}
        self._profiler_kwargs: dict[str, Any] = profiler_kwargs | ({"record_shapes": True} if record_shapes else {})
        self.profiler: Any = None
        self.function_events: Any = None
        self._recording_map: dict[str, Any] = {}
        self._cleanup: ExitStack | None = None
        self._check_options()

    def _check_options(self) -> None:
        if self._sort_by_key not in self.AVAILABLE_SORT_KEYS:
            raise KeyError(f"`sort_by_key` must be in {sorted(self.AVAILABLE_SORT_KEYS)}, not {self._sort_by_key!r}.")
        table_options = set(inspect.signature(torch.autograd.profiler_util.EventList.table).parameters)
        table_options -= {"self", "sort_by", "row_limit"}
        if unknown := set(self._table_kwargs) - table_options:
            raise KeyError(f"`table_kwargs` takes {sorted(table_options)}, not {sorted(unknown)}.")
        options = inspect.signature(torch.profiler.profile).parameters
        for name in self._profiler_kwargs.keys() - options:
            raise TypeError(f"torch.profiler.profile has no option {name!r}.{did_you_mean(name, options)}")
        schedule = self._profiler_kwargs.get("schedule")
        if schedule is not None and not (callable(schedule) and isinstance(schedule(0), torch.profiler.ProfilerAction)):
            raise MisconfigurationException(f"`schedule` must come from `torch.profiler.schedule`, not {schedule!r}.")

    def _is_step(self, action_name: str) -> bool:
        """Whether this action is the step of the running stage. Validation inside `fit` does not count."""
        names = {"training_step"} if self._stage == "fit" else self.STEP_FUNCTIONS
        return action_name.rpartition(".")[2] in names

    def start(self, action_name: str) -> None:
        # Under a Trainer, recording opens at the first step: only then is the run's length known.
        if self._cleanup is None and (self._lightning_module is None or self._is_step(action_name)):
            self._open()
        if self._cleanup is not None and action_name not in self._recording_map:
            self._recording_map[action_name] = record_function(f"[pl][profile]{action_name}").__enter__()

    def stop(self, action_name: str) -> None:
        if action_name in self._recording_map:
            self._recording_map.pop(action_name).__exit__(None, None, None)
        if self.profiler is not None and self._cleanup is not None and self._is_step(action_name):
            still_open = self._close_records()  # a record must not span two recording windows
            self.profiler.step()
            for name in still_open:
                self.start(name)

    def _close_records(self) -> list[str]:
        names = list(self._recording_map)
        for name in reversed(names):
            self._recording_map.pop(name).__exit__(None, None, None)
        return names

    def _open(self) -> None:
        self._cleanup = ExitStack()
        if self._emit_nvtx:
            self._cleanup.enter_context(torch.cuda.profiler.profile())
            self._cleanup.enter_context(torch.autograd.profiler.emit_nvtx())
        else:
            options: dict[str, Any] = {"record_shapes": self._group_by_input_shapes, **self._profiler_kwargs}
            if "schedule" not in options and self._steps_ahead() >= _WAIT + _WARMUP + _ACTIVE:
                options["schedule"] = torch.profiler.schedule(wait=_WAIT, warmup=_WARMUP, active=_ACTIVE, repeat=1)
            options["on_trace_ready"] = self._on_trace_ready
            self.profiler = self._cleanup.enter_context(torch.profiler.profile(**options))
        if self._record_module_names and self._lightning_module is not None:
            for name, module in self._lightning_module.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    span = _ModuleSpan(f"[pl][module]{type(module).__module__}.{type(module).__name__}: {name}")
                    self._cleanup.enter_context(module.register_forward_pre_hook(span.enter))
                    self._cleanup.enter_context(module.register_forward_hook(span.exit, always_call=True))

    def _steps_ahead(self) -> float:
        if self._lightning_module is None:
            return 0
        trainer = self._lightning_module.trainer
        if self._stage == "fit":
            return trainer.estimated_stepping_batches - trainer.global_step
        batches = getattr(trainer, f"num_{'val' if self._stage == 'validate' else self._stage}_batches")
        return sum(batches) if isinstance(batches, list) else batches

    def _on_trace_ready(self, profiler: Any) -> None:
        self.function_events = profiler.events()
        if handler := self._profiler_kwargs.get("on_trace_ready"):
            handler(profiler)
        elif self._export_to_chrome:
            with tempfile.TemporaryDirectory() as folder:  # torch writes only to local paths
                trace = Path(folder, "trace.json")
                profiler.export_chrome_trace(str(trace))
                self._write(self._prepare_filename(str(time.time_ns()), ".pt.trace.json"), trace.read_bytes())

    def summary(self) -> str:
        self.teardown(self._stage)
        if not self.function_events:
            return ""
        averages = self.function_events.key_averages(group_by_input_shapes=self._group_by_input_shapes)
        table = averages.table(sort_by=self._sort_by_key, row_limit=self._row_limit, **self._table_kwargs)
        return self._stats_to_str({"": table})

    def teardown(self, stage: str | None) -> None:
        self._close_records()
        if self._cleanup is not None:
            cleanup, self._cleanup = self._cleanup, None
            cleanup.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "profiler": None, "function_events": None, "_recording_map": {}, "_cleanup": None}


class _ModuleSpan:
    """Forward hooks that show a module's name in the trace."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.open: list[Any] = []

    def enter(self, *_: Any) -> None:
        self.open.append(record_function(self.label).__enter__())

    def exit(self, *_: Any) -> None:
        if self.open:
            self.open.pop().__exit__(None, None, None)
