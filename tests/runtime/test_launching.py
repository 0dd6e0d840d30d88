import json
import os
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from fulmen import Fabric
from fulmen.runtime.environments import KubeflowEnvironment, find_free_network_port

TRAINING = """
    import json, os, torch
    from torch.utils.data import DataLoader
    from fulmen import Fabric

    def train(fabric, model):
        for x in fabric.setup_dataloaders(DataLoader(torch.arange(4.0).reshape(4, 1), 2)):
            model.weight.data -= fabric.all_reduce(x.mean())
        ranks = [fabric.global_rank, fabric.local_rank, fabric.node_rank, model.weight.item()]
        return fabric.gather_objects(ranks)

    def zeros():
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model
"""


def results(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return [json.loads(line) for line in output.splitlines() if line.startswith("[[")]


def test_the_script_runs_again_for_each_rank_and_can_launch_many_times(script):
    main = """
    if "LOCAL_RANK" not in os.environ:
        Fabric(accelerator="cpu", devices=1, strategy="ddp").launch()
    for _ in range(2):
        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.print(json.dumps(fabric.launch(train, zeros())))
    """
    assert results(script(TRAINING + main)) == [[[0, 0, 0, -1.5], [1, 1, 0, -1.5]]] * 2


def test_spawned_ranks_inherit_settings_and_own_their_weights(script):
    main = """
    def run(fabric, model, shared, queue):
        shared[fabric.global_rank] = torch.rand(())
        queue.put(torch.are_deterministic_algorithms_enabled())
        return train(fabric, model)

    if __name__ == "__main__":
        torch.use_deterministic_algorithms(True)
        model, shared = zeros(), torch.zeros(2).share_memory_()
        queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
        print(json.dumps(Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(run, model, shared, queue)))
        assert queue.get() and queue.get() and model.weight == 0 and shared.tolist() == [torch.rand(()).item()] * 2
    """
    assert results(script(TRAINING + main)) == [[[0, 0, 0, -1.5], [1, 1, 0, -1.5]]]


def test_two_torchrun_nodes(script):
    main = """
    fabric = Fabric(accelerator="cpu", devices=1, num_nodes=2)
    assert type(fabric.strategy.cluster_environment).__name__ == "TorchElasticEnvironment"
    fabric.launch()
    model = fabric.setup(zeros())
    fabric.backward(model(torch.tensor([fabric.global_rank + 1.0])).sum())
    assert model.weight.grad == 1.5

    from fulmen import LightningModule, Trainer

    class Summing(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = zeros()

        def training_step(self, batch, batch_idx):
            return self.layer(batch).sum()

        def validation_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    trainer, module = Trainer(accelerator="cpu", devices=1, num_nodes=2, max_epochs=1, logger=False), Summing()
    trainer.fit(module, *(DataLoader(torch.arange(size).reshape(-1, 1), 2) for size in (8.0, 5.0)))
    assert (module.layer.weight, trainer.callback_metrics["mean"]) == (-14, 2)
    assert os.listdir("checkpoints") == ["epoch=0-step=2.ckpt"]
    print()
    fabric.print(json.dumps(train(fabric, zeros())))
    """
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {find_free_network_port()}"
    nodes = [script(TRAINING + main, *torchrun.split(), "--node-rank", node, name=f"{node}.py") for node in "01"]
    assert [results(node) for node in nodes] == [[[[0, 0, 0, -1.5], [1, 0, 1, -1.5]]]] * 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_takes_the_others_and_their_workers_with_it(script, wait_for, victim):
    process = script(f"""
        import multiprocessing, os, signal, time
        from fulmen import Fabric
        from fulmen.runtime.ranks import shutdown

        shutdown.GRACE_SECONDS = 0.2
        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        pids = [os.getpid()]
        if fabric.global_rank != {victim}:
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            worker.start()
            pids.append(worker.pid)
        fabric.print(sum(fabric.gather_objects(pids), []), flush=True)
        fabric.barrier()
        os.kill(os.getpid(), signal.SIGKILL) if fabric.global_rank == {victim} else time.sleep(600)
    """)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == (1 if victim else -signal.SIGKILL) and "stops because" in output
    pids = json.loads(next(line for line in output.splitlines() if line.startswith("[") and line.endswith("]")))

    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, pids)))


def test_a_rank_that_fails_before_joining_ends_the_launcher(script):
    process = script("""
        import os
        assert "LOCAL_RANK" not in os.environ, "broken on the second rank"
        from fulmen import Fabric
        from fulmen.runtime.ranks import shutdown

        shutdown.GRACE_SECONDS = 0
        Fabric(accelerator="cpu", devices=2).launch()
    """)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 1 and "broken on the second rank" in output and "local rank 1 exited" in output


def test_a_rank_that_fails_but_cannot_exit_ends_the_job(script):
    process = script("""
        import threading, time
        from fulmen import Fabric
        from fulmen.runtime.ranks import shutdown

        shutdown.GRACE_SECONDS = 0
        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        if fabric.global_rank == 1:
            threading.Thread(target=time.sleep, args=(600,)).start()
            raise KeyError("the first error")
        fabric.barrier()
    """)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 1 and "rank 1 failed first: KeyError: 'the first error'" in output


def scheduled(variables, job):
    """Runs a job in forked processes that have only what a scheduler would give them."""

    def run(rank):
        os.environ.update({name: value.format(rank=rank) for name, value in variables.items()})
        Path(f"{rank}.json").write_text(json.dumps(job()))

    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    return [json.loads(Path(f"{rank}.json").read_text()) for rank in range(2)]


CLUSTERS = {
    "LightningEnvironment": ({"NODE_RANK": "{rank}"}, 1, 2),
    "KubeflowEnvironment": ({"RANK": "{rank}", "WORLD_SIZE": "2"}, 1, 2),
    "SLURMEnvironment": (
        {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_PROCID": "{rank}", "SLURM_LOCALID": "{rank}"},
        2,
        1,
    ),
    "LSFEnvironment": (
        {"LSB_JOBID": "7", "LSB_DJOB_RANKFILE": "hosts", "JSM_NAMESPACE_SIZE": "2"}
        | dict.fromkeys(("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK"), "{rank}"),
        2,
        1,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CLUSTERS)
def test_ranks_that_a_scheduler_started(kind, monkeypatch):
    variables, devices, num_nodes = CLUSTERS[kind]
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    Path("hosts").write_text("launch-node\nlocalhost\nlocalhost\n")

    def job():
        plugins = KubeflowEnvironment() if "Kubeflow" in kind else None
        fabric = Fabric(accelerator="cpu", devices=devices, num_nodes=num_nodes, plugins=plugins)
        fabric.launch()
        return type(fabric.strategy.cluster_environment).__name__, fabric.all_gather(fabric.global_rank).tolist()

    assert scheduled(variables | {"MASTER_PORT": str(find_free_network_port())}, job) == [[kind, [0, 1]]] * 2


@pytest.mark.slow
def test_the_programs_own_process_groups_are_used():
    def job():
        sums = []
        for _ in range(2):
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=int(os.environ["ID"]), world_size=2)
            fabric = Fabric(accelerator="cpu", devices=2)
            fabric.launch()
            sums.append(fabric.all_reduce(fabric.global_rank + 1, reduce_op="sum").item())
            with pytest.raises(RuntimeError, match="make 3 ranks"):
                Fabric(accelerator="cpu", devices=3).launch()
            dist.destroy_process_group()
            time.sleep(0.3 * int(os.environ["ID"]))  # torch needs the first rank's old store gone by then
        return sums

    port = find_free_network_port()
    assert scheduled({"ID": "{rank}"}, job) == [[3, 3]] * 2
