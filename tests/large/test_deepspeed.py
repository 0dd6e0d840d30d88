"""The real DeepSpeed engine, on two CPU processes."""

import json
import pickle
from pathlib import Path

import deepspeed
import pytest
import torch
from tokens import Block, SaveAfter, Words, assert_equal, batches_of, by_hand, train, trained, whole
from torch.testing import assert_close

import fulmen as L
from fulmen.callbacks import EMAWeightAveraging, ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO
from fulmen.runtime.deepspeed.files import convert_zero_checkpoint_to_fp32_state_dict
from fulmen.strategies import DeepSpeedStrategy
from fulmen.utilities.exceptions import MisconfigurationException

BATCHES = batches_of(*[2] * 10, uneven=False)
SMALL = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}


class Tested(Words):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx)["loss"])

    def test_dataloader(self):
        return torch.utils.data.DataLoader(BATCHES[:1], batch_size=None)


def gathered(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return whole(model)


def fit(strategy, ckpt_path=None, model=None, **flags):
    train(
        model := model or Tested(BATCHES), ckpt_path, devices=2, strategy=strategy, accumulate_grad_batches=2, **flags
    )
    return gathered(model)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"stage": 1}, marks=pytest.mark.thorough),
        {"stage": 2},
        {"stage": 3},
        pytest.param({"zero_optimization": False}, marks=pytest.mark.thorough),
        pytest.param({"stage": 2, "offload_optimizer": True}, marks=pytest.mark.thorough),
        pytest.param({"stage": 3, "offload_optimizer": True, "offload_parameters": True}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_training_resuming_evaluating_and_converting(on_ranks, options):
    def run(fabric):
        def strategy():
            return DeepSpeedStrategy(**options, **SMALL)

        flags = {"gradient_clip_val": 0.3, "activation_checkpointing": {Block}}
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
        unbroken = fit(strategy(), callbacks=[saver, SaveAfter(2)], **flags)
        assert_equal(fit(strategy(), "saved.ckpt", **flags), unbroken)  # from the middle of a window
        resumed = fit(strategy(), "saved/step=1.ckpt", **flags)
        tester = L.Trainer(
            accelerator="cpu", devices=2, strategy=strategy(), logger=False, use_distributed_sampler=False
        )
        return unbroken, resumed, tester.test(Tested(), ckpt_path="saved/step=3.ckpt", verbose=False)[0]["loss"]

    expected = by_hand(BATCHES, 4, clip=0.3, model=(plain := Tested()))
    for unbroken, resumed, loss in on_ranks(run):
        assert_close(unbroken, expected)
        assert_equal(resumed, unbroken)
        assert loss == pytest.approx(plain.training_step(BATCHES[0], 0)["loss"].item(), abs=1e-5)
    convert_zero_checkpoint_to_fp32_state_dict("saved/step=3.ckpt", "one.ckpt")
    for path in ("one.ckpt", "saved/step=3.ckpt"):
        assert_equal(whole(Tested.load_from_checkpoint(path)), unbroken)


@pytest.mark.thorough
@pytest.mark.parametrize("stage", [2, 3])
def test_a_config_file_with_its_own_optimizer_and_weights_from_another_strategy(on_ranks, stage):
    optimizer = {"type": "Adam", "params": {"lr": 0.05, "eps": 0.1, "torch_adam": True, "adam_w_mode": False}}
    config = {"optimizer": optimizer, "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}}
    Path("config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    train(start := Tested(BATCHES[:2])).save_checkpoint("plain.ckpt")

    def run(fabric):
        trainer = L.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=DeepSpeedStrategy(config="config.json"),
            max_epochs=1,
            barebones=True,
            use_distributed_sampler=False,
        )
        trainer.fit(model := Tested(BATCHES), ckpt_path="plain.ckpt", restore=["weights"])
        return gathered(model)

    assert_close(on_ranks(run)[0], by_hand(BATCHES, 2, model=start))


@pytest.mark.thorough
def test_bfloat16_layers_built_in_shards_and_a_save_inside_a_window(on_ranks):
    class Late(Tested):
        def configure_model(self):
            self.head = torch.nn.Linear(8, 11)
            assert self.head.weight.numel() == 0

    def run(fabric):
        weights = fit(
            DeepSpeedStrategy(stage=3, **SMALL), model=Late(BATCHES), precision="bf16-mixed", callbacks=[SaveAfter(0)]
        )
        resumed = fit(DeepSpeedStrategy(stage=3, **SMALL), "saved.ckpt", Late(BATCHES), precision="bf16-mixed")
        assert_equal(resumed, weights)
        return weights

    first, second = on_ranks(run)
    assert_equal(first, second)
    assert first["head.weight"].dtype is torch.bfloat16


def test_fabric_accumulates_saves_and_runs_no_code_from_a_file(on_ranks):
    def run(_):
        def loop(resume):
            fabric, model = L.Fabric("cpu", DeepSpeedStrategy(**SMALL), 2), Words()
            fabric.launch()
            wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
            state = {"model": wrapped, "optimizer": optimizer, "step": 0}
            if resume:
                fabric.load("saved", state)
            for step in range(state["step"], 2):
                for batch in BATCHES[4 * step : 4 * step + 4][fabric.global_rank :: 2]:
                    fabric.backward(wrapped.training_step(batch, 0)["loss"] / 2)
                optimizer.step()
                state["step"] += 1
                if step == 0:
                    fabric.save("saved", state)
            return gathered(model)

        return loop(False), loop(True)

    unbroken, resumed = on_ranks(run)[0]
    assert_close(unbroken, by_hand(BATCHES[:8], 4))
    assert_equal(resumed, unbroken)
    torch.save({"module": Path.home}, "saved/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    with pytest.raises(pickle.UnpicklingError, match="could run code"):
        convert_zero_checkpoint_to_fp32_state_dict("saved", "one.ckpt")


def test_what_cannot_work_is_refused_by_name(on_ranks):
    refused = {
        "weighted_loss": {"weighted_loss": True},
        "micro_batch_size": {"micro_batch_size": 1},
        "EMAWeightAveraging": {"callbacks": [EMAWeightAveraging()]},
        "AsyncCheckpointIO": {"plugins": [AsyncCheckpointIO()]},
        "save_trainable_only": {"callbacks": [ModelCheckpoint(save_trainable_only=True)]},
        "gradient_clip_algorithm": {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"},
    }

    def run(fabric):
        for name, flags in refused.items():
            with pytest.raises(MisconfigurationException, match=name):
                trained(Words(BATCHES), strategy="deepspeed", **flags)

    on_ranks(run, 1)


def test_a_release_that_loses_offloaded_gradients_is_refused_by_name(on_ranks, monkeypatch):
    def run(fabric):
        with pytest.raises(MisconfigurationException, match=r"DeepSpeed 0\.16\.9 loses gradients"):
            fit(DeepSpeedStrategy(stage=2, offload_optimizer=True, **SMALL))

    monkeypatch.setattr(deepspeed, "__version__", "0.16.9")
    on_ranks(run)
