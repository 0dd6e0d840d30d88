import os

import pytest
import torch

pytest_plugins = ["processes", "on_cuda"]

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
torch.set_num_threads(1)
# In a fork, torch rebuilds its thread pool on first use, and crashes if two threads get there at once.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """These fixtures start processes, so a test that uses one needs no `slow` marker of its own."""
    for item in items:
        if {"on_ranks", "script"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, and leaves the environment and torch's switches as it found them."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False
