"""Which random numbers a finished run draws when it is trained on."""

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.demos import BoringModel


def third_epoch(reseed, stop_after):
    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            seen.append(batch.item())
            return self.layer.bias.sum()

    def fit(ckpt_path=None, **limits):
        trainer = L.Trainer(logger=False, enable_progress_bar=False, limit_val_batches=0, **limits)
        trainer.fit(model, DataLoader(range(20), shuffle=True), ckpt_path=ckpt_path)
        return trainer.checkpoint_callback.best_model_path

    seen, model = [], Model()
    torch.manual_seed(1)
    path = fit(**stop_after)
    reseed()
    fit(path, max_epochs=3)
    return seen[40:]


FINISHED, CUT_SHORT = {"max_epochs": 2}, {"max_epochs": 3, "max_steps": 40}


@pytest.mark.parametrize(
    ("reseed", "stop_after"),
    [
        (lambda: torch.manual_seed(1), FINISHED),
        (lambda: L.seed_everything(2), FINISHED),
        (torch.seed, FINISHED),
        (lambda: torch.manual_seed(2), CUT_SHORT),
    ],
)
def test_it_goes_on_as_if_never_stopped(reseed, stop_after):
    torch.manual_seed(1)
    loader = DataLoader(range(20), shuffle=True)
    expected = [[batch.item() for batch in loader] for _ in range(3)][2]
    assert third_epoch(reseed, stop_after) == expected


def test_a_new_manual_seed_holds():
    torch.manual_seed(2)
    expected = [batch.item() for batch in DataLoader(range(20), shuffle=True)]
    assert third_epoch(lambda: torch.manual_seed(2), FINISHED) == expected
