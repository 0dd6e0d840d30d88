"""These tests run real torch_xla on its CPU client. XLA starts once in a process, so each test gets a fork."""

import faulthandler
import multiprocessing
import os
import traceback

import pytest

# Without the second, torch_xla may ask the cloud's metadata server about a TPU.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
os.environ.pop("CPU_NUM_DEVICES", None)

import torch_xla  # noqa: F401  (slow, so the forks inherit it)

SECONDS_FOR_A_TEST = 600


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    context = multiprocessing.get_context("fork")
    inbox, outbox = context.Pipe(duplex=False)

    def run():
        faulthandler.dump_traceback_later(SECONDS_FOR_A_TEST, exit=True, file=2)
        try:
            pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames})
        except BaseException:
            outbox.send(traceback.format_exc()[-12000:])

    process = context.Process(target=run)
    process.start()
    process.join()
    if inbox.poll():
        pytest.fail(inbox.recv(), pytrace=False)
    assert process.exitcode == 0
    return True


@pytest.fixture(autouse=True)
def in_dialect(request, isolated):
    """A test with a `dialect` parameter runs in that dialect."""
    if "dialect" in request.fixturenames:
        os.environ["FULMEN_DIALECT"] = request.getfixturevalue("dialect")
