"""The rule for `ckpt_path="last"`, as a table. No file is read and nothing is trained."""

import pytest

from fulmen.trainer.runs.identity import Identity
from fulmen.trainer.runs.rule import Earlier, decide, decide_to_evaluate
from fulmen.trainer.runs.settings import command_digests, digests

GOES_ON, AFRESH, ASKS = "goes on", "starts afresh", "stops and asks"


def start(command="", hparams=None, kept=None, rate=None, program="first", **facts):
    """One start of `train.py`. `kept` has the arguments that the module keeps without saving them."""
    defaults = {"module": "Net", "shapes": 1, "layers": 1, "seed": 0, "asks_for_last": True, "limits": [3, -1]}
    return Identity(
        words=command_digests(["train.py", *command.split()]),
        hparams=hparams or {},
        settings=digests(hparams, "hparams.") | digests(kept, "module."),
        optimizers=[{"type": "SGD", "groups": [{"lr": rate}]}] if rate else [],
        program=program,
        **defaults | {"restarts": [0, 0]} | facts,
    )


def outcome(decision):
    return ASKS if decision.doubt else AFRESH if decision.run is None else GOES_ON


def said(**hparams):
    return {"hparams": hparams}


def typed(command, **facts):
    return {"command": command, **facts}


JOB, RESTARTED = {"job": "slurm 7"}, {"job": "slurm 7", "restarts": [1, 0]}

# The earlier start, this one, and what happens. The earlier run was killed, and has a checkpoint.
KILLED = [
    ({}, {}, GOES_ON),
    (typed("--lr 1e-3 --wide"), typed("--wide --lr=0.001"), GOES_ON),
    (typed("--num-workers 8"), typed("--num_workers 4 --verbose --port 1234 --resume last"), GOES_ON),
    (typed("trainer.devices=8"), typed("trainer.devices=4 ckpt_path=last"), GOES_ON),
    (typed("--api-key one4711"), typed("--api-key two4712"), GOES_ON),
    (said(epochs=3, resume=None), said(epochs=9, resume="last"), GOES_ON),
    (said(data="scratch/job-1041/images"), said(data="scratch/job-1077/images"), GOES_ON),
    ({"seed": None, "data": {"(indices)": 1}}, {"seed": None, "data": {"(indices)": 2}}, GOES_ON),
    ({"rate": 0.8, "processes": 8}, {"rate": 0.4, "processes": 4}, GOES_ON),
    (JOB, {"job": "slurm 8"}, GOES_ON),
    (typed("--trace --notes a/1", asks_for_last=False), typed("--notes a/2 --resume"), GOES_ON),
    ({}, {"module": "Other"}, AFRESH),
    ({}, {"shapes": 2}, AFRESH),
    ({}, {"fit": 1}, AFRESH),
    (said(lr=0.1), said(lr=0.2), AFRESH),
    (said(activation="relu"), said(activation="tanh"), AFRESH),
    (said(checkpoint="base-cased"), said(checkpoint="base-uncased"), AFRESH),
    ({"kept": {"activation": "relu"}}, {"kept": {"activation": "tanh"}}, AFRESH),
    (typed("relu"), typed("tanh", layers=2), AFRESH),
    (typed("--seed 0"), typed("--seed 1", seed=1), AFRESH),
    (typed("--lr 0.5", rate=0.5), typed("--lr 0.1", rate=0.1), AFRESH),
    ({"task": "0"}, {"task": "1"}, AFRESH),
    (typed("--fold 0", kept={"fold": 0}), typed("--fold 1", kept={"fold": 1}), AFRESH),
    ({"filenames": ["first"]}, {"filenames": ["second"]}, AFRESH),
    (typed("relu"), typed("tanh"), ASKS),
    (typed("--verbose relu"), typed("--verbose tanh"), ASKS),
    (typed("--workers 2 relu"), typed("--workers 2 tanh"), ASKS),
    (typed(""), typed("--augment"), ASKS),
    (typed("--augment"), typed(""), ASKS),
    (typed("--mix 0.1", asks_for_last=False), typed("--mix 0.2 --resume"), ASKS),
    ({}, {"seed": 1}, ASKS),
    ({"kept": {"mean": 0.4913}}, {"kept": {"mean": 0.4921}}, ASKS),
    ({"fit": 1}, {}, ASKS),
    ({}, {"layers": 2}, ASKS),
    ({"data": {"(values)": 1}}, {"data": {"(values)": 2}}, ASKS),
    (said(data="data/cats/train"), said(data="data/dogs/train"), ASKS),
    (said(data="data/fold1/train"), said(data="data/fold2/train"), ASKS),
    (said(began="2026-03-01 10:15"), said(began="2026-03-01 14:20"), ASKS),
    (said(ckpt_path=None), said(ckpt_path="zoo/base.ckpt"), ASKS),
    (said(), said(dropout=0.1), ASKS),
    ({"flags": {"precision": "32-true"}}, {"flags": {"precision": "bf16-mixed"}}, ASKS),
    ({"name": "one"}, {}, ASKS),
    # A name ends all guessing.
    ({"name": "one", **said(lr=0.1)}, typed("--new", name="one", seed=5, **said(lr=0.2)), GOES_ON),
    ({"name": "one"}, {"name": "two"}, AFRESH),
    ({}, {"name": "one"}, AFRESH),
    # So does a restart of the same job, as long as it runs the same command.
    (JOB, {**RESTARTED, "seed": 1}, GOES_ON),
    (JOB | said(nickname="brisk-sun"), RESTARTED | said(nickname="calm-moon"), GOES_ON),
    (JOB | said(lr=0.1), RESTARTED | said(lr=0.2), AFRESH),
    (typed("relu", **JOB), typed("tanh", **RESTARTED), ASKS),
]


@pytest.mark.parametrize(("before", "now", "expected"), KILLED)
def test_after_a_killed_run(before, now, expected):
    earlier = Earlier("a1", start(**before), "last.ckpt")
    assert outcome(decide(start(**now, program="second"), [earlier])) == expected


@pytest.mark.parametrize(
    ("facts", "now", "expected"),
    [
        ({"status": "finished"}, {}, AFRESH),
        ({"status": "diverged"}, {}, AFRESH),
        ({"status": "finished", "has_last_here": True}, {}, GOES_ON),
        ({"status": "finished"}, {"limits": [5, -1]}, GOES_ON),
        ({"status": "finished"}, typed("--augment"), AFRESH),
        ({"status": "finished"}, typed("--augment", limits=[5, -1]), ASKS),
        ({"status": "running"}, {}, ASKS),
        ({"status": "running"}, typed("--augment"), AFRESH),
        ({"checkpoint": ""}, {}, AFRESH),
        ({"checkpoint": ""}, typed("--augment"), AFRESH),
        ({"is_here": False, "version": "a"}, {"version": "b"}, AFRESH),
        ({"is_here": False, "version": "20260301"}, {"version": "20260302"}, ASKS),
    ],
)
def test_by_the_state_of_the_earlier_run(facts, now, expected):
    earlier = Earlier("a1", start(), **{"checkpoint": "last.ckpt"} | facts)
    assert outcome(decide(start(**now, program="second"), [earlier])) == expected


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        (JOB, RESTARTED, GOES_ON),
        ({"job": "torchrun x"}, {"job": "torchrun x", "restarts": [0, 1]}, GOES_ON),
        (JOB, JOB, AFRESH),
        (JOB, {"job": "slurm 8", "restarts": [1, 0]}, AFRESH),
        (JOB | {"task": "0"}, RESTARTED | {"task": "1"}, AFRESH),
        (typed("relu", **JOB), typed("tanh", **RESTARTED), AFRESH),
        ({"name": "one"}, {"name": "one"}, AFRESH),
    ],
)
def test_unasked_only_a_restart_of_the_same_job_goes_on(before, now, expected):
    earlier = Earlier("a1", start(**before), "last.ckpt")
    assert outcome(decide(start(**now, program="second"), [earlier], asked=False)) == expected


def test_the_same_run_is_taken_though_others_are_in_doubt():
    runs = [Earlier(word, start(word), f"{word}.ckpt") for word in ("relu", "tanh", "gelu")]
    assert decide(start("tanh"), runs).run is runs[1]


def test_a_doubt_names_the_run_the_difference_and_both_ways_out():
    doubt = decide(start(**said(data="b/x")), [Earlier("a1", start(**said(data="a/x")), "old/last.ckpt")]).doubt
    assert all(it in doubt for it in ("run a1", "data=a/x, not b/x", "ckpt_path='old/last.ckpt'", "run_name"))


def test_an_evaluation_takes_the_nearest_run_of_its_model_or_asks():
    runs = [Earlier(f"f{fold}", start(f"fit --fold {fold}"), f"{fold}.ckpt", "finished") for fold in (1, 2)]
    assert decide_to_evaluate(start("test --fold 2"), runs).run is runs[1]
    assert outcome(decide_to_evaluate(start("test"), runs)) == ASKS
    assert outcome(decide_to_evaluate(start("test", layers=2), runs)) == AFRESH
