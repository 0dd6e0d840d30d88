"""Telling a GPU that waits in a collective from one that is idle or at work.

NCCL's calls return at once, and the host then blocks wherever it next needs a result. So its stack shows nothing.
"""

import contextlib
import threading
import time

import torch

STUCK_SECONDS = 3.0


class _Probe:
    device: torch.device | None = None  # this rank's, once it has joined others
    _waiter: threading.Thread | None = None
    _since = 0.0

    def is_stuck(self) -> bool:
        """Whether the work that was queued at an earlier call is still not done. Never blocks.

        Ask only when something else is wrong already: a wait in another thread would spoil a CUDA graph's capture.
        """
        if self.device is None or self.device.type != "cuda":
            return False
        if self._waiter is None or not self._waiter.is_alive():
            self._since, self._waiter = time.monotonic(), threading.Thread(target=self._wait, daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                self._waiter.start()
        return time.monotonic() - self._since > STUCK_SECONDS

    def _wait(self) -> None:
        with contextlib.suppress(RuntimeError), torch.cuda.device(self.device):  # the main thread meets the error too
            torch.cuda.default_stream().synchronize()


probe = _Probe()
