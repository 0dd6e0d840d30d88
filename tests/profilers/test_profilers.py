import json
import pickle
import pstats
from pathlib import Path

import pytest
import torch
from toolbox_model import fitted

import fulmen as L
from fulmen import profilers
from fulmen.utilities.exceptions import MisconfigurationException


def test_the_simple_profiler_counts_actions():
    profiler = profilers.SimpleProfiler("reports", "times")
    fitted(profiler=profiler)
    (line,) = [it for it in Path("reports/fit-times.txt").read_text().splitlines() if ".training_step " in it]
    assert line.split("|")[3].strip() == "8"
    with pytest.raises(ValueError, match="start it"):
        profiler.stop("unknown")
    with pytest.raises(MisconfigurationException, match="mean 'simple'"):
        L.Trainer(profiler="simpel")


def test_the_advanced_profiler_names_functions():
    profiler = profilers.AdvancedProfiler("reports", "calls", dump_stats=True)
    fitted(profiler=profiler)
    assert "mse_loss" in Path("reports/fit-calls.txt").read_text()
    (dump,) = Path("reports").glob("*.training_step.prof")
    assert pstats.Stats(str(dump)).get_stats_profile().func_profiles["mse_loss"].ncalls == "8"
    assert pickle.loads(pickle.dumps(profiler)).dump_stats


@pytest.mark.parametrize(("steps", "recorded"), [(8, 3), (2, 2)])
def test_the_pytorch_profiler_writes_a_table_and_a_chrome_trace(steps, recorded):
    profiler = profilers.PyTorchProfiler("reports", "ops", row_limit=-1)
    trainer = fitted(profiler=profiler, max_steps=steps)
    assert "aten::addmm" in Path("reports/fit-ops.txt").read_text()
    (trace,) = Path("reports").glob("*.pt.trace.json")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert sum(name.endswith(".training_step") for name in names) == recorded
    assert any(name.endswith("Linear: head") for name in names)
    assert not trainer.lightning_module.head._forward_hooks
    assert pickle.loads(pickle.dumps(profiler)).filename == "ops"


def test_the_pytorch_profiler_on_its_own():
    profiler = profilers.PyTorchProfiler(export_to_chrome=False)
    with profiler.profile("mine"):
        torch.ones(2).sum()
    assert "aten::sum" in profiler.summary()
    with pytest.raises(KeyError, match="sort_by_key"):
        profilers.PyTorchProfiler(sort_by_key="speed")
