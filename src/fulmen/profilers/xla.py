"""Marking a run's steps in the traces of XLA's profiler."""

from __future__ import annotations

from typing import Any

from fulmen.profilers.profiler import Profiler
from fulmen.runtime.xla import backend

_servers: dict[int, Any] = {}  # by port; a server runs for as long as its object lives


class XLAProfiler(Profiler):
    """Serves traces on `port`, for TensorBoard or `torch_xla.debug.profiler.trace` to capture while the run goes on."""

    STEP_FUNCTIONS = frozenset({"validation_step", "test_step", "predict_step"})
    RECORD_FUNCTIONS = STEP_FUNCTIONS | {"training_step", "backward"}

    def __init__(self, port: int = 9012) -> None:
        backend.check_installed()
        super().__init__()
        self.port = port
        self._open: dict[str, Any] = {}

    def start(self, action_name: str) -> None:
        if action_name.rpartition(".")[2] not in self.RECORD_FUNCTIONS:
            return
        if self.local_rank == 0 and self.port not in _servers:
            _servers[self.port] = backend.profiler().start_server(self.port, only_on_master=False)
        self._open[action_name] = backend.profiler().Trace(action_name)
        self._open[action_name].__enter__()

    def stop(self, action_name: str) -> None:
        if action_name in self._open:
            self._open.pop(action_name).__exit__(None, None, None)
