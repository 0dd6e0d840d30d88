"""A tiny training program, and a way to run one in a process that can be signalled or killed."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import types
import warnings

import torch
from torch.utils.data import DataLoader, Dataset

import fulmen as L
from fulmen.trainer.runs import turns

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
STEPS = []  # the global step of each batch that this process has trained on
EVENTS = {}  # what happens inside a step, by the number of steps that this process has taken


class Rows(Dataset):
    def __init__(self, seed=1):
        self.rows = torch.randn(16, 3, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Model(L.LightningModule):
    def __init__(self, lr=0.02, **others):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def training_step(self, batch, batch_idx):
        EVENTS.pop(len(STEPS), lambda: None)()
        STEPS.append(self.global_step)
        return (self.net(batch) - 1).square().mean()

    def test_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def loader(rows=None, **options):
    """Four shuffled batches."""
    return DataLoader(Rows() if rows is None else rows, 4, shuffle=True, **options)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def fit(data=None, model=Model, ckpt_path="last", seed=0, **flags):
    """Train for three epochs, by default with no logger. Returns the weights."""
    L.seed_everything(seed, verbose=False)
    module = model()
    trainer = L.Trainer(**{**QUIET, "max_epochs": 3, "logger": False, **flags})
    trainer.fit(module, loader() if data is None else data, ckpt_path=ckpt_path)
    return weights(module)


def send(number):
    return lambda: os.kill(os.getpid(), number)


KILL, TERM, CTRL_C = send(signal.SIGKILL), send(signal.SIGTERM), send(signal.SIGINT)


class Job:
    """Calls `program` in a process group of its own, as one start of a command with these arguments."""

    def __init__(self, program, at=None, folder=".", argv=()):
        self.log, self.report = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=(program, at, folder, argv))
        self.process.start()

    def _run(self, program, at, folder, argv):
        os.setpgid(0, 0)
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        for descriptor in (1, 2):
            os.dup2(self.log.fileno(), descriptor)
        sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1, closefd=False) for descriptor in (1, 2))
        sys.modules["logging"].root.handlers.clear()  # pytest's, which would keep the messages from stderr
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.showwarning = lambda message, *_: print("Warning:", message, file=sys.stderr)
        sys.argv[:], result = ["train.py", *argv], None
        for record in (STEPS, EVENTS, turns._FITS):
            record.clear()
        EVENTS.update(at or {})
        try:
            result = program()
        finally:
            pickle.dump((STEPS, result), self.report)
            self.report.flush()

    def wait(self):
        self.process.join(90)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        with self.log, self.report:
            said, report = (os.pread(file.fileno(), 2**20, 0) for file in (self.log, self.report))
        print(said.decode())
        steps, result = pickle.loads(report) if report else (None, None)
        return types.SimpleNamespace(status=self.process.exitcode, said=said.decode(), steps=steps, result=result)


def job(program, **options):
    return Job(program, **options).wait()


def unbroken(program):
    with tempfile.TemporaryDirectory() as folder:
        outcome = job(program, folder=folder)
    assert outcome.status == 0
    return outcome.result
