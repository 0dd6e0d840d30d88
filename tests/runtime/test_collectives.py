import os
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from fulmen import Fabric
from fulmen.utilities.exceptions import SIGTERMException


def test_values_of_every_collective(on_ranks):
    def run(fabric):
        rank, strategy = fabric.global_rank, fabric.strategy
        value = torch.tensor([1.0, 2.0]) * (rank + 1)
        assert fabric.all_reduce(value.clone()).tolist() == [2, 4]
        assert fabric.all_reduce(value.clone(), reduce_op="SUM").tolist() == [6, 12]
        assert fabric.all_reduce(value.clone(), reduce_op=dist.ReduceOp.MAX).tolist() == [3, 6]
        assert fabric.all_reduce(value.clone(), reduce_op=dist.ReduceOp.AVG).tolist() == [2, 4]
        assert fabric.all_reduce(torch.ones(2, 3).t() * rank, reduce_op=None).tolist() == [[3, 3]] * 3
        gathered = fabric.all_gather({"rank": rank, "more": [value, np.float32(0.5), "text"]})
        assert gathered["rank"].tolist() == [0, 1, 2]
        assert gathered["more"][0].tolist() == [[1, 2], [2, 4], [3, 6]]
        assert gathered["more"][1].tolist() == [0.5] * 3 and gathered["more"][2] == "text"
        assert fabric.broadcast({"from": rank}, src=2) == {"from": 2}
        assert torch.equal(fabric.broadcast(torch.arange(10**5) + rank, src=1), torch.arange(10**5) + 1)
        assert fabric.gather_objects("x" * 3000 * rank) == ["", "x" * 3000, "x" * 6000]
        assert [part.shape for part in fabric.gather_ragged(torch.ones(rank, 2))] == [(0, 2), (1, 2), (2, 2)]
        assert strategy.reduce_boolean_decision(rank == 1, all=False) and not strategy.reduce_boolean_decision(
            rank == 1
        )
        pair = dist.new_group([0, 1])
        if rank < 2:
            assert fabric.all_reduce(torch.tensor(float(rank)), group=pair) == 0.5
        with pytest.raises(ValueError, match="Did you mean 'mean'"):
            fabric.all_reduce(value, reduce_op="meen")
        weight = torch.ones(2, requires_grad=True)
        (fabric.all_gather(weight, sync_grads=True) * (rank + 1)).sum().backward()
        return weight.grad.tolist()

    assert on_ranks(run, 3) == [[6, 6]] * 3


def test_large_objects_from_many_ranks(on_ranks):
    sizes = on_ranks(lambda fabric: [len(it) for it in fabric.gather_objects(b"x" * (2000 + fabric.global_rank))], 5)
    assert sizes == [[2000, 2001, 2002, 2003, 2004]] * 5


def test_gathering_uneven_rows_repeats_them_and_other_shapes_are_refused(on_ranks):
    def run(fabric):
        rank = fabric.global_rank
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gathered = fabric.all_gather(torch.arange(3 - rank) + 10 * rank)
        for collective in (fabric.all_gather, fabric.all_reduce):
            with pytest.raises(RuntimeError, match=r"rank 0 has \(1, 1\).*rank 1 has \(1, 2\)"):
                collective(torch.ones(1, rank + 1))
        return gathered.tolist(), ["gather_ragged" in str(warning.message) for warning in caught]

    assert on_ranks(run) == [([[0, 1, 2], [10, 11, 10]], [True]), ([[0, 1, 2], [10, 11, 10]], [])]


def test_raw_collectives_are_counted_and_meetings_are_not(on_ranks):
    def run(fabric):
        strategy, counts = fabric.strategy, []
        for action in (fabric.barrier, dist.barrier, lambda: strategy.meet("key"), lambda: strategy.flags.poll(0)):
            before = strategy.collective_count
            action()
            counts.append(strategy.collective_count - before)
        return counts

    assert on_ranks(run) == [[1, 1, 0, 0]] * 2


def test_a_meeting_happens_only_if_everyone_comes(on_ranks):
    def run(fabric):
        rank, meet = fabric.global_rank, fabric.strategy.meet
        for size in (1, 10**7):
            assert [len(part) for part in meet("save", b"x" * (size + rank))] == [size, size + 1]
        for collective in (fabric.barrier, lambda: dist.all_reduce(torch.ones(1))):
            for _ in range(2 * (rank == 0)):
                assert meet("save", timeout=600) is None
            collective()
        if rank == 0:
            assert meet("only mine", timeout=600) is None
        assert meet("save", rank, timeout=600) == [0, 1]
        while rank and not Path("gave up").exists():
            time.sleep(0.01)
        late = meet("late", timeout=0.1)
        Path("gave up").touch()
        return late

    assert on_ranks(run) == [None, None]


def test_a_meeting_waits_for_a_slow_first_rank(on_ranks, monkeypatch):
    def run(fabric):
        while fabric.is_global_zero and not any(it.meeting for it in fabric.strategy._control.watchdog.records()):
            time.sleep(0.01)
        time.sleep(0.2 * fabric.is_global_zero)
        return fabric.strategy.meet("save", fabric.global_rank)

    monkeypatch.setattr("fulmen.runtime.strategies.parallel._SECONDS_TO_MEET", 0.1)
    assert on_ranks(run) == [[0, 1]] * 2


@pytest.mark.slow
def test_a_meeting_ends_when_a_rank_has_left():
    fabric = Fabric(devices=2, strategy="ddp_fork")
    assert fabric.launch(lambda fabric: fabric.global_rank or [fabric.strategy.meet("save", timeout=600)]) == [None]


def test_flags_reach_every_rank_at_one_position(on_ranks):
    def run(fabric):
        flags, seen = fabric.strategy.flags, {}
        for step in range(30):
            dist.all_reduce(torch.ones(1))
            if (step, fabric.global_rank) in ((3, 2), (12, 0), (12, 1)):
                flags.post(f"from {fabric.global_rank}")
            if step == 20:
                flags.post("all")
            seen |= dict.fromkeys(flags.poll(step), step)
        return seen, flags.pending

    results = on_ranks(run, 3)
    assert results == [results[0]] * 3
    seen, pending = results[0]
    assert not pending
    for name, posted in {"from 2": 3, "from 0": 12, "from 1": 12, "all": 20}.items():
        assert posted <= seen[name] <= posted + 3


def test_flags_on_one_device():
    flags = Fabric(devices=1).strategy.flags
    assert flags.poll(0) == frozenset()
    flags.post("stop")
    assert (flags.poll(1), flags.poll(2), flags.pending) == ({"stop"}, frozenset(), set())


def test_rank_zero_goes_first(on_ranks):
    def run(fabric):
        with fabric.rank_zero_first():
            existed = Path("download").exists()
            time.sleep(0.1)
            Path("download").touch()
        return existed

    assert on_ranks(run) == [False, True]


def test_different_collectives_are_an_error_that_names_both(on_ranks):
    def run(fabric):
        if fabric.global_rank == 0:
            fabric.barrier()
        fabric.all_gather(1)

    with pytest.raises(
        ProcessRaisedException, match=r"(?s)rank 0 is in barrier.*py:\d+ in run.*rank 1 is in all_gather"
    ):
        on_ranks(run)


@pytest.mark.parametrize("raw", [False, True])
def test_a_barrier_against_a_backward_pass_ends_the_job(on_ranks, impatient, capfd, raw):
    def run(fabric):
        model = fabric.setup(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if fabric.global_rank == 1:
            dist.barrier() if raw else fabric.barrier()
        fabric.backward(loss)

    with pytest.raises((ProcessExitedException, ProcessRaisedException)):
        on_ranks(run)
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("  rank")]
    assert "rank 0 waits in the gradient exchange" in lines[0]
    assert "rank 1 waits in" in lines[1] and "barrier" in lines[1]
    assert all("test_collectives.py" in line for line in lines)


@pytest.mark.slow
def test_waiting_for_a_rank_that_has_finished_is_an_error():
    with pytest.raises(ProcessRaisedException, match=r"waited in barrier.*rank 0 ended without calling it"):
        Fabric(devices=2, strategy="ddp_fork").launch(lambda fabric: fabric.global_rank and fabric.barrier())


def test_slow_ranks_are_waited_for(on_ranks, impatient):
    def run(fabric):
        model = fabric.setup(torch.nn.Linear(2, 2))
        if fabric.global_rank == 0:  # messages between two ranks do not count as collectives that the third skipped
            dist.recv(torch.ones(1), 1)
            time.sleep(1.6)
        elif fabric.global_rank == 1:
            dist.send(torch.ones(1), 0)
        fabric.barrier()
        loss = model(torch.ones(2)).sum()
        loss.register_hook(lambda _: time.sleep(1.6 * (fabric.global_rank == 1)))
        fabric.backward(loss)
        return "done"

    assert on_ranks(run, 3) == ["done"] * 3


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_the_first_failure_ends_the_job_and_is_the_one_reported(on_ranks, impatient, victim, fault):
    def run(fabric):
        if fabric.global_rank != victim:
            fabric.barrier() if victim else time.sleep(600)
        elif fault == "raise":
            raise KeyError("the first error")
        os.kill(os.getpid(), signal.SIGKILL)

    expected = {"raise": (ProcessRaisedException, "the first error"), "kill": (ProcessExitedException, "SIGKILL")}
    with pytest.raises(expected[fault][0], match=f"(?s)Local rank {victim} .*{expected[fault][1]}"):
        on_ranks(run)


def test_sigterm_is_forwarded_and_no_rank_is_cut_short(on_ranks, impatient):
    launcher = os.getpid()

    def run(fabric):
        received = []
        signal.signal(signal.SIGTERM, lambda *_: received.append(True))
        fabric.barrier()
        if fabric.global_rank == 0:
            os.kill(launcher, signal.SIGTERM)
        while not received:
            time.sleep(0.01)
        if fabric.global_rank == 0:
            time.sleep(1)
            Path("saved").touch()
        raise SIGTERMException

    with pytest.raises(SystemExit) as stop:
        on_ranks(run)
    assert stop.value.code == 143 and Path("saved").exists()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
