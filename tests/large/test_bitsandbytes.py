"""The real bitsandbytes, on the CPU."""

import pytest
import torch
from tokens import Block, SaveAfter, Words, assert_equal, batches_of, train, trained
from torch.testing import assert_close

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.plugins import BitsandbytesPrecision
from fulmen.utilities.exceptions import MisconfigurationException

BATCHES = batches_of(3, 2, 4, 2, 3, 3, 1, 2)


def model():
    return Words(BATCHES, width=64)


def plugin(mode, dtype=torch.float32):
    return BitsandbytesPrecision(mode, dtype, ignore_modules={"head"})


@pytest.mark.parametrize("mode", ["nf4", "nf4-dq", "fp4", "fp4-dq", "int8", "int8-training"])
def test_each_mode_stays_near_the_plain_module_and_resumes_exactly(mode):
    unbroken = trained(quantised := model(), plugins=[plugin(mode)], callbacks=[SaveAfter(3)])
    weight = quantised.blocks[0].linear.weight
    assert weight.nbytes == 64 * 64 * {"int8": 1, "int8-training": 4}.get(mode, 0.5)
    assert_equal(trained(model(), "saved.ckpt", plugins=[plugin(mode)]), unbroken)
    quantised.trainer.save_checkpoint("end.ckpt")
    plain = Words.load_from_checkpoint("end.ckpt", width=64)
    assert_close(plain(BATCHES[0][0]), quantised(BATCHES[0][0]), atol=0.1, rtol=0)


@pytest.mark.parametrize("mode", ["nf4", "int8"])
def test_weights_in_floating_point_are_quantised_as_they_are_loaded(mode):
    train(source := model()).save_checkpoint("plain.ckpt")
    results = []
    for module in (source, model()):
        fabric = L.Fabric("cpu", plugins=plugin(mode))
        wrapped = fabric.setup(module)
        wrapped(BATCHES[0][0])
        if module is not source:
            fabric.load("plain.ckpt", {"state_dict": wrapped})
        results.append(wrapped(BATCHES[0][0]))
    assert_equal(*results)


def test_with_the_other_features_on_two_ranks(on_ranks):
    def run(fabric):
        def fit(ckpt_path=None):
            saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1, save_trainable_only=True)
            flags = {"weighted_loss": True, "micro_batch_size": "auto", "activation_checkpointing": {Block}}
            return trained(model(), ckpt_path, devices=2, plugins=[plugin("nf4-dq")], callbacks=[saver], **flags)

        return fit(), fit("saved/step=2.ckpt")

    for unbroken, resumed in on_ranks(run):
        assert_equal(resumed, unbroken)
    assert not [key for key in torch.load("saved/step=2.ckpt")["state_dict"] if "linear.weight" in key]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"ignore_modules has \['haed'\]"):
        train(model(), plugins=[BitsandbytesPrecision("nf4", ignore_modules={"haed"})])
    with pytest.raises(MisconfigurationException, match="BitsandbytesPrecision does not work with FSDPStrategy"):
        train(model(), plugins=[plugin("nf4")], strategy="fsdp")
