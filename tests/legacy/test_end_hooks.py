"""Under the 2.x dialect, a method with an old hook's name is called once: by the module if it does so, else by us."""

import warnings

import pytest
from small import fitted, loader, module

BATCHES = 5


def counting(calls):
    return lambda self, outputs: calls.append(self.current_epoch)


def fit_without_notice(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Lightning 1.9's API")
        fitted(model, loader(2 * BATCHES), max_epochs=2)
    assert not {"training_step_end", "training_epoch_end"} & set(vars(model))


def test_a_helper_that_the_step_calls_is_left_to_it():
    def training_step(self, batch, batch_idx):
        self.training_step_end(None)
        return self.loss(batch)

    calls = []
    fit_without_notice(module(training_step=training_step, training_step_end=counting(calls)))
    assert len(calls) == 2 * BATCHES


@pytest.mark.parametrize(
    ("old", "new", "count"),
    [("training_step_end", "on_train_batch_end", 2 * BATCHES), ("training_epoch_end", "on_train_epoch_end", 2)],
)
@pytest.mark.parametrize("is_ported", [True, False])
def test_an_old_hook_beside_its_successor(old, new, count, is_ported):
    calls = []
    model = module(**{old: counting(calls), new: lambda self, *_: getattr(self, old)(None) if is_ported else None})
    if is_ported:
        fit_without_notice(model)
    else:
        with pytest.warns(UserWarning, match=f"Lightning 1.9's API .*{old}"):
            fitted(model, loader(2 * BATCHES), max_epochs=2)
    assert len(calls) == count
