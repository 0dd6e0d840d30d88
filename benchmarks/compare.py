"""Training time in fulmen, Lightning, Accelerate and Ignite, as a ratio to a hand-written loop.

All run in one process, on one thread, in turns, and must end on the hand-written loop's weights. A time is a whole
run's, with set-up and teardown. A figure is the median ratio over the rounds, followed by the quartiles.
"""

import argparse
import contextlib
import gc
import importlib.metadata
import io
import logging
import os
import platform
import random
import statistics
import tempfile
import time
import warnings

import torch
from contenders import CONTENDERS, by_hand
from workloads import WORKLOADS


class Terminal(io.TextIOWrapper):
    """Discards what it is given, but has progress bars draw as they do for somebody watching."""

    def isatty(self):
        return True


def timed(contender, work, device):
    """The seconds that a run takes, and its weights."""
    gc.collect()
    with (
        tempfile.TemporaryDirectory() as folder,
        Terminal(open(os.devnull, "wb"), encoding="utf-8") as terminal,
        contextlib.redirect_stdout(terminal),
        contextlib.redirect_stderr(terminal),
    ):
        start = time.perf_counter()
        network = contender(work, device, folder)
        if device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    return seconds, {name: tensor.cpu() for name, tensor in network.state_dict().items()}


def measure(work, device, rounds):
    """The hand-written loop's seconds in each round, and each contender's ratios to them."""
    everyone = {"by hand": by_hand, **CONTENDERS}
    seconds, expected = {name: [] for name in everyone}, timed(by_hand, work, device)[1]
    for turn in range(rounds + 1):  # the first warms up
        for name in random.Random(turn).sample(list(everyone), len(everyone)):
            taken, weights = timed(everyone[name], work, device)
            if not all(torch.equal(weights[key], expected[key]) for key in expected):
                raise SystemExit(f"{name} ended on other weights than the hand-written loop.")
            seconds[name] += [taken] if turn else []
    base = seconds.pop("by hand")
    return base, {name: [a / b for a, b in zip(times, base, strict=True)] for name, times in seconds.items()}


def quartiles(values):
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3


def print_table(results, step_times):
    def row(label, cells):
        print(f"| {label:<24} | " + " | ".join(f"{cell:<20}" for cell in cells) + " |")

    row("", results)
    row("---", ["---"] * len(results))
    row("By hand, a step", [f"{1000 * seconds:.2f} ms" for seconds in step_times])
    for name in CONTENDERS:
        columns = [quartiles(ratios[name]) for ratios in results.values()]
        row(name, [f"{middle:.2f} ({low:.2f} to {high:.2f})" for low, middle, high in columns])


def draw_chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    colours = ["#1f6feb" if name.startswith("fulmen") else "#9aa4af" for name in CONTENDERS]
    for panel, (title, ratios) in zip(panels, results.items(), strict=True):
        low, middle, high = torch.tensor([quartiles(it) for it in ratios.values()]).T
        bars = panel.barh(list(ratios), middle, xerr=torch.stack([middle - low, high - middle]), color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8, linestyle=":")
        panel.set_title(title)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Time as a ratio to a hand-written loop (less is better)", fontsize=10)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of steps")
    parser.add_argument("--chart", help="write a chart to this .svg or .png file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if options.device == "cuda":  # or no two runs would end on the same weights
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    packages = ("torch", "fulmen", "lightning", "accelerate", "pytorch-ignite")
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{platform.machine()} CPU"
    print(hardware, *(f"{name} {importlib.metadata.version(name)}" for name in packages), sep=", ", flush=True)
    results, step_times = {}, []
    for name, build in WORKLOADS.items():
        torch.manual_seed(1)
        work = build(options.scale)
        base, results[name] = measure(work, options.device, options.rounds)
        step_times.append(statistics.median(base) / (work.epochs * len(work.loader)))
    print(f"All ended on the same weights. Ratios over {options.rounds} rounds:\n")
    print_table(results, step_times)
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
