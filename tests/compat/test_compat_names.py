"""The helpers that exist only because programs import them from Lightning."""

import multiprocessing
import os
import pathlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fulmen as L
from fulmen.compat import connectors, distributed, helpers, helpers_1_9, retired
from fulmen.demos import BoringModel


def test_the_connector_tells_what_auto_means():
    connector = connectors._AcceleratorConnector(accelerator="cpu", devices="auto")
    assert (connector._accelerator_flag, connector._devices_flag, connector.is_distributed) == ("cpu", 1, False)
    assert connectors._AcceleratorConnector(accelerator="cpu", devices=2).is_distributed


def test_lazy_loading_and_leaving_the_meta_device():
    torch.save({"weight": torch.arange(3)}, "a.pt")
    assert helpers._lazy_load("a.pt")["weight"].tolist() == [0, 1, 2]
    model = torch.nn.Sequential(torch.nn.LayerNorm(2, device="meta"), torch.nn.Linear(2, 2))
    kept = model[1].weight.clone()
    helpers._materialize_meta_tensors(model, "cpu")
    assert model[0].weight.tolist() == [1, 1]
    assert torch.equal(model[1].weight, kept)


def test_small_helpers():
    assert helpers._runif_reasons(min_torch="2.0", min_python="9.0", tpu=False) == (["min_python=9.0"], {})
    strategy = L.strategies.SingleDeviceStrategy()
    assert [helpers.has_len_all_ranks(data, strategy) for data in ([1], iter([1]))] == [True, False]
    assert helpers_1_9.flatten_dict({"a": {"b": 1}, "c": 2}) == {"b": 1, "c": 2}
    assert (helpers_1_9.get_len([1]), helpers_1_9.get_len(iter([1]))) == (1, float("inf"))
    assert helpers.is_param_in_hook_signature(lambda self, *args: None, "batch_idx")
    assert not helpers.is_param_in_hook_signature(lambda self, *args: None, "batch_idx", explicit=True)
    converted = helpers.convert_to_tensors([1, 1.5, np.zeros(2), "x"], "cpu")
    assert [getattr(it, "dtype", it) for it in converted] == [torch.int32, torch.float32, torch.float64, "x"]
    helpers.update_hparams(hparams := {"a": {"b": 1, "c": 2}}, {"a": {"b": 3}})
    assert hparams == {"a": {"b": 3, "c": 2}}
    layer = torch.nn.Linear(1, 1)
    layer.bias.data.fill_(torch.inf)
    with pytest.raises(ValueError, match="bias"):
        helpers_1_9.detect_nan_parameters(layer)


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        (distributed.DistributedSamplerWrapper, [[9, 7], [8, 9]]),
        (distributed.UnrepeatedDistributedSamplerWrapper, [[9, 7], [8]]),
    ],
)
def test_sampler_wrappers_share_out_what_the_sampler_yields(wrapper, expected):
    shards = [wrapper([9, 8, 7], num_replicas=2, rank=rank, shuffle=False) for rank in (0, 1)]
    assert [list(shard) for shard in shards] == expected
    assert [len(shard) for shard in shards] == [len(it) for it in expected]


@pytest.mark.slow
def test_collectives_on_two_processes(tmp_path):
    def rank(number):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=number)
        assert distributed.sync_ddp(torch.tensor(number + 1.0), reduce_op="MEAN") == 1.5
        assert distributed.sync_ddp_if_available(torch.tensor(number + 1)) == 3
        assert distributed.all_gather_ddp_if_available(torch.tensor([number])).tolist() == [[0], [1]]
        distributed.AllGatherGrad.apply(weight := torch.ones(1, requires_grad=True)).sum().backward()
        assert weight.grad == 2
        assert [it.numel() for it in distributed.gather_all_tensors(torch.ones(number + 1))] == [1, 2]

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in (0, 1)]
    [process.start() for process in ranks]
    [process.join(60) for process in ranks]
    assert [process.exitcode for process in ranks] == [0, 0]


@pytest.mark.slow
def test_ranks_of_one_machine_share_a_filesystem():
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp_fork")
    assert fabric.launch(lambda fabric: distributed.is_shared_filesystem(fabric.strategy)) is True


def test_retired_products_name_their_alternative():
    with pytest.raises(NotImplementedError, match=r"Horovod.*ddp"):
        retired.HorovodStrategy()
    with pytest.raises(FileNotFoundError, match="no DeepSpeed checkpoint"):
        L.pytorch.utilities.deepspeed.convert_zero_checkpoint_to_fp32_state_dict("a", "b")


def test_tied_parameters_are_found_and_tied_again():
    tied, untied = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    assert (groups := helpers.find_shared_parameters(tied)) == [["0.weight", "1.weight"]]
    assert helpers.set_shared_parameters(untied, groups)[1].weight is untied[0].weight


def test_steps_are_compiled_and_uncompiled():
    graphs, model = [], BoringModel()
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    assert helpers.from_compiled(compiled) is model
    model.training_step(torch.ones(2, 32), 0)
    assert len(graphs) == 1
    assert helpers.to_uncompiled(model).training_step.__func__ is BoringModel.training_step


@pytest.mark.slow
def test_gpu_figures_come_from_nvidia_smi(tmp_path):
    pathlib.Path("nvidia-smi").write_text('#!/bin/sh\n[ "$3" = --id=5 ] && echo "7, 100, 900.5, 3, [N/A], 40, N/A"\n')
    os.chmod("nvidia-smi", 0o755)
    os.environ.update(PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="3,5")
    stats = helpers.get_nvidia_gpu_stats(torch.device("cuda", 1))
    assert (stats["utilization.gpu (%)"], stats["memory.free (MB)"], stats["fan.speed (%)"]) == (7, 900.5, 0)


def test_helpers_of_lightning_1_9():
    first, second = {"a": [1, (2, "x")], "b": 3}, {"b": 30, "a": [10, (20, "y")]}
    summed = helpers_1_9.apply_to_collections(first, second, int, lambda a, b, plus: a + b + plus, plus=100)
    assert summed == {"a": [111, (122, "x")], "b": 133}
    assert [isinstance(it, helpers_1_9.TransferableDataType) for it in (torch.ones(1), 1)] == [True, False]
    assert helpers_1_9.PrecisionType.supported_type(16)
    model, trainer = BoringModel(), L.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    found = helpers_1_9.lr_find(
        trainer, model, 1e-5, 1e-2, num_training=15, early_stop_threshold=None, update_attr=False
    )
    assert max(found.results["lr"]) == pytest.approx(1e-2)
