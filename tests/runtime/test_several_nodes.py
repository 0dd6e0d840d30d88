"""Jobs on two machines, started by real `torchrun` agents or as SLURM's tasks, that lose, gain or requeue one."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from hosts import two_hosts
from node_program import EPOCHS, SAMPLES

from fulmen.runtime.environments import find_free_network_port

pytestmark = pytest.mark.slow
PROGRAM = str(Path(__file__).with_name("node_program.py"))
EACH_SAMPLE_ONCE = -EPOCHS * (2.0**SAMPLES - 1)
SECONDS = 120


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def torchrun(hosts):
    """Starts an agent on a machine."""
    endpoint = f"{hosts[0].name}:{find_free_network_port()}"

    def start(host, *program, nodes="2", restarts=3, last_call=1, **variables):
        timing = f"is_host={host is hosts[0]},last_call_timeout={last_call}"
        timing += ",keep_alive_interval=1,keep_alive_max_attempt=10"
        options = [f"--nnodes={nodes}", f"--max-restarts={restarts}", f"--local-addr={host.name}"]
        options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-conf={timing}"]
        # Otherwise torchrun itself fails when a new agent joins: only the first round is told the store's address.
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        return host.python("-m", "torch.distributed.run", *options, *program, **variables)

    return start


@pytest.fixture
def pause(wait_for):
    """`pause(ranks, step)` has a job of that size stop in that step. Calling the result waits until it has."""

    def ask(ranks, step):
        def until_paused(*hosts):
            wait_for(lambda: all((host.folder / "paused").exists() for host in hosts), SECONDS)
            return file

        (file := Path(f"pause-{ranks}-{step}")).touch()
        return until_paused

    return ask


def result(host):
    return json.loads((host.folder / "result.json").read_text())


def test_a_job_goes_on_after_one_node_has_restarted(hosts, torchrun, pause):
    until_paused, shared = pause(2, 8), {"CHECKPOINTS": os.path.abspath("shared")}
    first, _ = (torchrun(host, PROGRAM, **shared) for host in hosts)
    file = until_paused(*hosts)
    hosts[1].crash()
    file.unlink()
    second = torchrun(hosts[1], PROGRAM, **shared)
    assert [first.wait(SECONDS), second.wait(SECONDS)] == [0, 0]
    assert [result(host) for host in hosts] == [{"weight": EACH_SAMPLE_ONCE, "seen": 2 * (12 - 8), "ranks": 2}] * 2


def test_a_job_grows_and_shrinks(hosts, torchrun, pause, wait_for):
    alone, together, options = pause(1, 3), pause(2, 10), {"nodes": "1:2", "CHECKPOINTS": os.path.abspath("shared")}
    first = torchrun(hosts[0], PROGRAM, **options)
    file = alone(hosts[0])
    torchrun(hosts[1], PROGRAM, **options)
    wait_for(lambda: "closing signal SIGTERM" in hosts[0].log.read_text(), SECONDS)
    file.unlink()
    file = together(hosts[1])
    hosts[1].crash()
    file.unlink()
    assert first.wait(SECONDS) == 0
    outcome = result(hosts[0])
    assert (outcome["weight"], outcome["ranks"]) == (EACH_SAMPLE_ONCE, 1) and outcome["seen"] < SAMPLES


def test_the_language_model_loses_a_node_and_ends_on_the_bits_of_one_process(hosts, torchrun, wait_for):
    example, shared, calm = str(Path(__file__).parents[2] / "examples" / "elastic_lm.py"), Path("shared"), Path("calm")
    program = [example, str(shared.resolve()), "--steps=40"]
    agents = [torchrun(host, *program, nodes="1:2", last_call=8) for host in hosts]
    wait_for(lambda: list(shared.rglob("*.ckpt")), SECONDS)
    hosts[1].send(signal.SIGSTOP)
    saved = torch.load(next(shared.rglob("*.ckpt")))
    hosts[1].crash()
    assert saved["fulmen"]["run"]["identity"]["processes"] == 2 and saved["global_step"] < 40
    assert hosts[1].python(example, str(calm.resolve()), "--steps=40").wait(SECONDS) == 0
    assert agents[0].wait(SECONDS) == 0 and "Resuming run" in hosts[0].log.read_text()
    torch.testing.assert_close(torch.load(shared / "weights.pt"), torch.load(calm / "weights.pt"), rtol=0, atol=0)


def srun(hosts, **variables):
    """Starts one task on each machine, with what SLURM would tell it."""
    nodes = "node[0-1]" if hosts[0].name == "node0" else "127.0.0.1"
    job = {"JOB_ID": "77", "JOB_NAME": "train", "STEP_ID": "0", "STEP_NODELIST": nodes, "NODELIST": "login," + nodes}
    job |= {"NTASKS": "2", "NNODES": "2", "NTASKS_PER_NODE": "1", "LOCALID": "0"}
    variables |= {"MASTER_PORT": str(find_free_network_port()), "PATH": f"{os.getcwd()}:{os.environ['PATH']}"}
    places = [job | {"PROCID": str(rank), "NODEID": str(rank)} for rank in range(2)]
    slurm = [{f"SLURM_{name}": value for name, value in place.items()} for place in places]
    return [host.python(PROGRAM, **variables, **place) for host, place in zip(hosts, slurm, strict=True)]


def warned_by_slurm(hosts, pause, **variables):
    Path("scontrol").write_text(f'#!/bin/sh\necho "$@" >> {os.path.abspath("requests")}\n')
    Path("scontrol").chmod(0o755)
    until_paused, tasks = pause(2, 8), srun(hosts, **variables)
    file = until_paused(*hosts)
    for host in hosts:
        host.send(signal.SIGUSR1)
    file.unlink()
    assert [task.wait(SECONDS) for task in tasks] == [143, 143]
    assert Path("requests").read_text() == "requeue 77\n"


def test_slurms_signal_to_every_process_requeues_the_job(hosts, pause):
    variables = {"CHECKPOINTS": os.path.abspath("shared"), "WORKERS": "1"}
    warned_by_slurm(hosts, pause, **variables)
    assert [task.wait(SECONDS) for task in srun(hosts, **variables)] == [0, 0]
    assert [result(host) for host in hosts] == [{"weight": EACH_SAMPLE_ONCE, "seen": 2 * (12 - 9), "ranks": 2}] * 2


def test_a_checkpoint_that_one_node_cannot_see_is_a_clear_error(hosts, pause):
    if not hosts[1].hide(hosts[0].folder):
        pytest.skip("needs namespaces")
    warned_by_slurm(hosts, pause, CHECKPOINTS="own")
    assert [task.wait(SECONDS) for task in srun(hosts, CHECKPOINTS="own")] == [1, 1]
    assert all("which node 1 cannot see" in host.log.read_text() for host in hosts)


@pytest.mark.parametrize(("folder", "status", "verdict"), [("..", 0, "Ready."), (".", 1, "Give a shared --folder")])
def test_the_doctor_finds_the_cluster(hosts, torchrun, folder, status, verdict):
    agents = [torchrun(host, "-m", "fulmen", "doctor", "--folder", folder, restarts=0) for host in hosts]
    assert [agent.wait(SECONDS) for agent in agents] == [status] * 2
    report = "".join(host.log.read_text() for host in hosts)
    assert "TorchElasticEnvironment, 2 x 1 ranks" in report and verdict in report
    assert not list(Path().rglob("fulmen-doctor-*"))
