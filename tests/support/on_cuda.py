"""`pytest --cuda` adds tests/cuda, and runs any other test on CUDA devices wherever it asks for the CPU.

The devices are real, or those of tests/cuda/simulator. A process that has used CUDA cannot use it in a fork, so each
test gets a process of its own, and `on_ranks` forks its ranks from one that was set aside before the test began.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import sys

import cloudpickle
import psutil
import pytest
import torch
from _pytest.runner import runtestprotocol

from fulmen.runtime import resolve

SECONDS_FOR_A_TEST = 240
_FORK = multiprocessing.get_context("fork")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run on CUDA devices, real or simulated")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "cuda" and not config.getoption("--cuda") else None


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only(reason): is written for the CPU, so `--cuda` leaves it out")
    config.addinivalue_line("markers", "gpus(count): needs that many CUDA devices")
    if config.getoption("--cuda"):
        if not torch.cuda.device_count():
            raise pytest.UsageError("--cuda finds no device. `make test-cuda` runs on simulated ones.")
        for module in ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "fulmen.trainer"):
            importlib.import_module(module)  # once, for all forks
        config.pluginmanager.register(OnCuda())
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that accelerator="auto" means the same on every machine


class OnCuda:
    def pytest_collection_modifyitems(self, config, items):
        left_out = [item for item in items if item.get_closest_marker("cpu_only")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]

    def pytest_runtest_setup(self, item):
        if marker := item.get_closest_marker("gpus"):
            need_devices(*marker.args)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        hook, config = item.ihook, item.config
        inbox, outbox = _FORK.Pipe(duplex=False)

        def run():
            reports = runtestprotocol(item, log=False)
            outbox.send([hook.pytest_report_to_serializable(config=config, report=it) for it in reports])

        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        with _running(run):
            outbox.close()
            try:
                sent = inbox.recv() if inbox.poll(SECONDS_FOR_A_TEST) else []
            except EOFError:
                sent = []
        reports = [hook.pytest_report_from_serializable(config=config, data=it) for it in sent]
        lost = pytest.TestReport(item.nodeid, item.location, {}, "failed", "Its process died or hung.", "call")
        for report in reports or [lost]:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        if (on_ranks := pyfuncitem.funcargs.get("on_ranks")) is None:
            return (yield)
        ours, theirs = _FORK.Pipe()

        def serve():
            while True:
                function, count, flags = pickle.loads(theirs.recv())
                try:
                    theirs.send(pickle.dumps((on_ranks(function, count, **flags), None)))
                except BaseException as error:
                    theirs.send(pickle.dumps((None, error)))

        def through_the_spare_process(function, count=2, **flags):
            need_devices(count)
            ours.send(cloudpickle.dumps((function, count, flags)))
            results, error = pickle.loads(ours.recv())
            if error is not None:
                raise error
            return results

        pyfuncitem.funcargs["on_ranks"] = through_the_spare_process
        with _running(serve):
            theirs.close()
            return (yield)

    @pytest.fixture(autouse=True)
    def cuda_in_place_of_the_cpu(self, monkeypatch):
        """As on the CPU, a test that names no number of devices gets one."""
        kind, count = resolve._accelerator, resolve._devices
        monkeypatch.setattr(resolve, "_accelerator", lambda flag, error: kind("cuda" if flag == "cpu" else flag, error))
        monkeypatch.setattr(resolve, "_devices", lambda it, flag: count(it, 1 if flag in (None, "auto") else flag))

    @pytest.fixture(autouse=True)
    def no_races(self):
        yield
        if simcuda := sys.modules.get("simcuda"):
            assert simcuda.races() == 0, "a stream used memory that another stream may still have been using"


def need_devices(count):
    if count > torch.cuda.device_count():
        pytest.skip(f"needs {count} CUDA devices")


@contextlib.contextmanager
def _running(function):
    """Runs a function in a fork, which ends with the block, as does whatever it has started."""
    process = _FORK.Process(target=function)
    process.start()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        os.kill(process.pid, signal.SIGKILL)
        process.join()
