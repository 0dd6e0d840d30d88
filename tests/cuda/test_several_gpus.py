"""DDP on NCCL, and `DataParallel`."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from cuda_programs import ROWS, Regressor, assert_same, by_hand, fitted, quiet
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import DataLoader

from fulmen.callbacks import LambdaCallback
from fulmen.runtime.ranks import gpu
from fulmen.utilities.exceptions import MisconfigurationException

ONE_OR_TWO = pytest.mark.parametrize("devices", [1, 2])


@ONE_OR_TWO
def test_nccl_gives_plain_pytorchs_weights_where_gloo_cannot_connect(on_ranks, devices):
    class Logging(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("rank", float(self.global_rank), on_epoch=True, sync_dist=True)
            return self.loss(batch)

    def run(_):
        flags = {"devices": devices, "strategy": "ddp", "gradient_clip_val": 0.1, "sync_batchnorm": True}
        weights = fitted(module := Logging(nn.BatchNorm1d(8)), **flags)
        assert dist.get_backend() == "nccl" and module.trainer.callback_metrics["rank"] == (devices - 1) / 2
        return weights, fitted(Regressor(), precision="16-mixed", **flags)

    weights, in_float16 = on_ranks(run, devices)[-1]
    assert_same(weights, by_hand(Regressor(nn.BatchNorm1d(8)), 0.1))
    assert_same(in_float16, by_hand(Regressor(), 0.1, torch.float16), tolerance=2e-3)


@pytest.fixture(autouse=True)
def gloo_cannot_connect(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")


@ONE_OR_TWO
def test_collectives_take_tensors_from_the_host_and_give_each_rank_its_own_device(on_ranks, devices):
    def run(fabric):
        rank, strategy = fabric.global_rank, fabric.strategy
        for device in (torch.device("cpu"), fabric.device):
            mine = torch.full((2,), rank + 1.0, device=device)
            results = strategy.reduce(mine.clone(), None, "sum"), strategy.all_gather(mine), strategy.broadcast(mine)
            assert {it.device for it in (*results, *strategy.gather_ragged(mine[: rank + 1]))} == {device}
            assert [it.sum().item() for it in results] == [devices * (devices + 1)] * 2 + [2]
        return [len(text) for text in fabric.gather_objects("x" * (10**6 + rank))]

    assert on_ranks(run, devices) == [[10**6 + rank for rank in range(devices)]] * devices


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.gpus(2))])
def test_a_notebook_can_fork_again_and_again(devices):
    assert torch.cuda.is_available()  # the first line of most notebooks
    for _ in range(2):
        trainer = quiet(devices=devices, strategy="ddp_notebook", precision="16-mixed")
        trainer.fit(module := Regressor())
        trainer.save_checkpoint("by the caller.ckpt")
    assert_same(module.state_dict(), by_hand(Regressor(), dtype=torch.float16), tolerance=2e-3)


def test_a_fork_after_the_driver_has_started_says_what_to_do():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    torch.cuda.is_available()
    with pytest.raises(ProcessRaisedException, match="Restart it and launch first"):
        quiet(strategy="ddp_notebook").fit(Regressor())


@pytest.mark.gpus(2)
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_a_script_trains_on_the_gpus_that_it_names(script, strategy):
    process = script(f"""
        import sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from cuda_programs import *

        class Placed(Regressor):
            def training_step(self, batch, batch_idx):
                assert batch.device.index == torch.cuda.current_device() == 1 - self.global_rank
                assert torch.cuda.max_memory_allocated(self.global_rank) == 0
                return self.loss(batch)

        if __name__ == "__main__":
            quiet(devices=[1, 0], strategy={strategy!r}).fit(module := Placed())
            assert_same(module.state_dict(), by_hand(Regressor()))
            print("checked")
    """)
    output, _ = process.communicate(timeout=200)
    assert process.returncode == 0 and "checked" in output, output


# The watchdog


@pytest.fixture
def impatient(impatient, monkeypatch):
    monkeypatch.setattr(gpu, "STUCK_SECONDS", 0.3)


def test_a_rank_may_work_on_after_another_has_destroyed_its_group(on_ranks, impatient):
    def run(fabric):
        quiet(devices=2, strategy="ddp").fit(Regressor())
        dist.barrier()
        time.sleep(3 * fabric.is_global_zero)
        dist.destroy_process_group()
        return "done"

    assert on_ranks(run) == ["done"]


def test_a_quiet_rank_is_waited_for(on_ranks, impatient):
    def run(fabric):
        slow = LambdaCallback(on_train_batch_start=lambda *args: time.sleep(3 * (args[-1] == 2 == 1 + rank)))
        rank = fabric.global_rank
        return fitted(Regressor(), devices=2, strategy="ddp", callbacks=[slow])

    assert_same(on_ranks(run)[0], by_hand(Regressor()))


@pytest.mark.parametrize("other", ["waits in a barrier", "has ended"])
def test_a_gpu_that_waits_in_vain_ends_the_job(on_ranks, impatient, capfd, other):
    def run(fabric):
        if fabric.is_global_zero:
            dist.all_reduce(total := torch.ones(1, device=fabric.device))
            total.item()  # NCCL's call has returned, and the host blocks here
        if other == "has ended":
            raise SystemExit(0)

    with pytest.raises((ProcessExitedException, ProcessRaisedException)):
        on_ranks(run)
    assert "rank 0 waits in a collective on its GPU" in capfd.readouterr().err


def test_a_rank_that_dies_ends_those_that_wait_on_their_gpus(on_ranks, impatient):
    def run(fabric):
        die = LambdaCallback(on_train_batch_start=lambda *args: args[-1] == 2 and fabric.global_rank and os._exit(3))
        quiet(devices=2, strategy="ddp", callbacks=[die]).fit(Regressor())

    with pytest.raises(ProcessExitedException, match="rank 1 exited with status 3"):
        on_ranks(run)


# "dp"


@pytest.mark.gpus(2)
def test_data_parallel_gives_plain_pytorchs_weights():
    assert_same(fitted(Regressor(), devices=2, strategy="dp", gradient_clip_val=0.1), by_hand(Regressor(), 0.1))


@pytest.mark.gpus(2)
def test_data_parallel_logs_the_rows_of_all_gpus():
    class Logging(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), on_epoch=True)
            self.log("rows", len(batch), on_step=False, on_epoch=True, reduce_fx="sum")
            self.log_dict({"largest": batch.max()}, on_step=False, on_epoch=True, reduce_fx=torch.max)
            return self.loss(batch)

    trainer = quiet(devices=2, strategy="dp")
    trainer.fit(Logging(), DataLoader(ROWS, 9))  # the parts are uneven, and the last batch is short
    expected = {"mean_epoch": ROWS.mean(), "mean_step": ROWS[27:].mean(), "rows": 32, "largest": ROWS.max()}
    for name, value in expected.items():
        assert trainer.callback_metrics[name].item() == pytest.approx(float(value), abs=1e-6), name


@pytest.mark.gpus(2)
def test_data_parallel_refuses_a_metric_that_only_the_copies_have_updated():
    class Counting(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("rows", self.rows)
            return self.loss(batch)

    module = Counting()
    module.rows = torchmetrics.SumMetric()
    with pytest.raises(MisconfigurationException, match="step_end"):
        quiet(devices=2, strategy="dp").fit(module)


@pytest.mark.gpus(2)
def test_data_parallel_resumes_the_generator_of_each_gpu():
    def train(ckpt_path=None):
        save = LambdaCallback(on_train_batch_end=lambda it, *args: args[-1] == 1 and it.save_checkpoint("half.ckpt"))
        return fitted(Regressor(nn.Dropout()), ckpt_path=ckpt_path, devices=2, strategy="dp", callbacks=[save])

    whole = train()
    assert_same(train("half.ckpt"), whole, tolerance=0)
