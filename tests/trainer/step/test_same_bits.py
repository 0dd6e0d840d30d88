"""A step takes shortcuts through torch's code, and ends on the bits of a loop that takes none."""

import pytest
import torch
from small import Small, assert_same_weights, fitted, loader, module


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop, torch.optim.AdamW])
@pytest.mark.parametrize(("window", "limit"), [(1, 0.07), (3, 0.3), (7, 1e-3), (2, 1000)])
def test_accumulating_and_clipping_match_plain_torch(kind, window, limit):
    model = module(configure_optimizers=lambda self: kind(self.parameters(), 0.05))
    fitted(model, loader(84), max_epochs=1, accumulate_grad_batches=window, gradient_clip_val=limit)

    plain = Small()
    optimizer = kind(plain.parameters(), 0.05)
    for count, batch in enumerate(loader(84), 1):
        (plain.loss(batch) / window).backward()
        if count % window == 0:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


def test_a_patch_of_torchs_clipping_is_called(monkeypatch):
    limits = []
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda parameters, limit, *_: limits.append(limit))
    fitted(Small(), max_steps=2, gradient_clip_val=0.5)
    assert limits == [0.5, 0.5]


def test_gradients_are_on_again_after_an_update_has_failed():
    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] = None

    with pytest.raises(TypeError):
        fitted(module(on_before_optimizer_step=on_before_optimizer_step))
    assert torch.is_grad_enabled()
