"""`fulmen run --max-restarts`, with a real agent and real kills."""

from pathlib import Path

import pytest
import torch

START = """
import os, signal, torch, fulmen as L
from pathlib import Path
from fulmen.callbacks import EarlyStopping, ModelCheckpoint

KILLS = os.environ["KILLS"].split()

class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))

    def training_step(self, batch, batch_idx):
        place = f"{STAGE}{self.global_step}"
        if self.global_rank == self.trainer.world_size - 1:
            with open("steps", "a") as file:
                print(place, file=file)
            if place in KILLS and not Path(place).exists():
                Path(place).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            assert place != os.environ.get("BUG"), "a bug"
        self.log("epochs", float(self.current_epoch), on_step=False, on_epoch=True)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)

def trainer(devices=1, **flags):
    return L.Trainer(accelerator="cpu", devices=devices, enable_progress_bar=False, **flags)

L.seed_everything(0)
task, data = Task(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2, shuffle=True)
"""
END = "\ntorch.save(task.state_dict(), os.environ['RESULT'])"

MANY_FITS = """
STAGE, saver = "stopped", ModelCheckpoint(monitor="epochs")
trainer(max_epochs=9, callbacks=[saver, EarlyStopping("epochs", patience=2)]).fit(task, data)
STAGE = "tuned"
trainer(max_epochs=3).fit(task, data, ckpt_path=saver.best_model_path, restore=["weights"])
STAGE, twice = "first", trainer(max_epochs=1)
twice.fit(task, data)
STAGE, twice.fit_loop.max_epochs = "second", 4
twice.fit(task, data)
"""


@pytest.fixture
def job(script):
    def run(source, *options, result="got.pt", kills="", **variables):
        Path("steps").write_text("")
        process = script(START + source + END, "-m", "fulmen", "run", *options, RESULT=result, KILLS=kills, **variables)
        output = process.communicate(timeout=300)[0]
        return process.returncode, Path("steps").read_text().split(), output

    return run


def assert_same_weights():
    torch.testing.assert_close(torch.load("got.pt"), torch.load("calm.pt"), rtol=0, atol=0)


def test_each_fit_goes_on_and_none_is_trained_again(job):
    _, calm, _ = job(MANY_FITS, result="calm.pt")
    status, steps, output = job(MANY_FITS, "--max-restarts", "2", kills="tuned4 second12")
    assert status == 0, output
    assert sorted(steps) == sorted([*calm, "tuned4", "second12"])
    assert_same_weights()
    assert not list(Path().rglob("last*.ckpt"))


def test_a_program_may_start_its_own_ranks(job):
    source = "STAGE = 'a'\ntrainer(devices=2, max_epochs=3).fit(task, data)\ntask.global_rank and exit()"
    _, calm, _ = job(source, result="calm.pt")
    status, steps, output = job(source, "--max-restarts=1", kills="a4")
    assert status == 0, output
    assert sorted(steps) == sorted([*calm, "a4"])
    assert_same_weights()


def test_an_error_that_recurs_ends_the_job(job):
    source = "STAGE = 'a'\ntrainer(devices=2, max_epochs=3).fit(task, data)"
    status, steps, output = job(source, "--devices=2", "--max-restarts=50", BUG="a2")
    assert status != 0 and steps == ["a0", "a1", "a2", "a2"]
    assert output.count("its last two starts both ended with this:\n  AssertionError: a bug (step 2") == 1
