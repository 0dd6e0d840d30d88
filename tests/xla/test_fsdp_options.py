"""Each option of `XLAFSDPStrategy` does something, and none changes the weights."""

import os
import pickle

import pytest
import torch
import torch_xla
from xla_programs import CLIP, Tied, assert_same_weights, loader, plain_pytorch, quiet_trainer

import fulmen
from fulmen.strategies import XLAFSDPStrategy

LINEAR = {torch.nn.Linear}


class Watched(Tied):
    def on_after_backward(self):
        self.graph = torch_xla._XLAC._get_xla_tensors_text([parameter.grad for parameter in self.parameters()])

    def on_train_start(self):
        self.hook = self.mix.register_forward_hook(self.look)

    def look(self, layer, inputs, output):
        self.split = "devices=" in torch_xla._XLAC._get_xla_sharding_spec(output)

    def on_train_end(self):
        self.hook.remove()


def fit(ckpt_path=None, epochs=2, **options):
    flags = {
        "accelerator": "tpu",
        "devices": 4,
        "gradient_clip_val": CLIP,
        "limit_val_batches": 0,
        "max_epochs": epochs,
    }
    trainer = quiet_trainer(strategy=XLAFSDPStrategy(**options), **flags)
    trainer.fit(module := Watched(), loader(), ckpt_path=ckpt_path)
    return trainer, module


@pytest.mark.parametrize(
    ("options", "splits_outputs", "has_barriers", "products"),
    [
        ({"sequential_save": True}, False, False, 0),
        ({"auto_wrap_policy": LINEAR}, True, True, 0),
        ({"activation_checkpointing_policy": LINEAR}, False, True, 2),
    ],
    ids=["neither", "wrapping", "recomputing"],
)
def test_the_policies_shape_the_graph(monkeypatch, options, splits_outputs, has_barriers, products):
    calls, forward = [], torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *args: calls.append(None) or forward(*args))
    _, module = fit(**options)
    assert len(calls) == 8 * (2 + products)
    assert (module.split, "optimization_barrier" in module.graph) == (splits_outputs, has_barriers)
    assert_same_weights(module, plain_pytorch())
    on_the_host = pickle.loads(pickle.dumps(module.mix))
    on_the_host(torch.ones(8, 8, requires_grad=True)).sum().backward()


def test_a_sharded_checkpoint_is_a_folder_that_resumes_and_loads_anywhere():
    trainer, module = fit(epochs=1, state_dict_type="sharded")
    trainer.save_checkpoint("half")
    assert os.path.isdir("half")
    assert_same_weights(fulmen.Fabric(accelerator="cpu").load("half")["state_dict"], module, tolerance=0)
    assert_same_weights(fit("half", state_dict_type="sharded")[1], plain_pytorch())
