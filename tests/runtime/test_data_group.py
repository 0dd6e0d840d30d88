"""Ranks that read the same samples count them once, and our own scalars skip the store."""

import pytest
import torch
import torchmetrics
from small import module, quiet
from torch.utils.data import DataLoader

from fulmen.strategies import ModelParallelStrategy

pytestmark = pytest.mark.slow


def test_tensor_parallel_ranks_count_a_sample_once(on_ranks):
    def test_step(self, batch, batch_idx):
        self.rows.update(len(batch))
        self.log("rows", self.rows)
        self.log("synced", float(len(batch)), reduce_fx="sum", sync_dist=True)

    def run(fabric):
        model = module(test_step=test_step, configure_model=lambda self: None, predict_step=lambda self, it: it)
        model.rows = torchmetrics.SumMetric()
        trainer = quiet(devices=4, strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2))
        results = [trainer.test(model, DataLoader(range(11), 2), verbose=False) for _ in range(2)]
        rows = torch.cat(trainer.predict(model, DataLoader(range(5), 2), gather=True)).tolist()
        return results, rows, list(trainer.strategy.data_group.ranks), model.rows.dist_sync_fn

    whole = [[{"rows": 11, "synced": 11}]] * 2
    assert on_ranks(run, 4) == [(whole, [0, 1, 2, 3, 4], [rank % 2, rank % 2 + 2], None) for rank in range(4)]


def test_own_scalars_take_one_collective_and_a_mean_of_counts_is_not_rounded(on_ranks):
    def run(fabric):
        strategy, before = fabric.strategy, fabric.strategy.collective_count
        total = strategy.reduce_scalars(torch.tensor(1.0 + fabric.global_rank), "sum").item()
        return total, strategy.collective_count - before, fabric.all_reduce(3 + fabric.global_rank).item()

    assert on_ranks(run) == [(3, 1, 3.5)] * 2
